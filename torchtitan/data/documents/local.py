"""A local file that must stay as it was when the run first saw it."""

import io
import os
from pathlib import Path
from typing import IO, Any

from torchtitan.data.files.listing import kind_of
from torchtitan.data.files.stamp import Stamp
from torchtitan.errors import RunError
from torchtitan.progress import advance
from torchtitan.storage.errors import reading


class LocalFile:
    __slots__ = ("_stamp", "path")

    def __init__(self, path: Path) -> None:
        with reading(path), path.open("rb", buffering=0) as raw:
            self.path, self._stamp = path, Stamp.of(os.fstat(raw.fileno()))
        advance()  # a corpus may have a million files

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def kind(self) -> str | None:
        return kind_of(self.path)

    @property
    def identity(self) -> object:
        return os.path.abspath(self.path), *self._stamp

    @property
    def size(self) -> int:
        return self._stamp.size

    def open(self) -> io.RawIOBase:
        try:
            return _Checked(self, self.path.open("rb", buffering=0))
        except FileNotFoundError:
            raise self._error("deleted") from None

    def check(self, stat: os.stat_result) -> None:
        then, now = self._stamp, Stamp.of(stat)
        if now.was_written_since(then):
            raise self._error("changed" if now.size or not then.size else "emptied")
        if now.was_replaced_since(then):
            raise self._error("replaced or deleted")

    def _error(self, fate: str) -> RunError:
        return RunError(
            f'{self.path} was {fate} during the run. Put it back and resume, or add "dataset" to '
            "checkpoint.accept_changes to train on the files as they are now."
        )


class _Checked(io.RawIOBase):
    """Looks at the file after each read, so that no byte of another version is passed on."""

    def __init__(self, file: LocalFile, raw: IO[bytes]) -> None:
        self._file, self._raw = file, raw

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.check(os.fstat(self._raw.fileno()))  # Parquet's reader learns the size by seeking
        return self._raw.seek(offset, whence)

    def tell(self) -> int:
        return self._raw.tell()

    def readinto(self, buffer: Any) -> int:
        count = self._raw.readinto(buffer)  # type: ignore[attr-defined]
        self._file.check(os.fstat(self._raw.fileno()))
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()
