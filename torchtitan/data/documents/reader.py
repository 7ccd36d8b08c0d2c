"""Reads the documents of a file, in bounded memory and from any place at which an earlier reader stopped."""

import bz2
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from torchtitan.data.chat.records import MESSAGES
from torchtitan.data.documents.json_records import fields_beside_text, read_json
from torchtitan.data.documents.local import LocalFile
from torchtitan.data.documents.records import FileCursor, Lines, Malformed, after, check_size, clean
from torchtitan.data.documents.tables import read_table
from torchtitan.data.documents.tails import note_for, side_of
from torchtitan.data.files.listing import ARROW, JSON, PARQUET, TABLE
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.errors import unreadable
from torchtitan.storage.text import decoded, remedy_for
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE

_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"
_XZ, _BZIP2 = b"\xfd7zXZ\x00", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD_WINDOW, _ZSTD_INPUT = 2**31, 2**13  # that of `zstd --long=31`; few enough bytes to bound what they unpack to
# The last space between two words, before which the usual tokenizers split anyway.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_GAP_WITHIN = 1000
_OPEN_NAME, _LONGEST_NAME = re.compile(r"<[^<>\s]*\Z"), 64
_BLANK_LINES = re.compile(r"\A\s*\n")
# Positions of versions 1 to 3 count each piece of a streamed or split text file as a document of its own.
OLD_PIECE = 2**13
_MAX_CARRY = 2**12  # the carry is saved in a cursor. Only a long run of blanks leaves more


class TextChunk(NamedTuple):
    """A whole document, or part of a long one. An empty one stands for a document with no text."""

    text: str
    opens: bool = True
    closes: bool = True
    record: int = 1  # from 1: its line in JSON Lines or a table, its item in a JSON array, or its row in Parquet


class SplitChunk(TextChunk):
    """A piece of the head or the tail that `Reading.tail_share` has cut from a file."""

    __slots__ = ()


class ReadOptions(NamedTuple):
    field: str = "text"
    piece_size: int = MAX_PIECE  # of a plain text file
    between_words: bool = False
    title: str | None = None  # a field that goes above the text
    by_line: bool = False  # each line of a plain text file is a document
    messages: str = MESSAGES  # the field that holds a conversation
    apart: bool = False  # whether each piece of a plain text file is a document of its own
    tail_share: float = 0.0  # of a long plain text file, which is left out
    only_tail: bool = False  # whether the rest is left out instead
    whole_names: bool = False  # whether a piece never ends inside a name such as `<|eot_id|>`
    cuts: Path | None = None  # the folder that remembers where the tails of compressed files begin

    @property
    def identity(self) -> tuple[Any, ...]:
        """What decides the records, in the form that saved fingerprints have."""
        plain = (self.field, OLD_PIECE, True, self.title, self.by_line)
        return plain if self.messages == MESSAGES else (*plain, self.messages)

    def cut(self, text: str, start: int = 0) -> int:
        """Where the piece that begins at `start` ends."""
        end = start + self.piece_size
        if (
            self.between_words
            and end < len(text)
            and (gap := _LAST_GAP.match(text, max(start, end - _GAP_WITHIN), end))
        ):
            return gap.end()
        if self.whole_names and end < len(text):
            name = _OPEN_NAME.search(text, max(start + 1, end - _LONGEST_NAME), end)
            return name.start() if name else end
        return end


class ShardReader(Protocol):
    """A sequence of records whose reading can be stopped and resumed."""

    @property
    def bytes_read(self) -> int: ...

    def __iter__(self) -> Iterator[TextChunk]: ...

    def tell(self) -> FileCursor:
        """The place after the last piece yielded."""


class ShardedText(NamedTuple):
    """Documents in shards, such as files."""

    identity: str  # differs if the documents do
    sizes: Sequence[int]  # of the shards in bytes, or 1 where that is unknown
    open: Callable[[int, FileCursor], ShardReader]
    names: Sequence[str] = ()  # each shard's file or URL
    sampled: Sequence[Path] = ()  # local files of which `identity` covers only the sizes and excerpts
    may_change: bool = False  # whether the documents can change with neither `identity` nor those files showing it
    excluded: frozenset[int] = frozenset()  # held-out shards, in which a resumed run's position still counts
    has_sizes: bool = True  # False for the records of `datasets` or a plugin, whose `sizes` are all 1


