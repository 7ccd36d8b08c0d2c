"""Keeps downloaded blocks on disk, up to a bound. Any number of processes share the folder with no lock."""

import contextlib
import functools
import os
import shutil
from pathlib import Path
from typing import IO

from torchtitan.log import logger
from torchtitan.storage.files import write_atomically

# Blocks are hashed into subfolders, each with its share of the bound, so eviction scans only one.
_BUCKET_BYTES, _BUCKET_BLOCKS = 2**29, 2**10


class BlockCache:
    def __init__(self, folder: Path, bound: int) -> None:
        self._folder, self.bound = folder, bound
        self._buckets = max(1, bound // _BUCKET_BYTES)

    def open(self, key: str) -> IO[bytes] | None:
        """The block stays readable if it is evicted while it is open."""
        path = self._path(key)
        with contextlib.suppress(OSError):
            os.utime(path)
        with contextlib.suppress(OSError):
            return path.open("rb", buffering=0)
        return None

    def keep(self, key: str, data: bytes | bytearray) -> None:
        """Stores a block. A failure is only a warning, since it costs nothing but traffic."""
        path, room = self._path(key), self.bound // self._buckets - len(data)
        if room < 0:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _drop_buckets(self._folder, self._buckets)
            _evict(path.parent, room)
            with contextlib.suppress(FileNotFoundError):  # another process has evicted the unfinished file
                write_atomically(path, data, concurrent=True)
        except OSError as error:
            _warn(self._folder, error.strerror)

    def _path(self, key: str) -> Path:
        return self._folder / str(int(key, 16) % self._buckets) / key


def _evict(bucket: Path, room: int) -> None:
    """Removes the least recently used blocks, until the rest take at most `room` bytes."""
    blocks = []
    with os.scandir(bucket) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for count, (_, size, path) in enumerate(sorted(blocks, reverse=True), 1):
        room -= size
        if room < 0 or count >= _BUCKET_BLOCKS:
            Path(path).unlink(missing_ok=True)


@functools.cache
def _drop_buckets(folder: Path, kept: int) -> None:
    """Removes the subfolders that only an earlier, larger bound has used."""
    for bucket in folder.iterdir():
        if bucket.name.isdecimal() and int(bucket.name) >= kept:
            shutil.rmtree(bucket, ignore_errors=True)


@functools.cache
def _warn(folder: Path, reason: str | None) -> None:
    logger.warning(
        f"Cannot write the download cache in {folder}: {reason}. Some data may be fetched more than once. Set "
        "data.cache_dir to another folder."
    )
