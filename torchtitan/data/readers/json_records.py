"""JSON Lines, a JSON array, and indented objects one after another. The content tells which; the name does not."""

import json
import re
from collections.abc import Iterator
from typing import Any

from torchtitan.data.readers.records import Lines, Malformed, check_size, find_column, text_of

MAX_DEPTH = 100
_CHUNK = 2**16
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is unambiguous
# Files that were joined with `cat` keep their byte-order marks.
_BLANK = " \t\n\ufeff"
_SOMETHING = re.compile(f"[^{_BLANK}]")
_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"


def read_json(lines: Lines, field: str) -> Iterator[str]:
    # By the character, since an array may be one line of any length.
    while (first := lines.text.read(1)) and first in _BLANK:
        lines.number += first == "\n"
    lines.record_line = lines.number + 1
    if first == "[":
        records = _Values(lines, first).records(field)
    elif first:
        lines.carry = first
        line = next(lines)
        lines.number -= 1
        records = _by_line(lines, line) if _is_record(line, field) else _Values(lines, line).records(field)
    else:
        return
    for record in records:
        _check_depth(record)
        yield text_of(record, field)


def _is_record(line: str, field: str) -> bool:
    try:
        return _wrapped(_decode(line)[0], field) is None
    except json.JSONDecodeError:
        return False


def _by_line(lines: Lines, first: str) -> Iterator[Any]:
    if not lines.jump():
        lines.number += 1
        yield _line_value(first.strip(_BLANK))
    lines.record_line = lines.number + 1
    for line in lines:
        if record := line.strip(_BLANK):
            yield _line_value(record)
        lines.record_line = lines.number + 1


def _line_value(record: str) -> Any:
    try:
        value, end = _decode(record)
    except json.JSONDecodeError as error:
        raise _not_json(error.msg, f"column {error.colno}") from None
    if record[end:] not in ("", ","):
        raise _not_json("More follows the record", f"column {end + 1}")
    return value


def _decode(text: str, start: int = 0) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise Malformed("a number has too many digits") from None


def _not_json(fault: str, place: str) -> Malformed:
    return Malformed(
        f"the record is cut short or is not JSON: {fault.removesuffix(' at')} ({place}). Mend or remove it"
    )


def _check_depth(record: Any) -> None:
    level = [record] if isinstance(record, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (member for value in level for member in (value.values() if isinstance(value, dict) else value))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return
    raise Malformed(_TOO_DEEP)


def _wrapped(value: Any, field: str) -> list[Any] | None:
    """The records of an export such as `{"data": [...]}`."""
    if not isinstance(value, dict) or find_column(value, field):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 else None


class _Values:
    """Parses values that may span lines, holding one at a time."""

    def __init__(self, lines: Lines, begun: str) -> None:
        self._lines, self._held, self._at = lines, begun, 0
        self._line = lines.number + 1  # of `_at`

    def records(self, field: str) -> Iterator[Any]:
        alone = True
        while following := self._peek():
            if following == "[":
                yield from self._array()
            else:
                value, line = self._value(), self._lines.record_line
                inner = _wrapped(value, field) if alone and not self._peek() else None
                self._lines.record_line = line
                yield from inner or [value]
            alone = False

    def _array(self) -> Iterator[Any]:
        self._advance(self._at + 1)
        while (following := self._peek()) != "]":
            if not following:
                raise Malformed("the file ends before its array does. It is cut short")
            yield self._value()
            if (following := self._peek()) == ",":
                self._advance(self._at + 1)
            elif following not in ("]", ""):
                raise _not_json("Expecting ',' or ']'", f"found {following!r}")
        self._advance(self._at + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._held, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._held) - 16
                if may_go_on and self._read_more():
                    continue
                line = self._line + self._held.count("\n", self._at, error.pos)
                raise _not_json(error.msg, f"noticed on line {line}") from None
            self._advance(end)
            return value

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _SOMETHING.search(self._held, self._at)):
            self._advance(len(self._held))
            if not self._read_more():
                return ""
        self._advance(found.start())
        self._lines.record_line = self._line
        return found.group()

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        kept = len(self._held) - self._at
        check_size(kept)
        if more := self._lines.text.read(max(_CHUNK, kept)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)
