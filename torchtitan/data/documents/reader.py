"""Reads the documents of a file, in bounded memory and from any place at which an earlier reader stopped."""

import functools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from torchtitan.data.chat.records import MESSAGES
from torchtitan.data.documents.compression import decompressed
from torchtitan.data.documents.json_records import fields_beside_text, read_json
from torchtitan.data.documents.local import LocalFile
from torchtitan.data.documents.records import FileCursor, Lines, Malformed, after, check_size, clean
from torchtitan.data.documents.tables import read_table
from torchtitan.data.documents.tails import note_for, side_of
from torchtitan.data.files.listing import ARROW, JSON, PARQUET, TABLE
from torchtitan.data.fim.rearranger import Rearranger
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.errors import unreadable
from torchtitan.storage.text import decoded, remedy_for
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE

# The last space between two words, before which the usual tokenizers split anyway.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_GAP_WITHIN = 1000
_OPEN_NAME, _LONGEST_NAME = re.compile(r"<[^<>\s]*\Z"), 64
_BLANK_LINES = re.compile(r"\A\s*\n")
_MAX_CARRY = 2**12  # the carry is saved in a cursor. Only a long run of blanks leaves more


class TextChunk(NamedTuple):
    """A whole document, or a part of a long one. An empty one stands for a document with no text."""

    text: str
    opens: bool = True  # whether it begins its document
    closes: bool = True  # whether it ends its document
    record: int = 1  # from 1: its line in JSON Lines or a table, its item in a JSON array, or its row in Parquet


class SplitChunk(TextChunk):
    """A chunk of the head or the tail that `ReadOptions.tail_share` has cut from a file."""

    __slots__ = ()


class ReadOptions(NamedTuple):
    field: str = "text"
    piece_size: int = MAX_PIECE  # the most characters in a chunk of a plain text file
    between_words: bool = False  # whether a chunk ends at a space
    title: str | None = None  # a field that goes above the text
    by_line: bool = False  # each line of a plain text file is a document
    messages: str = MESSAGES  # the field that holds a conversation
    apart: bool = False  # whether each chunk of a plain text file is a document
    tail_share: float = 0.0  # of a long plain text file, which is left out
    only_tail: bool = False  # whether the rest is left out instead
    whole_names: bool = False  # whether a chunk never ends inside a name such as `<|eot_id|>`
    cuts: Path | None = None  # the folder that remembers where the tails of compressed files begin

    @property
    def identity(self) -> tuple[Any, ...]:
        """What decides the records. Saved fingerprints hold its `repr`, with the two constants."""
        plain = (self.field, 8192, True, self.title, self.by_line)
        return plain if self.messages == MESSAGES else (*plain, self.messages)

    def cut(self, text: str, start: int = 0) -> int:
        """Returns where the chunk that begins at `start` ends."""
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
        """Returns the place after the last chunk yielded."""


class ReaderFilter:
    """The base of a `ShardReader` that yields only some of another's chunks, and keeps that one's cursors."""

    def __init__(self, whole: ShardReader) -> None:
        self._whole = whole

    @property
    def bytes_read(self) -> int:
        return self._whole.bytes_read

    def tell(self) -> FileCursor:
        return self._whole.tell()


class ShardedText(NamedTuple):
    """A source's documents, in shards such as files that can each be opened at any cursor."""

    identity: str  # differs if the documents do
    sizes: Sequence[int]  # of the shards in bytes, or 1 where that is unknown
    open: Callable[[int, FileCursor], ShardReader]
    names: Sequence[str] = ()  # each shard's file or URL
    sampled: Sequence[Path] = ()  # local files of which `identity` covers only the sizes and excerpts
    may_change: bool = False  # whether the documents can change with neither `identity` nor those files showing it
    excluded: frozenset[int] = frozenset()  # held-out shards, in which a resumed run's position still counts
    has_sizes: bool = True  # False for the records of `datasets` or a plugin, whose `sizes` are all 1
    fim: Rearranger | None = None  # rearranges the documents as they are tokenised


