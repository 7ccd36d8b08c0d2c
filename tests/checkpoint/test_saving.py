import contextlib
import errno
import functools
import itertools
import os
import resource
import shutil
import signal
import sys
import threading
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.kills import MODES, survive
from tests.checkpoint.disturbances import contents
from tests.helpers import ROOT, curve, flags, rows, run
from tests.jobs import SAVING, assert_close, assert_identical, attempt, finish, refusal, saved, tensors_at
from torchtitan.checkpoint.saver import Committer
from torchtitan.checkpoint.writer_process import WriterProcess
from torchtitan.data.mixture import MixtureDataset
from torchtitan.errors import RunError
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.optim.guard import StepGuard
from torchtitan.storage.folders import LocalFolder
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training import saving
from torchtitan.training.feed import Feed
from torchtitan.training.start import claim_record


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("mode", MODES)
def test_random_kills_change_nothing(tmp_path, mode):
    outcome = survive(mode, kills=3, ranks=2, folder=tmp_path, seed=5)
    assert outcome.kills >= 2 and outcome.identical


@contextlib.contextmanager
def killed_at(event, occurrence, world):
    count = itertools.count(1)

    def hook(name, arguments):
        reading = name == "open" and "r" in str(arguments[1])
        if name == event[0] and event[1] in str(arguments[0]) and not reading and next(count) == occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    yield


@pytest.mark.slow
def test_a_kill_at_each_point_of_a_commit_changes_nothing(tmp_path, calm):
    points = [("open", "distcp"), ("open", "partial/manifest"), ("os.rename", ".partial"), ("open", "metrics.jsonl")]
    points += [("os.rename", "/step-"), ("os.remove", "state.json")]
    job = {"checkpoint__interval": 1, "checkpoint__keep_latest_k": 1}
    for point in points:
        with pytest.raises(RunError, match="died"):
            attempt(tmp_path, functools.partial(killed_at, point, 1 + (point[1] == "distcp")), **job)
    finish(tmp_path, **job)
    assert saved(tmp_path) == ["step-6"]
    assert curve(tmp_path) == curve(calm)
    assert_identical(tensors_at(tmp_path, 6), tensors_at(calm, 6))


@contextlib.contextmanager
def writer_held_back(world):
    """The save of step 2 is written only once step 3 has changed the weights."""
    released, calls = threading.Event(), itertools.count(1)
    commit, next_batch = Committer.__call__, Feed.next

    def held(*arguments):
        assert released.wait(60)
        commit(*arguments)

    def releasing(feed):
        if next(calls) == 4:
            released.set()
        return next_batch(feed)

    with mock.patch.object(Committer, "__call__", held), mock.patch.object(Feed, "next", releasing):
        yield


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("mode", MODES[1:])
def test_a_background_save_holds_the_state_of_its_own_step(tmp_path, calm, mode):
    finish(tmp_path, writer_held_back, checkpoint__async_mode=mode)
    for step in (2, 4, 6):
        assert_identical(tensors_at(tmp_path, step), tensors_at(calm, step))
    assert [step for step, row in rows(tmp_path).items() if "checkpoint_stall_seconds" in row] == [2, 4, 6]


@contextlib.contextmanager
def disk_fills(world):
    """For the last rank, in the middle of its file of step 4."""
    original = LocalFolder.writing

    @contextlib.contextmanager
    def writing(folder, name):
        with original(folder, name) as file:
            if "step-4" in folder.name and world.rank == world.size - 1:
                full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                yield mock.Mock(write=mock.Mock(side_effect=itertools.chain([1] * 5, itertools.repeat(full))))
            else:
                yield file

    with mock.patch.object(LocalFolder, "writing", writing):
        yield


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_full_disk_stops_every_rank_and_spares_earlier_saves(tmp_path, mode):
    ran = attempt(tmp_path, disk_fills, checkpoint__async_mode=mode, checkpoint__keep_latest_k=1, shard=2, steps=50)
    assert (ran.status, ran.error) == (1, f"Could not save {tmp_path}/checkpoint/step-4: No space left on device.")
    assert saved(tmp_path) == ["step-2"] and max(rows(tmp_path)) <= 6
    assert "Resuming from" in finish(tmp_path, steps=3)


