"""Holds what was read ahead: a bounded part in memory, and the rest in one temporary file."""

import contextlib
import itertools
import sqlite3
import threading
from collections.abc import Iterator

from torchtitan.errors import RunError

IN_MEMORY = 2**25


class SpillBuffer:
    """Stores blocks of bytes by key, for any thread.

    The file is a temporary SQLite database, which reuses the space of what was dropped and goes with the process.
    """

    def __init__(self) -> None:
        self._held: dict[int, bytes] = {}
        self._size, self._keys, self._lock = 0, itertools.count(), threading.Lock()
        self._file: sqlite3.Connection | None = None

    def put(self, data: bytes) -> int:
        with self._lock:
            key = next(self._keys)
            if self._size + len(data) <= IN_MEMORY:
                self._held[key] = data
                self._size += len(data)
            else:
                with self._on_disk() as file:
                    file.execute("insert into blocks values (?, ?)", (key, data))
            return key

    def get(self, key: int) -> bytes:
        with self._lock:
            if key in self._held:
                return self._held[key]
            with self._on_disk() as file:
                return file.execute("select data from blocks where key = ?", (key,)).fetchone()[0]

    def drop(self, key: int) -> None:
        with self._lock:
            if key in self._held:
                self._size -= len(self._held.pop(key))
            else:
                with self._on_disk() as file:
                    file.execute("delete from blocks where key = ?", (key,))

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._file is None:
                self._file = sqlite3.connect("", isolation_level=None, check_same_thread=False)
                self._file.executescript(
                    "pragma journal_mode = off; pragma secure_delete = off; pragma temp_store = file;"
                    "create table blocks (key integer primary key, data blob)"
                )
            yield self._file
        except sqlite3.Error as error:
            raise RunError(
                f"Cannot keep a stream's read-ahead in a temporary file: {error}. Free some space, or set TMPDIR to "
                "a folder on a larger local disk."
            ) from None
