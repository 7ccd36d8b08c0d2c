"""The restart policy, as the launcher without snapshots applies it."""

import os
import resource

import pytest

from tests.helpers import flags, torchtitan
from torchtitan.errors import InputError, NonRetryableError, RunError
from torchtitan.launch.launcher import Attempts
from torchtitan.launch.ranks import run_ranks
from torchtitan.launch.restarts import mark_of
from torchtitan.runtime import network
from torchtitan.runtime.attempt import AttemptRecord, current_launch
from torchtitan.runtime.environment import LAUNCH_ID


def launcher(folder, store=None):
    folder.mkdir(exist_ok=True)
    attempts = Attempts(AttemptRecord(folder), 100, store)
    attempts.begin()
    return attempts


def fail(attempts, error, step):
    attempts.record.write("progress", mark_of(step, {}))
    attempts.record.write_error(error)
    attempts.begin()


@pytest.mark.parametrize("error", [InputError("The data is wrong."), NonRetryableError("It has diverged.")])
def test_what_no_restart_can_mend_is_not_retried_on_any_node(tmp_path, error):
    store = network.serve_store(network.listen(network.LOOPBACK, 0))
    first, second = (launcher(tmp_path / name, (store.host, store.port)) for name in "ab")
    second.record.write_error(RunError("A collective broke."))
    for attempts, seen in ((second, error), (first, RunError("A collective broke."))):
        with pytest.raises(RunError) as raised:
            fail(attempts, seen, 5)
        assert (str(raised.value), raised.value.status) == (str(error), error.status)


def test_only_a_failure_that_recurs_ends_the_job(tmp_path):
    attempts = launcher(tmp_path)
    for step in (5, 5, 6, 7, 7):
        fail(attempts, RunError("It broke."), step)
    with pytest.raises(RunError, match=r"failed 3 times at step 7, so it ends\. The last failure: It broke\."):
        fail(attempts, RunError("It broke."), 7)


def test_an_error_takes_no_room_that_was_not_reserved(tmp_path):
    record = launcher(tmp_path).record
    before = record.path.stat()
    record.write_error(RunError("é" * 100_000))
    after = record.path.stat()
    assert (after.st_size, after.st_blocks) == (before.st_size, before.st_blocks) and os.listdir(tmp_path) == [
        "attempt"
    ]
    assert set(str(record.error())) == {"é"}


@pytest.mark.slow
def test_a_job_that_has_diverged_is_not_started_again(tmp_path):
    job = flags(dump=tmp_path, layers=1, lr=1e30, steps=50, training__max_skipped_steps=2, checkpoint__enable=True)
    result = torchtitan("train", "--ranks=1", "--max-restarts=3", *job)
    assert result.returncode == 1 and "2 steps in a row were skipped" in result.stderr, result.stderr
    assert "Restart 1" not in result.stdout


def test_only_a_restart_or_a_requeue_replaces_a_launch(monkeypatch):
    def launch(name, **variables):
        monkeypatch.setattr(os, "environ", {LAUNCH_ID: name, **variables})
        return current_launch()

    first, restarted = launch("a", SLURM_JOB_ID="7"), launch("a", SLURM_JOB_ID="7", TORCHELASTIC_RESTART_COUNT="1")
    assert restarted.replaces(first) and not first.replaces(restarted)
    assert launch("b", SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1").replaces(restarted)
    assert not launch("b", SLURM_JOB_ID="7").replaces(first)
    assert not launch("b", SLURM_JOB_ID="8", SLURM_RESTART_COUNT="1").replaces(first)


def use_store_with_a_full_disk(world):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, before[1]))
    world.store.set(f"beat-{world.rank}", "x" * 3000)
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return len(world.store.get(f"beat-{(world.rank + 1) % world.size}"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_does_not_break_the_store_of_forked_ranks(ranks):
    assert run_ranks(ranks, "cpu", use_store_with_a_full_disk) == [3000] * ranks