@contextlib.contextmanager
def writer_process_fails(how, world):
    stage, calls = WriterProcess.stage, itertools.count(1)

    def staging(writer, parts):
        (process,) = psutil.Process().children()
        process.send_signal(signal.SIGTERM)  # which must not end it
        if next(calls) == 2:
            process.kill() if how == "killed" else process.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        stage(writer, parts)

    with mock.patch.object(WriterProcess, "stage", staging):
        yield


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
@pytest.mark.parametrize(("how", "cause"), [("killed", "ended with status -9"), ("limited", "File too large")])
def test_a_failure_in_the_writer_process_stops_the_run(tmp_path, how, cause):
    ran = attempt(tmp_path, functools.partial(writer_process_fails, how), checkpoint__async_mode=MODES[2])
    assert ran.status == 1 and cause in ran.error
    assert saved(tmp_path) == ["step-2"]


def test_retention_removes_only_its_own_finished_checkpoints(cut_short):
    folder = cut_short / "checkpoint"
    for decoy in ("step-1", "step-5", "step-3.backup", "notes"):
        (folder / decoy).mkdir()
        (folder / decoy / "mine.txt").write_text("keep")
    shutil.copytree(folder / "step-4", folder / ".step-7.partial")
    log = finish(cut_short, checkpoint__keep_latest_k=2, checkpoint__interval=1)
    assert "step-5 is not a checkpoint" in log
    assert saved(cut_short) == ["notes", "step-1", "step-3.backup", "step-5", "step-5.replaced", "step-6"]
    assert len(list(folder.glob("*/mine.txt"))) == 4


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("killed", [False, True])
def test_retention_and_a_rewind_spare_a_users_files_inside_a_step(done, killed):
    folder = done / "checkpoint"
    mine = ["step-2/notes.txt", "step-2/scores/eval.json", "step-2/tokenizer.model"]
    for name in (*mine, "step-6/notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("keep")
    job = {"checkpoint__keep_latest_k": 1, "checkpoint__load_step": 4}
    if killed:
        with pytest.raises(RunError, match="died"):
            attempt(done, functools.partial(killed_at, ("os.remove", "step-2/shards.json"), 1), **job)
        job = {"checkpoint__keep_latest_k": 1, "steps": 7}
    finish(done, **job)
    assert sorted(str(path.relative_to(folder)) for path in contents(folder / "step-2")) == mine
    assert (folder / "step-6.rewound" / "notes.txt").read_text() == "keep" and "step-4" not in saved(done)


@contextlib.contextmanager
def step_4_goes_wrong(how, world):
    """Its loss is not finite, or the samples that follow it cannot be read."""
    calls, veto, read = itertools.count(1), StepGuard.should_skip, MixtureDataset.read

    def vetoing(guard, loss):
        return veto(guard, loss * (torch.nan if next(calls) == 4 else 1))

    def reading(*arguments):
        if next(calls) == 5:
            raise RunError("The data is gone.")
        return read(*arguments)

    with (
        mock.patch.object(StepGuard, "should_skip", vetoing)
        if how == "loss"
        else mock.patch.object(MixtureDataset, "read", reading)
    ):
        yield


@pytest.mark.parametrize(("how", "interval", "phrase"), [("loss", 2, "were skipped"), ("data", 3, "data is gone")])
def test_the_save_of_a_failing_job_evicts_no_checkpoint(tmp_path, how, interval, phrase):
    """Whether or not a save was due at that step."""
    job = {"checkpoint__keep_latest_k": 1, "checkpoint__interval": interval, "training__max_skipped_steps": 1}
    ran = attempt(tmp_path, functools.partial(step_4_goes_wrong, how), **job)
    assert ran.status == 1 and phrase in ran.error
    assert saved(tmp_path) == [f"step-{interval}", "step-4"]


@contextlib.contextmanager
def ten_seconds_a_look_on_rank_1(world):
    clock = itertools.count(step=10 * world.rank)
    with mock.patch.object(saving, "time", mock.Mock(monotonic=lambda: next(clock))):
        yield


@pytest.mark.slow
def test_an_interval_in_seconds_is_one_decision_of_all_ranks(tmp_path):
    job = {"checkpoint__interval_type": "seconds", "checkpoint__interval": 25, "shard": 2}
    finish(tmp_path, ten_seconds_a_look_on_rank_1, **job, checkpoint__enable_first_step_checkpoint=True)
    assert saved(tmp_path) == ["step-1", "step-4", "step-6"]


@pytest.mark.slow
def test_a_last_save_of_weights_alone(cut_short, calm):
    job = {
        "checkpoint__model_weights_only": True,
        "checkpoint__export_dtype": "bfloat16",
        "checkpoint__keep_latest_k": 1,
    }
    finish(cut_short, **job)
    assert saved(cut_short) == ["step-4", "step-6"]
    weights = {name: tensor for name, tensor in tensors_at(calm, 6).items() if not name.startswith("optimizer")}
    assert_identical(tensors_at(cut_short, 6), {name: tensor.bfloat16().float() for name, tensor in weights.items()})
    entries = dcp.FileSystemReader(cut_short / "checkpoint" / "step-6").read_metadata().state_dict_metadata
    assert {entry.properties.dtype for entry in entries.values()} == {torch.bfloat16}

    assert "Nothing to do" in finish(cut_short, **job)
    assert f"Resuming from {cut_short}/checkpoint/step-4" in finish(cut_short, **job, steps=7)
    shutil.rmtree(cut_short / "checkpoint" / "step-6")
    assert "exclude_from_loading" in refusal(cut_short, steps=8)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_dcp_and_the_tokenizer_open_a_sharded_checkpoint(tmp_path, calm):
    finish(tmp_path, shard=3, tp=2, steps=2, lr_scheduler__total_steps=6)
    folder, expected = tmp_path / "checkpoint" / "step-2", tensors_at(calm, 2)
    state = {name: torch.full_like(tensor, torch.nan) for name, tensor in expected.items()}
    dcp.load(state, checkpoint_id=folder)
    torch.testing.assert_close(state, expected, rtol=0, atol=1e-5)
    assert_close(state, expected, 1e-3)
    assert load_tokenizer(folder).fingerprint == load_tokenizer().fingerprint


@pytest.mark.slow
def test_training_from_a_seed_checkpoint_equals_training_without_one(tmp_path, calm):
    layout = flags(**SAVING, dump=tmp_path, pp=2, tp=3, shard=4)
    result = run([ROOT / "create_seed_checkpoint.sh", *layout], cwd=tmp_path, NGPU="24")
    assert result.returncode == 0, result.stderr
    assert saved(tmp_path) == ["step-0"]
    assert "Starting from the weights" in finish(tmp_path, seed=None, checkpoint__keep_latest_k=1)
    assert saved(tmp_path) == ["step-0", "step-6"]
    assert curve(tmp_path) == curve(calm)
    assert_identical(tensors_at(tmp_path, 6), tensors_at(calm, 6))


def test_an_unwritable_folder_is_named_before_training(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to checkpoint.folder" in refusal(tmp_path, checkpoint__folder="file/under", shard=2)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_second_job_on_a_live_folder_is_refused(done):
    with claim_record(DumpFolder(str(done))):
        assert f"in use by a running job (process {os.getpid()}" in refusal(done, steps=7)
    finish(done, steps=7)