class File(Protocol):
    """A local or a remote file."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str | None: ...

    @property
    def identity(self) -> object:
        """Its `repr` differs if the content may, and holds no secret."""

    def open(self) -> Any:
        """Returns a seekable binary stream."""


class DocumentReader:
    """The `ShardReader` of a file. A plain text file is one document, and in the other kinds each record is one."""

    def __init__(self, file: File | Path, options: ReadOptions, start: FileCursor) -> None:
        self._file: File = LocalFile(file) if isinstance(file, Path) else file
        self._name, self._options, self._start = self._file.name, options, start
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
                for chunk in self._chunks(self._raw):
                    self._records += 1
                    yield chunk
        except Malformed as error:
            place = f"line {self._lines.record_line}" if self._lines else f"row {self._records + 1}"
            raise InputError(f"{self._name}, {place}: {error}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            place = f" after line {self._lines.number}" if self._lines and self._lines.number else ""
            raise unreadable(f"{self._name}{place}", error) from None

    def _chunks(self, raw: IO[bytes]) -> Iterator[TextChunk]:
        kind, fields = self._file.kind, (self._options.field, self._options.title, self._options.messages)
        if kind in (PARQUET, ARROW):
            from torchtitan.data.documents.arrow import read_columns

            done = self._start.records
            for row, text in enumerate(read_columns(raw, *fields, done), done + 1):
                yield TextChunk(text, record=row)
            return
        stream = decompressed(raw)
        self._compressed = stream is not raw
        options, side = self._options, None
        if options.tail_share and kind not in (JSON, TABLE) and not options.by_line:
            note = note_for(options.cuts, self._file.identity, options.tail_share) if options.cuts else None
            if not (side := side_of(raw, decompressed, options.tail_share, options.only_tail, note)):
                raw.seek(0)
            stream = side or decompressed(raw)
        lines = self._lines = Lines(decoded(stream), self._start)
        chunks: Iterator[TextChunk]
        if kind == JSON:
            chunks = _numbered(read_json(lines, *fields, functools.cache(self._usual_fields)), lines)
        elif kind == TABLE:
            chunks = _numbered(read_table(lines, *fields, functools.partial(_note, self._name)), lines)
        elif options.by_line:
            chunks = _numbered(_each_line(lines), lines)
        else:
            chunks = _text_chunks(lines, options, SplitChunk if side else TextChunk)
            if options.apart:
                chunks = (chunk._replace(record=self._records + 1) for chunk in chunks)
        try:
            if self._start.records and not self._start.can_jump:
                chunks = after(self._start.records, chunks)
            yield from chunks
        except UnicodeDecodeError as error:
            buffer: Any = lines.text.buffer
            offset = buffer.tell() - len(error.object) + error.start
            unpacked = " of its decompressed content" if self._compressed else ""
            raise InputError(f"{self._name} is not text at byte {offset}{unpacked}. {remedy_for(error)}") from None

    def _usual_fields(self) -> set[str]:
        """Reads `fields_beside_text` from the file's start, so that it is the same wherever a reader resumes."""
        with self._file.open() as raw:
            lines = Lines(decoded(decompressed(raw)), FileCursor())
            return fields_beside_text(lines, self._options.field, self._options.messages)


def _numbered(texts: Iterator[str], lines: Lines) -> Iterator[TextChunk]:
    """Numbers the records by line, or else by item: a reader that cannot jump always begins at the first."""
    for item, text in enumerate(texts, 1):
        yield TextChunk(text, True, True, lines.record_line if lines.can_jump else item)


def trimmed(text: str) -> str:
    """Drops the blank lines above a text and the blanks that end it, in which editors differ."""
    return _BLANK_LINES.sub("", text).rstrip()


def _each_line(lines: Lines) -> Iterator[str]:
    lines.jump()
    for line in lines:
        lines.record_line = lines.number
        yield clean(line.removesuffix("\n"), "the line")


def _text_chunks(lines: Lines, options: ReadOptions, chunk: type[TextChunk]) -> Iterator[TextChunk]:
    """Yields a plain text file in chunks, which together are its `trimmed` text."""
    if opens := not lines.jump():
        lines.carry = _BLANK_LINES.sub("", _read_past(lines, 0))
    while text := _read_past(lines, options.piece_size):
        end = options.cut(text)
        lines.carry = text[end:]
        yield chunk(text[:end], opens or options.apart, not lines.carry or options.apart)
        opens = False
    if opens:
        yield TextChunk("")


def _read_past(lines: Lines, size: int) -> str:
    """Reads on from the carry until more than blanks lies past `size` characters. A file's last blanks are dropped."""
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
