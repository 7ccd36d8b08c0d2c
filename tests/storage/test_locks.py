"""One writer at a time, where file locks do not reach other nodes."""

import errno
import fcntl
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.corpora import documents, save_jsonl, tokenizer, tokens_of
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.texts import files_text
from torchtitan.data.tokens import folder_writer
from torchtitan.data.tokens.cache import cached_tokens
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import RunError
from torchtitan.storage import locks
from torchtitan.storage.locks import LockHeldError, writing_alone


@pytest.fixture(autouse=True)
def separate_nodes(monkeypatch):
    """Each thread is a node, and each gets any file lock that it asks for."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(locks, "machine_id", lambda: threading.current_thread().name)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.02)


def leave_claim(lock, machine, pid):
    lock.with_name(f"{lock.name}.claims").mkdir()
    (lock.with_name(f"{lock.name}.claims") / "0").write_text(f"{machine}\n{pid} token\n0")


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
    assert not (tmp_path / "lock.claims").exists()


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_dead_writers_claim_is_taken_over(tmp_path, monkeypatch, where):
    (dead := subprocess.Popen(["true"])).wait()
    leave_claim(
        tmp_path / "lock", f"{socket.gethostname()} {locks.machine_id()}" if where == "here" else where, dead.pid
    )
    monkeypatch.setattr(locks, "ABANDONED_SECONDS", 0.05)
    with writing_alone(tmp_path / "lock", None) as claim:
        claim.check()
        assert (claim._seen is None) == (where == "here")  # a process on this machine needs no waiting for


def test_a_writer_that_was_taken_for_dead_stops_writing(tmp_path, monkeypatch):
    encode, output = folder_writer.encode, tmp_path / "out"

    def overtaken(pieces, loaded):
        (output / ".lock.claims/1").touch()
        return encode(pieces, loaded)

    monkeypatch.setattr(folder_writer, "encode", overtaken)
    with pytest.raises(RunError, match="taken over"):
        prepare([str(save_jsonl(tmp_path / "a.jsonl", documents(5)))], "text", tokenizer(), output)
    assert not (output / "tokens.bin").read_bytes()
    assert (output / ".lock.claims/1").exists()
