"""One writer at a time, where file locks do not reach other nodes."""

import errno
import fcntl
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.data.corpora import documents, save_jsonl, tokenizer, tokens_of
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.texts import files_text
from torchtitan.data.tokens import folder_writer
from torchtitan.data.tokens.cache import cached_tokens
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import RunError
from torchtitan.storage import lease, locks
from torchtitan.storage.files import write_atomically
from torchtitan.storage.folders import LocalFolder
from torchtitan.storage.lease import Holder
from torchtitan.storage.locks import LockHeldError, writing_alone


@pytest.fixture(autouse=True)
def separate_nodes(monkeypatch):
    """Each thread is a node, and each gets any file lock that it asks for."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lease, "machine_id", lambda: threading.current_thread().name)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)


DEAD = Holder(None, "far", "another machine", 1, 0.0)


@pytest.mark.parametrize("mount", ["localflock", "noflock"])
def test_one_node_fills_the_cache(tmp_path, monkeypatch, mount):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if mount == "noflock":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    texts, opened, together = documents(3000), [], threading.Barrier(4)
    text = files_text([save_jsonl(tmp_path / "a.jsonl", texts)], ReadOptions(), "one identity")
    noting, loaded = text._replace(open=lambda *place: opened.append(place) or text.open(*place)), tokenizer()

    def node(_):
        together.wait()
        stored = cached_tokens(noting, loaded, tmp_path / "cache").tokens
        return stored.read(0, stored.length).tolist()

    with ThreadPoolExecutor(4) as nodes:
        assert [*nodes.map(node, range(4))] == [tokens_of(texts)] * 4
    assert len(opened) == 1


def test_a_writer_on_another_node_is_not_disturbed(tmp_path):
    def attempt():
        with writing_alone(tmp_path / "lock", None):
            pass

    with ThreadPoolExecutor(1) as other:
        with writing_alone(tmp_path / "lock", None) as claim:
            assert isinstance(other.submit(attempt).exception(), LockHeldError)
            claim.check()
        other.submit(attempt).result()
    assert [file.name for file in tmp_path.iterdir()] == ["lock"]


@pytest.mark.parametrize("left", ["here", "elsewhere", "in the middle of a takeover"])
def test_a_dead_writers_lease_is_taken_over(tmp_path, monkeypatch, left):
    (dead := subprocess.Popen(["true"])).wait()
    holder = DEAD._replace(machine=lease.machine_id(), pid=dead.pid) if left == "here" else DEAD
    (tmp_path / "lock.lease").write_bytes(holder.encode())
    if left == "in the middle of a takeover":
        (tmp_path / "lock.lease.next").touch()
    monkeypatch.setattr(locks, "WRITER_LEASE_SECONDS", 0.05)
    monkeypatch.setattr(locks, "time", clock := mock.Mock(wraps=time))
    with writing_alone(tmp_path / "lock", None) as claim:
        claim.check()
    assert clock.sleep.called == (left != "here")  # a process on this machine needs no waiting for
    assert [file.name for file in tmp_path.iterdir()] == ["lock"]


@pytest.mark.parametrize("before", [None, DEAD], ids=["free", "abandoned"])
@pytest.mark.parametrize("moment", range(2), ids=["after its look", "while it has the draft"])
def test_only_one_of_two_that_ask_at_once_gets_the_lease(tmp_path, monkeypatch, before, moment):
    if before:
        (tmp_path / "lock.lease").write_bytes(before.encode())
    monkeypatch.setattr(lease, "time", clock := mock.Mock(monotonic=lambda: 0))
    first, second = locks.WriterLease(tmp_path / "lock"), locks.WriterLease(tmp_path / "lock")
    assert first.is_free() == second.is_free() == (not before)
    clock.monotonic = lambda: locks.WRITER_LEASE_SECONDS + 1
    get, reads, acquired = LocalFolder.get, itertools.count(), []

    def read_and_be_overtaken(folder, name):
        content = get(folder, name)
        if next(reads) == moment:
            acquired.append(second.try_acquire())
        return content

    monkeypatch.setattr(LocalFolder, "get", read_and_be_overtaken)
    acquired.append(first.try_acquire())
    assert acquired == [second.is_ours(), first.is_ours()] == [moment == 0, moment == 1]
    assert [file.name for file in tmp_path.iterdir()] == ["lock.lease"]


def test_a_writer_that_was_taken_for_dead_stops_writing(tmp_path, monkeypatch):
    encode, output = folder_writer.encode, tmp_path / "out"

    def overtaken(pieces, loaded):
        write_atomically(output / ".lock.lease", DEAD.encode())
        return encode(pieces, loaded)

    monkeypatch.setattr(folder_writer, "encode", overtaken)
    with pytest.raises(RunError, match="taken over"):
        prepare([str(save_jsonl(tmp_path / "a.jsonl", documents(5)))], "text", tokenizer(), output)
    assert not (output / "tokens.bin").read_bytes()
    assert (output / ".lock.lease").read_bytes() == DEAD.encode()
