"""The restart policy, on the records that attempts leave."""

import os
import resource
import socket

import pytest

from tests.helpers import flags, torchtitan
from torchtitan.errors import InputError, NonRetryableError, RunError, StartAgain
from torchtitan.launch.assignment import NodeStatus
from torchtitan.launch.membership import Membership
from torchtitan.launch.plan import Nodes
from torchtitan.launch.ranks import run_ranks
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory
from torchtitan.runtime import network
from torchtitan.runtime.attempt_record import AttemptRecord, current_launch, request_overrides
from torchtitan.runtime.environment import LAUNCH_ID, LAUNCHER


def new_record(folder):
    record = AttemptRecord(folder)
    record.clear()
    return record


def after_failure(history, folder, step, *errors):
    record = new_record(folder)
    record.write_progress(step, {})
    for error in errors:
        record.write_error(error)
    return history.after(AttemptOutcome.from_record(record, "A rank failed."), record.progress())


def two_fixed_nodes():
    with socket.create_server((network.LOOPBACK, 0)) as free:
        address = f"{network.LOOPBACK}:{free.getsockname()[1]}"
    return [Membership(Nodes(1, 2, 2, index, address), {}, 10, 30, fixed=True) for index in (0, 1)]


@pytest.mark.parametrize("error", [InputError("The data is wrong."), NonRetryableError("It has diverged.")])
def test_what_no_restart_can_mend_is_not_retried_on_any_node(tmp_path, error):
    first, second = two_fixed_nodes()
    broken = RunError("A collective broke.")
    ending = after_failure(RestartHistory(), tmp_path, 5, broken, error).final_outcome(100)
    assert ending and (str(ending.error()), ending.error().status) == (str(error), error.status)
    second.close(ending)

    history = after_failure(RestartHistory(), tmp_path, 5, broken)
    assert history.final_outcome(100) is None
    status = NodeStatus(name="first", hosts_store=True, node_rank=0, history=history)
    assert first.meet(status, False, lambda nodes: pytest.fail("The nodes have met again.")) == ending


def test_a_node_rank_that_has_joined_already_is_refused():
    first, _ = two_fixed_nodes()
    with pytest.raises(InputError, match="--node-rank 1 has already joined"):
        Membership(Nodes(1, 2, 2, 1, f"{first.host}:{first.port}"), {}, 10, 30, fixed=True)


def test_only_a_failure_that_recurs_ends_the_job(tmp_path):
    history = RestartHistory()
    for step in (5, 5, 6, 7, 7, 7):
        assert history.final_outcome(100) is None
        history = after_failure(history, tmp_path, step, RunError("It broke."))
    ending = history.final_outcome(100)
    assert ending and ending.cause == "The job has failed 3 times at step 7, so it ends. The last failure: It broke."


def test_a_start_with_other_settings_uses_up_no_restart_and_keeps_the_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.setenv(LAUNCHER, str(tmp_path))
    history = RestartHistory()
    for error in (
        StartAgain("Why.", {"compile.enable": False}),
        StartAgain("Why.", {"activation_checkpoint.mode": "full"}),
    ):
        record = new_record(tmp_path)
        request_overrides(error)
        history = history.after(AttemptOutcome.from_record(record, "A rank failed."), None)
    assert history.final_outcome(0) is None
    assert history.overrides == {"compile.enable": False, "activation_checkpoint.mode": "full"}


def test_an_error_takes_no_room_that_was_not_reserved(tmp_path):
    record = new_record(tmp_path)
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
