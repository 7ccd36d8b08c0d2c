"""JSON Lines, a JSON array, and indented objects one after another. The content tells which; the name does not."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan.data.chat.records import conversation_columns, document_of
from torchtitan.data.documents.json_values import check_depth, decode_at, not_json, read_values
from torchtitan.data.documents.records import Lines, Malformed, MissingText, find_column, text_of, titled
from torchtitan.errors import shown

_COMPARED_RECORDS = 1000
# Files that were joined with `cat` keep their byte-order marks.
_BLANK = " \t\n\ufeff"
# What exports call their list of records. Beside a list of another name, a text may be the document.
_RECORD_LISTS = {"data", "dataset", "documents", "examples", "items", "records", "results", "rows", "samples", "train"}
_WORD = re.compile(r"[^\W\d_]{2}")


def read_json(
    lines: Lines, field: str, title: str | None, messages: str, usual_fields: Callable[[], set[str]]
) -> Iterator[str]:
    """Yields each record's text. `usual_fields` gives `fields_beside_text` for the same file."""
    for record in _records(lines, field, messages):
        check_depth(record)
        try:
            text = text_of(record, field) if title else document_of(record, field, messages)
        except MissingText:
            if not _is_empty(record, usual_fields()):
                raise
            text = ""
        yield titled(text_of(record, title), text) if title and text else text


def fields_beside_text(lines: Lines, field: str, messages: str) -> set[str]:
    """Returns the fields of those of the file's first records that have a text or a conversation."""
    names: set[str] = set()
    with contextlib.suppress(Malformed, UnicodeDecodeError):  # the reader reports it when it gets there
        for record in itertools.islice(_records(lines, field, messages), _COMPARED_RECORDS):
            if isinstance(record, dict) and (find_column(record, field) or conversation_columns(record, messages)):
                names.update(record)
    return names


def _is_empty(record: dict[str, Any], usual: set[str]) -> bool:
    """Whether a record with no text only leaves it out. A field that the others lack may hold it instead."""
    return not record or (bool(usual) and not any(_has_words(record[name]) for name in record.keys() - usual))


def _has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_WORD.search(value))


def _records(lines: Lines, field: str, messages: str) -> Iterator[Any]:
    # By the character, since an array may be one line of any length.
    while (first := lines.text.read(1)) and first in _BLANK:
        lines.number += first == "\n"
    lines.record_line = lines.number + 1
    if not first:
        return iter(())
    if first == "[":
        return _by_value(lines, first, field, messages)
    lines.carry = first
    line = next(lines)
    lines.number -= 1
    return _by_line(lines, line) if _is_record(line, field, messages) else _by_value(lines, line, field, messages)


def _is_record(line: str, field: str, messages: str) -> bool:
    try:
        return _wrapped(decode_at(line)[0], field, messages) is None
    except json.JSONDecodeError:
        return False


def _by_line(lines: Lines, first: str) -> Iterator[Any]:
    lines.number += 1
    if not lines.jump():
        yield _line_value(first.strip(_BLANK))
    lines.record_line = lines.number + 1
    for line in lines:
        if record := line.strip(_BLANK):
            yield _line_value(record)
        lines.record_line = lines.number + 1


def _line_value(record: str) -> Any:
    try:
        value, end = decode_at(record)
    except json.JSONDecodeError as error:
        raise not_json(error.msg, f"column {error.colno}") from None
    if record[end:] not in ("", ","):
        raise not_json("More follows the record", f"column {end + 1}")
    return value


def _wrapped(value: Any, field: str, messages: str) -> list[Any] | None:
    """Returns the records of an export such as `{"data": [...]}`, or None if the value is no such wrapper."""
    if not isinstance(value, dict) or find_column(value, field):
        return None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1:
        return None
    records = value[lists[0]]
    holds_records = find_column(records[0], field) or conversation_columns(records[0], messages)
    if not holds_records and conversation_columns(value, messages):
        return None
    texts = [key for key, item in value.items() if isinstance(item, str) and _WORD.search(item)]
    if texts and lists[0].casefold() not in _RECORD_LISTS:
        if not holds_records:
            return None
        longest = max(texts, key=lambda key: len(value[key]))
        raise Malformed(
            f"the object has two readings: a record with no {field!r}, or a wrapper around the records in "
            f'{shown(lists[0])}. Set data.text_field to {shown(longest)}, or rename that list to "data"'
        )
    return records


def _by_value(lines: Lines, begun: str, field: str, messages: str) -> Iterator[Any]:
    values = read_values(lines, begun)
    if (first := next(values, None)) is None:
        return
    ahead = [first]
    if not first.is_item and (inner := _wrapped(first.content, field, messages)):
        ahead += itertools.islice(values, 1)
        if len(ahead) == 1:
            ahead = [first._replace(content=record) for record in inner]
    for value in itertools.chain(ahead, values):
        lines.record_line = value.line
        yield value.content
