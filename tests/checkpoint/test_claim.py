"""One job at a time writes to a checkpoint folder, on a disk or in an object store."""

import contextlib
import errno
import functools
import json
import os
import signal
import time
from unittest import mock

import pytest

from tests.checkpoint.disturbances import contents, signal_during
from tests.helpers import tiny
from tests.jobs import attempt, finish, refusal, saved
from tests.observe.records import launch
from torchtitan.checkpoint.claim import LOCK, RECORD, claimed
from torchtitan.checkpoint.saver import Committer, SaveRequest
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.errors import InputError, RunError
from torchtitan.runtime.channel import Channel
from torchtitan.runtime.environment import LAUNCH_ID, RankInfo
from torchtitan.storage import lease, locks
from torchtitan.storage.folders import open_folder
from torchtitan.storage.lease import Holder, LaunchId
from torchtitan.training import start

ELSEWHERE = Holder(LaunchId("theirs", 0), "far", "another machine", 1, 0.0)


@pytest.fixture(autouse=True)
def own_launch(monkeypatch):
    monkeypatch.delenv(LAUNCH_ID, raising=False)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)


@contextlib.contextmanager
def in_launch(name, world):
    with mock.patch.dict(os.environ, {LAUNCH_ID: name, "TORCHELASTIC_RESTART_COUNT": "1"}):
        yield


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", [{}, {"checkpoint__enable": None}, {"checkpoint__create_seed_checkpoint": True}])
def test_a_second_job_is_refused_and_spares_the_save_under_way(done, tmp_path, case):
    store = done / "checkpoint"
    (store / "step-6").rename(store / ".step-6.partial")
    before = contents(store)
    with claimed(open_folder(str(store))):
        error = refusal(tmp_path / "second", checkpoint__folder=store, **case)
    assert f"in use by a running job (process {os.getpid()}" in error and contents(store) == before
    assert not (tmp_path / "second").exists()


@pytest.mark.slow
def test_a_reader_a_restart_and_a_launch_after_a_kill_go_on(cut_short, tmp_path):
    store = cut_short / "checkpoint"
    with in_launch("ours", None):
        held = claimed(open_folder(str(store)))
        held.__enter__()
    try:
        assert "Resuming" in finish(tmp_path / "reader", checkpoint__folder=store, checkpoint__load_only=True)
        assert "Resuming" in finish(cut_short, functools.partial(in_launch, "ours"))
    finally:
        held.__exit__(None, None, None)
    with pytest.raises(RunError, match="died"):
        attempt(cut_short, functools.partial(signal_during, 1, signal.SIGKILL), steps=8)
    assert LOCK in saved(cut_short)
    finish(cut_short, steps=8)
    assert saved(cut_short) == ["step-2", "step-4", "step-6", "step-8"]


def test_a_claim_leaves_nothing_behind(tmp_path):
    with claimed(open_folder(f"{tmp_path}/new/checkpoint")):
        assert (tmp_path / "new" / "checkpoint" / LOCK).exists()
    assert not any(tmp_path.iterdir())


def test_a_node_that_does_not_share_the_folder_is_refused_at_start_up(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "_VISIBLE_AFTER_SECONDS", 0)
    world = mock.Mock(rank=8, place=RankInfo(8, 16, 0, 8), raise_on_all_ranks=contextlib.nullcontext)
    config = tiny(dump=tmp_path)
    with claimed(open_folder(f"{tmp_path}/checkpoint")), start.claim_checkpoints(config, world):
        pass
    with pytest.raises(InputError, match="Rank 8 does not see"), start.claim_checkpoints(config, world):
        pass


@pytest.fixture(params=["object store", "file system without locks"])
def remote(request, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.lockf", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(locks, "JOB_LEASE_SECONDS", 0.05)
    return open_folder(f"memory://{tmp_path.name}" if request.param == "object store" else str(tmp_path))


def test_a_lock_that_is_local_to_each_node_still_keeps_another_node_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    folder = open_folder(str(tmp_path))
    with claimed(folder):  # a process may take its own lock again, as each node may under `localflock`
        monkeypatch.setattr(Holder, "of_process", lambda *_: ELSEWHERE)
        with pytest.raises(InputError, match="in use"), claimed(folder):
            pass


def test_a_lease_of_another_machine_holds_while_it_is_renewed(remote):
    remote.put(LOCK, ELSEWHERE.encode())
    renewed = ELSEWHERE.encode(renewals=1)
    clock = mock.Mock(sleep=lambda _: remote.put(LOCK, renewed))
    with mock.patch.object(locks, "time", clock), pytest.raises(InputError, match="process 1 on far"), claimed(remote):
        pass
    assert remote.get(LOCK) == renewed

    with claimed(remote) as check:
        check()
        while json.loads(remote.get(LOCK))["renewals"] == 0:
            time.sleep(0.01)
    assert remote.get(LOCK) is None


def test_a_lease_of_this_machine_holds_while_its_process_runs(remote):
    holder = Holder.of_process(os.getppid(), ELSEWHERE.launch)
    remote.put(LOCK, holder.encode())
    with pytest.raises(InputError, match="in use"), claimed(remote):
        pass
    with in_launch("theirs", None), claimed(remote) as check:
        check()
    remote.put(LOCK, holder._replace(started=holder.started - 60).encode())  # its id is now another process's
    with claimed(remote) as check:
        check()


@pytest.mark.parametrize("remote", ["file system without locks"], indirect=True)
def test_a_dump_folder_is_held_by_a_lease_too(remote):
    holder = Holder.of_process(os.getppid(), ELSEWHERE.launch)
    remote.put(RECORD.file, holder.encode())
    with pytest.raises(InputError, match=rf"job\.dump_folder, .* is in use by a running job \(process {holder.pid} "):
        launch(remote.path, steps=1, checkpoint__enable=False)
    assert remote.names() == {RECORD.file} and remote.get(RECORD.file) == holder.encode()

    remote.put(RECORD.file, holder._replace(started=holder.started - 60).encode())
    assert launch(remote.path, steps=1, checkpoint__enable=False) and RECORD.file not in remote.names()


def test_a_job_that_has_lost_its_lease_touches_nothing(remote, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 3600)
    store = CheckpointStore(remote)
    with claimed(remote) as check:
        remote.put(LOCK, ELSEWHERE.encode())
        store[2].begin()
        with pytest.raises(InputError, match="in use"):
            Committer(store, 0, Channel(0, 1, None), check)(SaveRequest(2, "weights", State({})), mock.Mock())
    assert set(remote.names()) == {LOCK, store[2].draft.name} and store[2].draft.is_scratch()
