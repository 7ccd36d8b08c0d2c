"""Divides a long plain text file into its head and its tail, by bytes, so that neither side has to read the other."""

import contextlib
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from torchtitan.progress import advance
from torchtitan.storage.text import decoded

# A file is long if it has more bytes than the first, and its tail would have at least the second.
LONG_FILE, SHORTEST_TAIL = 2**13, 2**8
_SEARCHED_FOR_A_GAP, _CHUNK = 2**7, 2**16
_LEAST_REMEMBERED = 2**16  # compressed bytes. A smaller file is measured in no time, and a corpus may have millions


class _Cut(NamedTuple):
    size: int  # of the unpacked file
    at: int = 0  # 0 if the file is not long
    encoding: str = ""


def note_for(folder: Path, identity: object, share: float) -> Path:
    """Returns the file that remembers where the file of that identity is divided."""
    return folder / xxhash.xxh3_128_hexdigest(repr((identity, share)).encode())


def side_of(
    raw: IO[bytes], unpack: Callable[[IO[bytes]], Any], share: float, tail: bool, note: Path | None
) -> "_ByteRange | None":
    """Returns the head or the tail of the unpacked file, or None if the file is not long.

    The tail has that `share` of the bytes, and begins with a space or a line end if there is one nearby. A compressed
    file has to be unpacked to find that place, so it is kept in `note`.
    """

    def opened_at(offset: int) -> Any:
        raw.seek(0)
        if (stream := unpack(raw)) is raw:
            raw.seek(offset)
        else:
            _skip(stream, offset)
        return stream

    def find_cut() -> _Cut:
        size = _skip(opened_at(0), 2**62) if is_packed else stored
        if size <= LONG_FILE or size * share < SHORTEST_TAIL:
            return _Cut(size)
        encoding = _encoding(_read(opened_at(0), _CHUNK))
        width = len(" ".encode(encoding))
        near = max(0, int(size * (1 - share)) // width - _SEARCHED_FOR_A_GAP) * width + 4  # never within a mark
        return _Cut(size, near + _last_gap(_read(opened_at(near), _SEARCHED_FOR_A_GAP * width), encoding), encoding)

    is_packed, stored = opened_at(0) is not raw, raw.seek(0, os.SEEK_END)
    cut = _remembered(note, find_cut) if note and is_packed and stored >= _LEAST_REMEMBERED else find_cut()
    if not cut.at:
        return None
    if tail:
        return _ByteRange(opened_at(cut.at), cut.at, cut.size, "\ufeff".encode(cut.encoding), not is_packed)
    return _ByteRange(opened_at(0), 0, cut.at, b"", not is_packed)


def _remembered(note: Path, find_cut: Callable[[], _Cut]) -> _Cut:
    """Returns the cut from its note, or finds and writes it.

    That needs no lock, since every writer writes the same bytes, and an unfinished note is no JSON.
    """
    with contextlib.suppress(OSError, ValueError):
        return _Cut(*json.loads(note.read_text()))
    cut = find_cut()
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(cut))
    return cut


def _encoding(head: bytes) -> str:
    """Returns a name that says the byte order, and that adds no mark."""
    name = decoded(io.BytesIO(head)).encoding.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        return f"{name}-le" if head.startswith(b"\xff") else f"{name}-be"
    return name


def _last_gap(sample_len: bytes, encoding: str) -> int:
    """Returns where its last space or line end is, or else where its last whole character begins."""
    places = range(0, len(sample_len), len(" ".encode(encoding)))
    characters = {at: sample_len[at : at + 4].decode(encoding, "replace")[:1] for at in places}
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


class _ByteRange(io.RawIOBase):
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
