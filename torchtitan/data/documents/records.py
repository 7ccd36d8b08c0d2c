"""What the readers share: numbered lines, limits, and finding the text in a record."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torchtitan.errors import InputError, either, shown
from torchtitan.progress import advance

T = TypeVar("T")
MAX_RECORD_CHARACTERS = 2**28
# The columns of conversations in forms that are not read.
_LISTS_OF_TURNS = {"chat", "chats", "dialog", "dialogue", "turns", "chosen"}
_QUESTIONS = {"question", "query", "input", "inputs", "problem", "user", "human"}
_ANSWERS = {"answer", "answers", "response", "output", "outputs", "targets", "solution", "assistant"}
_ONLY_IN_CONVERSATIONS = {"prompt", "completion", "instruction"}


class Malformed(InputError):
    """A fault in one record. Whoever knows the file and the line adds them."""


class MissingText(Malformed):
    """The record has no field for its text."""


class FileCursor(NamedTuple):
    """A place between two records of a file, in plain JSON values."""

    records: int = 0
    cookie: str | None = None  # from `tell`. With none, a reader gets here by skipping `line` lines, or else `records`
    line: int = 0
    carry: str = ""  # read, but not yet yielded

    @property
    def can_jump(self) -> bool:
        """Whether a reader gets here without parsing the records before."""
        return self.cookie is not None or self.line > 0


class Lines:
    """Iterates over a file's lines, and counts them for cursors and error messages."""

    def __init__(self, text: io.TextIOWrapper, start: FileCursor) -> None:
        self.text, self._start = text, start
        self.number = 0  # of the last line read
        self.record_line = 0  # where the present record began
        self.carry = ""  # read from `text`, but not yet yielded
        self.can_jump = False  # whether a cursor may name a line

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        line, newline, self.carry = self.carry.partition("\n")
        line += newline or self.text.readline(MAX_RECORD_CHARACTERS + 1)
        if not line:
            raise StopIteration
        self.number += 1
        check_size(len(line))
        return line

    def jump(self) -> bool:
        """Goes to the start cursor, if that allows it. A reader that calls this reads no further than it yields."""
        self.can_jump = True
        if self._start.cookie is not None:
            self.text.seek(int(self._start.cookie))
            self.number, self.carry = self._start.line, self._start.carry
        else:
            while self.number < self._start.line and next(self, ""):
                advance()
        return self._start.can_jump


def after(count: int, records: Iterable[T]) -> Iterator[T]:
    """Skips `count` records, which may take long at a resume."""
    rest = iter(records)
    for _ in itertools.islice(rest, count):
        advance()
    yield from rest


def check_size(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise Malformed(f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it")


def find_column(names: Iterable[str], field: str) -> str | None:
    """Returns the exact name, or else the same in another case or with spaces around it."""
    names, wanted = list(names), field.strip().casefold()
    return field if field in names else next((name for name in names if name.strip().casefold() == wanted), None)


def missing_column(names: Iterable[str], field: str) -> Malformed:
    """Returns the error for a record with no text. It never advises one field of a conversation as the text."""
    names = list(names)
    found = either(shown(name, 40) for name in names[:20]) or "a column that every record has"
    words = {str(name).strip().casefold() for name in names}
    if words >= {"role", "content"} or words >= {"from", "value"}:
        return Malformed(
            'it is one message, not a conversation. Write each conversation as {"messages": [...]}, or set '
            "data.messages_field to the field that holds its list"
        )
    if words & _LISTS_OF_TURNS or (words & _QUESTIONS and words & _ANSWERS) or words & _ONLY_IN_CONVERSATIONS:
        return MissingText(
            f"there is no {field!r} column, and no conversation in {found}. Name a question and its answer 'prompt' "
            "and 'completion', or set data.messages_field to a column that holds lists of messages"
        )
    return MissingText(f"there is no {field!r} column. Set data.text_field to {found}")


def text_of(record: Any, field: str) -> str:
    """Returns the text of a record, which is a mapping with that field or the text itself."""
    if not isinstance(record, Mapping):
        return clean(record, "the record")
    name = field if field in record else find_column(record, field)
    if name is None:
        raise missing_column(record, field)
    return clean(record[name], repr(name))


def titled(title: str, text: str) -> str:
    return f"{title}\n\n{text}" if text else ""


def clean(value: Any, what: str) -> str:
    """Returns the value as valid text, which is empty for a null or blank one. `what` names it in an error."""
    if value is not None and not isinstance(value, str):
        raise Malformed(f"{what} is {shown(value)}, not text")
    if not value or value.isspace():
        return ""
    check_size(len(value))
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which is not text
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
