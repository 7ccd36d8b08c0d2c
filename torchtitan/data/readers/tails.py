"""Divides a long plain text file into its head and its tail, by bytes, so that neither side has to read the other."""

import io
import os
from collections.abc import Callable
from typing import IO, Any

from torchtitan.runtime.progress import advance
from torchtitan.text_files import decoded

# A file is long if it has more bytes than the first, and its tail would have at least the second.
LONG_FILE, SHORTEST_TAIL = 2**13, 2**8
_SEARCHED_FOR_A_GAP, _CHUNK = 2**7, 2**16


def side_of(raw: IO[bytes], unpack: Callable[[IO[bytes]], Any], share: float, tail: bool) -> "_Side | None":
    """Returns the head or the tail of the unpacked file, or None if the file is not long.

    The tail has that `share` of the bytes, and begins with a space or a line end if there is one nearby.
    """

    def opened_at(offset: int) -> Any:
        raw.seek(0)
        if (stream := unpack(raw)) is raw:
            raw.seek(offset)
        else:
            _skip(stream, offset)
        return stream

    is_packed = (stream := opened_at(0)) is not raw
    size = _skip(stream, 2**62) if is_packed else raw.seek(0, os.SEEK_END)
    if size <= LONG_FILE or size * share < SHORTEST_TAIL:
        return None
    encoding = _encoding(_read(opened_at(0), _CHUNK))
    width = len(" ".encode(encoding))
    near = max(0, int(size * (1 - share)) // width - _SEARCHED_FOR_A_GAP) * width + 4  # never within a mark
    cut = near + _last_gap(_read(opened_at(near), _SEARCHED_FOR_A_GAP * width), encoding)
    if tail:
        return _Side(opened_at(cut), cut, size, "\ufeff".encode(encoding), not is_packed)
    return _Side(opened_at(0), 0, cut, b"", not is_packed)


def _encoding(head: bytes) -> str:
    """Returns a name that says the byte order, and that adds no mark."""
    name = decoded(io.BytesIO(head)).encoding.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        return f"{name}-le" if head.startswith(b"\xff") else f"{name}-be"
    return name


def _last_gap(window: bytes, encoding: str) -> int:
    """Returns where its last space or line end is, or else where its last whole character begins."""
    places = range(0, len(window), len(" ".encode(encoding)))
    characters = {at: window[at : at + 4].decode(encoding, "replace")[:1] for at in places}
    gaps = [at for at, character in characters.items() if character in (" ", "\n")]
    return max(gaps or [at for at, character in characters.items() if character != "\ufffd"], default=0)


def _read(stream: Any, count: int) -> bytes:
    data = b""
    while len(data) < count and (more := stream.read(count - len(data))):
        data += more
    return data


def _skip(stream: Any, count: int) -> int:
    skipped = 0
    while skipped < count and (more := stream.read(min(_CHUNK, count - skipped))):
        skipped += len(more)
        advance()
    return skipped


class _Side(io.RawIOBase):
    """A byte-order mark, and then the bytes from `start` to `stop`. Offsets stay those of the whole file."""

    def __init__(self, stream: Any, start: int, stop: int, mark: bytes, can_seek: bool) -> None:
        self._stream, self._start, self._stop, self._mark, self._can_seek = stream, start, stop, mark, can_seek
        self._offset = start - len(mark)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._stop)[whence]
        self._stream.seek(max(self._offset, self._start))
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._mark[self._offset - self._start :][: len(buffer)] if self._offset < self._start else b""
        if count := min(len(buffer) - len(data), self._stop - self._offset - len(data)):
            data += self._stream.read(count)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