class File(Protocol):
    """Local or remote."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str | None: ...

    @property
    def identity(self) -> object:
        """Its `repr` differs if the content may, and holds no secret."""

    def open(self) -> Any:
        """A seekable binary stream."""


class DocumentReader:
    """A plain text file is one document; the other kinds have one a record."""

    def __init__(self, file: File | Path, reading: ReadOptions, start: FileCursor) -> None:
        self._file: File = LocalFile(file) if isinstance(file, Path) else file
        self._name, self._reading, self._start = self._file.name, reading, start
        self._records = start.records
        self._lines: Lines | None = None
        self._raw: IO[bytes] | None = None
        self._compressed = False

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def tell(self) -> FileCursor:
        lines = self._lines
        if self._records == self._start.records:
            return self._start
        if lines is None or not lines.can_jump or lines.text.closed or len(lines.carry) > _MAX_CARRY:
            return FileCursor(self._records)
        if self._compressed:
            return FileCursor(self._records, line=lines.number)
        return FileCursor(self._records, str(lines.text.tell()), lines.number, lines.carry)

    def __iter__(self) -> Iterator[TextChunk]:
        try:
            with self._file.open() as self._raw:
                for piece in self._pieces(self._raw):
                    self._records += 1
                    yield piece
        except Malformed as error:
            place = f"line {self._lines.record_line}" if self._lines else f"row {self._records + 1}"
            raise InputError(f"{self._name}, {place}: {error}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            place = f" after line {self._lines.number}" if self._lines and self._lines.number else ""
            raise unreadable(f"{self._name}{place}", error) from None

    def _pieces(self, raw: IO[bytes]) -> Iterator[TextChunk]:
        kind, fields = self._file.kind, (self._reading.field, self._reading.title, self._reading.messages)
        if kind in (PARQUET, ARROW):
            from torchtitan.data.documents.arrow import read_columns

            done = self._start.records
            for row, text in enumerate(read_columns(raw, *fields, done), done + 1):
                yield TextChunk(text, record=row)
            return
        stream = _decompressed(raw)
        self._compressed = stream is not raw
        reading, side = self._reading, None
        if reading.tail_share and kind not in (JSON, TABLE) and not reading.by_line:
            note = reading.cuts and note_for(reading.cuts, self._file.identity, reading.tail_share)
            if not (side := side_of(raw, _decompressed, reading.tail_share, reading.only_tail, note)):
                raw.seek(0)
            stream = side or _decompressed(raw)
        lines = self._lines = Lines(decoded(stream), self._start)
        pieces: Iterator[TextChunk]
        if kind == JSON:
            pieces = _numbered(read_json(lines, *fields, functools.cache(self._usual_fields)), lines)
        elif kind == TABLE:
            pieces = _numbered(read_table(lines, *fields, functools.partial(_note, self._name)), lines)
        elif reading.by_line:
            pieces = _numbered(_each_line(lines), lines)
        else:
            pieces = _whole(lines, reading, SplitChunk if side else TextChunk)
        try:
            yield from after(0 if self._start.can_jump else self._start.records, pieces)
        except UnicodeDecodeError as error:
            buffer: Any = lines.text.buffer
            offset = buffer.tell() - len(error.object) + error.start
            unpacked = " of its decompressed content" if self._compressed else ""
            raise InputError(f"{self._name} is not text at byte {offset}{unpacked}. {remedy_for(error)}") from None

    def _usual_fields(self) -> set[str]:
        """From the start of the file, so that the answer is the same wherever a reader resumes."""
        with self._file.open() as raw:
            lines = Lines(decoded(_decompressed(raw)), FileCursor())
            return fields_beside_text(lines, self._reading.field, self._reading.messages)


def _numbered(texts: Iterator[str], lines: Lines) -> Iterator[TextChunk]:
    """A reader that cannot jump to a line always begins at the first item."""
    for item, text in enumerate(texts, 1):
        yield TextChunk(text, True, True, lines.record_line if lines.can_jump else item)


def _decompressed(raw: IO[bytes]) -> Any:
    """Detects compression by the content, since browsers unpack a download and keep its name."""
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(_GZIP):
        return gzip.GzipFile(fileobj=raw)
    if magic[:4] in (_ZSTD, _ZSTD_SKIPPABLE):
        return _Zstd(raw)
    if magic.startswith(_XZ):
        return lzma.LZMAFile(raw)
    if _BZIP2.match(magic):
        return bz2.BZ2File(raw)
    return raw


class _Zstd(io.RawIOBase):
    """Frame by frame, since `zstandard`'s own reader ignores truncation, and PyArrow's refuses long windows."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._parts, self._held, self._offset = self._unpacked(raw), memoryview(b""), 0

    @staticmethod
    def _unpacked(raw: IO[bytes]) -> Iterator[bytes]:
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        frame = decompressor.decompressobj()
        while data := raw.read(_ZSTD_INPUT):
            while data:
                frame = decompressor.decompressobj() if frame.eof else frame
                try:
                    part = frame.decompress(data)
                except zstandard.ZstdError as error:
                    raise OSError(str(error)) from None
                data = frame.unused_data if frame.eof else b""
                if part:
                    yield part
        if not frame.eof:
            raise EOFError("Truncated zstd stream")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count], self._held = self._held[:count], self._held[count:]
        self._offset += count
        return count

    def tell(self) -> int:
        return self._offset


def trimmed(text: str) -> str:
    """A plain text file's document: editors differ in the blank lines above it, and in the blanks that end it."""
    return _BLANK_LINES.sub("", text).rstrip()


def _each_line(lines: Lines) -> Iterator[str]:
    lines.jump()
    for line in lines:
        lines.record_line = lines.number
        yield clean(line.removesuffix("\n"), "the line")


def _whole(lines: Lines, reading: ReadOptions, piece: type[TextChunk]) -> Iterator[TextChunk]:
    """The `trimmed` text."""
    if opens := not lines.jump():
        lines.carry = _BLANK_LINES.sub("", _read_past(lines, 0))
    while text := _read_past(lines, reading.piece_size):
        end = reading.cut(text)
        lines.carry = text[end:]
        yield piece(text[:end], opens or reading.apart, not lines.carry or reading.apart)
        opens = False
    if opens:
        yield TextChunk("")


def _read_past(lines: Lines, size: int) -> str:
    """The carry, and on until more than blanks lies past `size` characters; or else the rest, less its last blanks."""
    text = lines.carry
    while len(kept := text.rstrip()) <= size:
        check_size(len(text))
        if not (more := lines.text.read(max(size + 1 - len(text), len(text) - size))):
            return kept
        text += more
    return text


@functools.cache
def _note(name: str, text: str) -> None:
    """Logs the note once, however often the file is opened."""
    logger.warning(f"{name}: {text}.")
