"""A passing fault at any point gives status 1, and long work shows that it advances."""

import builtins
import contextlib
import errno
import glob
import io
import itertools
import os
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from tests.data.corpora import Reader, documents, save_jsonl, save_megatron, tokenizer, tokens_of
from torchtitan import progress
from torchtitan.data.documents.reader import DocumentReader, ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.documents.texts import files_text
from torchtitan.data.files.listing import matching
from torchtitan.data.tokens import cache
from torchtitan.data.tokens.folder_writer import write_tokens
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import InputError, RunError
from torchtitan.storage import locks
from torchtitan.tokenizer.loading import load_tokenizer

DOCS = documents(40)


@contextlib.contextmanager
def failing(root, first, code):
    """From the `first` use of anything under `root` on, each one fails. The list fills if one has."""
    uses, failed, real_open = itertools.count(), [], io.open

    def use(path):
        if str(path).startswith(str(root)) and next(uses) >= first:
            failed.append(path)
            raise OSError(code, os.strerror(code), str(path))

    class File(io.FileIO):
        def read(self, *size):
            use(self.name)
            return super().read(*size)

        def readinto(self, buffer):
            use(self.name)
            return super().readinto(buffer)

    def opening(path, mode="r", buffering=-1, *more, **options):
        use(path)
        if mode != "rb":
            return real_open(path, mode, buffering, *more, **options)
        return io.BufferedReader(File(os.fspath(path))) if buffering else File(os.fspath(path))

    def checked(call, name=lambda path: path):
        return lambda path, *more, **options: (use(name(path)), call(path, *more, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "scandir", "open"):
            patch.setattr(os, name, checked(getattr(os, name)))
        patch.setattr(os, "pread", checked(os.pread, lambda descriptor: root))
        patch.setattr(io, "open", opening)
        patch.setattr(builtins, "open", opening)
        yield failed


def save(kind, folder):
    """Returns the settings that read it."""
    (folder / "inner").mkdir(parents=True)
    if kind in ("jsonl", "jsonl.gz", "stream", "glob", "ours"):
        for name, texts in (("a", DOCS[:20]), ("inner/b", DOCS[20:])):
            save_jsonl(folder / f"{name}.{'jsonl.gz' if kind == 'jsonl.gz' else 'jsonl'}", texts)
    if kind == "ours":
        prepare([str(folder)], "text", tokenizer(), folder := folder.with_name("tokens"))
    elif kind == "parquet":
        pq.write_table(pa.table({"text": DOCS}), folder / "a.parquet")
    elif kind == "npy":
        np.save(folder / "a.npy", np.array(tokens_of(DOCS)))
    elif kind == "megatron":
        save_megatron(folder / "a", [[tokens_of([text])] for text in DOCS])
    location = folder / "**/*.jsonl" if kind == "glob" else folder
    return {"data": location, "data__streaming": kind == "stream", "data__document_masking": True, "batch": 2}


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "stream", "glob", "npy", "megatron", "ours"])
def test_storage_that_fails_at_any_point_gives_status_1(tmp_path, kind):
    settings = save(kind, tmp_path / "storage/data")
    expected = Reader(**settings, data__cache_dir=tmp_path / "cache").steps(1)
    for first in itertools.count():
        code = (errno.EIO, errno.ESTALE)[first % 2]
        with failing(tmp_path / "storage", first, code) as failed:
            try:
                found = Reader(**settings, data__cache_dir=tmp_path / f"cache-{first}").steps(1)
            except RunError as error:
                assert error.status == 1 and os.strerror(code) in str(error) and "storage" in str(error), (first, error)
            else:
                assert np.array_equal(found, expected)
        if not failed:
            break
    assert first > 5


