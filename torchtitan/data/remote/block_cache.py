"""Downloaded blocks on disk, up to a bound. Any number of processes may share the folder, and none takes a lock."""

import contextlib
import functools
import os
import shutil
from pathlib import Path
from typing import IO

from torchtitan.runtime.log import logger

# A block's name decides its shelf, and each shelf has its share of the bound. So making room lists one small folder.
_SHELF_BYTES, _SHELF_BLOCKS = 2**29, 2**10


class BlockCache:
    def __init__(self, folder: Path, bound: int) -> None:
        self._folder, self.bound = folder, bound
        self._shelves = max(1, bound // _SHELF_BYTES)

    def open(self, key: str) -> IO[bytes] | None:
        """The block stays readable if it is evicted while it is open."""
        path = self._path(key)
        with contextlib.suppress(OSError):
            os.utime(path)
        with contextlib.suppress(OSError):
            return path.open("rb", buffering=0)
        return None

    def keep(self, key: str, data: bytes | bytearray) -> None:
        """A cache that cannot be written costs only traffic."""
        path, room = self._path(key), self.bound // self._shelves - len(data)
        if room < 0:
            return
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _drop_shelves(self._folder, self._shelves)
            _make_room(path.parent, room)
            draft.write_bytes(data)
            with contextlib.suppress(FileNotFoundError):  # another process has needed its room
                draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            _warn(self._folder, error.strerror)

    def _path(self, key: str) -> Path:
        return self._folder / str(int(key, 16) % self._shelves) / key


def _make_room(shelf: Path, room: int) -> None:
    """Keeps the blocks that were used last."""
    blocks = []
    with os.scandir(shelf) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for count, (_, size, path) in enumerate(sorted(blocks, reverse=True), 1):
        room -= size
        if room < 0 or count >= _SHELF_BLOCKS:
            Path(path).unlink(missing_ok=True)


@functools.cache
def _drop_shelves(folder: Path, kept: int) -> None:
    """Those of an earlier, larger bound."""
    for shelf in folder.iterdir():
        if shelf.name.isdecimal() and int(shelf.name) >= kept:
            shutil.rmtree(shelf, ignore_errors=True)


@functools.cache
def _warn(folder: Path, reason: str | None) -> None:
    logger.warning(
        f"Cannot write the download cache in {folder}: {reason}. Some data may be fetched more than once. Set "
        "data.cache_dir to another folder."
    )
