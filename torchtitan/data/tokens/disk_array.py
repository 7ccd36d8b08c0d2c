"""An array inside a file, read in parts for as long as the file stays as it was."""

import functools
import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchtitan.data.files.stamp import Stamp
from torchtitan.errors import InputError
from torchtitan.storage.errors import unreadable

# A corpus may have more files than a process may hold open.
KEPT_OPEN = 64
_SEARCHED_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class StampedFile:
    """A file with its status. Make it before reading the header, so that the header is of the stamped file."""

    path: Path
    stamp: Stamp = field(repr=False)

    @classmethod
    def at(cls, path: Path) -> "StampedFile":
        return cls(path, Stamp.of(os.stat(path)))

    @property
    def size(self) -> int:
        return self.stamp.size

    def read(self, offset: int, count: int) -> bytes:
        """Reads just those bytes. A map would read far around each sample, and crash if the file shrank."""
        try:
            opened = _opened(self)  # held, so that another thread cannot have it closed meanwhile
            return os.pread(opened.descriptor, count, offset)
        except OSError as error:
            self.check_unchanged()
            raise unreadable(self.path, error) from None

    def check_unchanged(self) -> None:
        """Raises `InputError` if the file has changed, and otherwise vouches for all that was read before."""
        try:
            now = Stamp.of(os.stat(self.path))
        except FileNotFoundError:
            raise self.changed("removed") from None
        except OSError as error:
            raise unreadable(self.path, error) from None
        if now.was_written_since(self.stamp) or now.was_replaced_since(self.stamp):
            raise self.changed("replaced or changed" if now.size else "emptied")

    def changed(self, how: str) -> InputError:
        return InputError(f"{self.path} was {how} while it was in use. Restore it, and resume.")


@dataclass(frozen=True)
class DiskArray:
    file: StampedFile
    dtype: np.dtype
    length: int
    offset: int = 0

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def end(self) -> int:
        return self.offset + self.length * self.dtype.itemsize

    def read(self, low: int, high: int) -> np.ndarray:
        size = self.dtype.itemsize
        content = self.file.read(self.offset + low * size, (high - low) * size)
        if len(content) < (high - low) * size:
            self.file.check_unchanged()
            raise self.file.changed("cut short")
        return np.frombuffer(content, self.dtype)

    def item(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def count_below(self, value: int, low: int = 0) -> int:
        """Counts the rows of a sorted array whose first column is below `value`. The first `low` are known to be."""
        high = self.length
        # A second search usually ends just after the first.
        middle = low + _SEARCHED_AT_ONCE if low else high // 2
        while high - low > _SEARCHED_AT_ONCE:
            low, high = (middle + 1, high) if self.read(middle, middle + 1).flat[0] < value else (low, middle)
            middle = (low + high) // 2
        rest = self.read(low, high)
        return low + int((rest if rest.ndim == 1 else rest[:, 0]).searchsorted(value))

    def check_size(self, promised_by: str) -> None:
        if self.file.size != self.end:
            raise InputError(
                f"{self.path} has {self.file.size:,} bytes, but {promised_by} promises {self.end:,}. Copy it or make "
                "it again."
            )


class _Open:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@functools.lru_cache(KEPT_OPEN)
def _opened(file: StampedFile) -> _Open:
    return _Open(file.path)