def test_a_cache_that_fails_at_any_point_gives_status_1_and_is_kept(tmp_path):
    settings = save("jsonl", tmp_path / "data") | {"data__cache_dir": tmp_path / "cache"}
    Reader(**settings)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("tokens.*")}
    for first in range(10):
        with failing(tmp_path / "cache", first, errno.ESTALE), pytest.raises(RunError) as caught:
            Reader(**settings).steps(1)
        assert caught.value.status == 1, caught.value
    assert before and before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize(("code", "status"), [(errno.EIO, 1), (errno.EACCES, 2)])
@pytest.mark.parametrize("first", range(3))
def test_a_tokenizer_that_cannot_be_read(tmp_path, code, status, first):
    (tmp_path / "tokenizer.model").write_text(tokenizer().files["tokenizer.model"])
    with failing(tmp_path, first, code), pytest.raises(RunError, match=os.strerror(code)) as caught:
        load_tokenizer(tmp_path / "tokenizer.model")
    assert caught.value.status == status


def test_a_file_that_may_not_be_read_is_wrong_input(tmp_path):
    file = save_jsonl(tmp_path / "a.jsonl", DOCS)
    with failing(tmp_path, 0, errno.EACCES), pytest.raises(InputError, match=r"a\.jsonl: Permission denied"):
        list(DocumentReader(file, ReadOptions(), FileCursor()))


def test_patterns_match_as_in_glob(tmp_path, monkeypatch):
    for name in ("a.txt", ".b.txt", "x/c.txt", "x/.d/e.txt", "x/y/f.jsonl", "z[1]/g.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "x/y")
    (tmp_path / "broken.txt").symlink_to(tmp_path / "absent")
    monkeypatch.chdir(tmp_path)
    parts = ["*", "**", "*.txt", ".*", "x", "?", "z[[]1]", "..", "c.txt", "broken.txt"]
    for root, first, second, end in itertools.product(["", f"{tmp_path}/"], parts[:7], ["", *parts], ["", "/"]):
        pattern = root + "/".join(filter(None, [first, second])) + end
        assert {*map(Path, matching(pattern, on_repeat=None))} == {*map(Path, glob.glob(pattern, recursive=True))}, (
            pattern
        )


@pytest.fixture
def advances(monkeypatch):
    """Grows with each call of `advance`."""
    calls = []
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: calls.append(0) or 0.0}))
    return calls


def test_hashing_and_tokenising_advance(tmp_path, advances):
    file = save_jsonl(tmp_path / "a.jsonl", documents(24, words=(30_000, 30_000)))
    cache.content_identity([file], "", tmp_path)
    assert len(advances) >= file.stat().st_size // 2**20 >= 3
    advances.clear()
    write_tokens(files_text([file], ReadOptions(), "a"), tokenizer(), tmp_path)
    assert len(advances) >= 10


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_skipping_ahead_advances(tmp_path, advances, name):
    texts = documents(2000)
    save_jsonl(tmp_path / "a.jsonl.gz", texts)
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    assert next(iter(DocumentReader(tmp_path / name, ReadOptions(), FileCursor(1999)))).text == texts[-1]
    assert len(advances) >= 7


@pytest.mark.parametrize("holder_works", [True, False])
def test_waiting_for_another_job_advances_only_while_that_one_does(tmp_path, advances, monkeypatch, holder_works):
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.01)
    looks, real_stat, lock = threading.Semaphore(0), Path.stat, FileLock(tmp_path / "lock")
    (tmp_path / "work").touch()

    def wait():
        with locks.writing_alone(tmp_path / "lock", tmp_path / "work"):
            pass

    def stat(path, **options):
        if holder_works:
            os.utime(path, ns=(0, time.monotonic_ns()))
        looks.release()
        return real_stat(path, **options)

    with lock, monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda path, **more: (stat if path.name == "work" else real_stat)(path, **more))
        (waiter := threading.Thread(target=wait)).start()
        assert all(looks.acquire(timeout=60) for _ in range(5))
        count = len(advances)
    waiter.join()
    assert count >= 4 if holder_works else count == 1
