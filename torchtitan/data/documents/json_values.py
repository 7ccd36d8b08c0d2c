"""JSON values that may span lines, or share one line of any length. `ijson` parses them, holding one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import ijson

from torchtitan.data.documents.records import Lines, Malformed, check_size

MAX_DEPTH = 100
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_DIGITS = "a number has too many digits"
_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is unambiguous
_SPACE = " \t\n\r"
_CONTAINERS = (dict, list)
_CHUNK = 2**16
_CONTROL = re.compile(r"[\x00-\x1f]")
_SURROGATES = re.compile(r"\\u[dD](?:([89abAB]\w\w\\u[dD][c-fC-F]\w\w)|[89a-fA-F]\w\w)")
_NOT_A_NUMBER = re.compile(r"NaN|-?Infinity")
_LAST_COMMA = re.compile(r",(?=\s*\])")
_LONG_NUMBER = re.compile(r"\d{4301}")  # beyond Python's own limit


class Value(NamedTuple):
    content: Any
    line: int
    is_item: bool  # of an outermost array


def not_json(fault: str, place: str) -> Malformed:
    return Malformed(
        f"the record is cut short or is not JSON: {fault.removesuffix(' at')} ({place}). Mend or remove it"
    )


def decode_at(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the value that begins there, and where it ends. Raises `JSONDecodeError` if none does."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise Malformed(TOO_MANY_DIGITS) from None


def parse_json(text: str) -> Any:
    """Parses JSON text that a field holds, under the limits of a record. Raises `JSONDecodeError` for other text."""
    value, end = decode_at(text, len(text) - len(text.lstrip(_SPACE)))
    if text[end:].strip(_SPACE):
        raise json.JSONDecodeError("Extra data", text, end)
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    """Raises `Malformed` if the value is nested too deeply. It runs for every record, most of which are flat."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        below = []
        for container in level:
            for member in container.values() if isinstance(container, dict) else container:
                if isinstance(member, _CONTAINERS):
                    below.append(member)
        if not below:
            return
        level = below
    raise Malformed(TOO_DEEP)


def read_values(lines: Lines, begun: str) -> Iterator[Value]:
    """Yields the outermost values, but an array's items in place of it. `begun` has been read already."""
    return iter(_Parser(lines, begun))


class _Parser:
    def __init__(self, lines: Lines, begun: str) -> None:
        self._lines, self._begun = lines, begun
        self._line = lines.number + 1
        self._open: list[Any] = []  # the containers of the present value, outermost first
        self._in_array = False
        self._pending = 0  # characters read since a value last ended

    def __iter__(self) -> Iterator[Value]:
        stack, key, first_line = self._open, "", 0
        for event, value in self._events():
            if event == "map_key":
                key = value
                continue
            if event in ("end_map", "end_array"):
                if not stack:
                    self._in_array = False
                    continue
                value = stack.pop()
            elif event == "start_array" and not (stack or self._in_array):
                self._in_array = True
                continue
            else:
                if opens := event in ("start_map", "start_array"):
                    value = {} if event == "start_map" else []
                if not stack:
                    first_line = self._lines.record_line = self._line
                elif isinstance(stack[-1], dict):
                    stack[-1][key] = value
                else:
                    stack[-1].append(value)
                if opens:
                    stack.append(value)
                    if len(stack) > MAX_DEPTH + 2:  # a record may lie in a list in an object
                        raise Malformed(TOO_DEEP)
            if not stack:
                self._pending = 0
                yield Value(value, first_line, self._in_array)

    def _events(self) -> Iterator[tuple[str, Any]]:
        """Yields the parser's events. It is fed a line at a time, since it does not say where one is."""
        events = ijson.sendable_list()
        parser, ended = ijson.basic_parse_coro(events, multiple_values=True), False
        try:
            for chunk in self._chunks():
                for line in chunk.encode().splitlines(keepends=True):
                    parser.send(line)
                    yield from events
                    events.clear()
                    self._line += line.endswith(b"\n")
            ended = True
            parser.close()
            yield from events
        except ijson.JSONError as error:
            yield from events
            if not self._open:
                self._lines.record_line = self._line
                if ended and self._in_array:
                    raise Malformed("the file ends before its array does. It is cut short") from None
            fault = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise not_json(fault.partition("\n")[0].rstrip("."), f"noticed on line {self._line}") from None
        except ArithmeticError:
            raise Malformed(TOO_MANY_DIGITS) from None

    def _chunks(self) -> Iterator[str]:
        """Yields the text in chunks that end before a comma or a brace, and so not within an escape or a word."""
        held, in_string = self._begun, False
        # Reads grow with a long record, since the parser scans an unfinished string again each time.
        while more := self._lines.text.read(max(_CHUNK, self._pending)):
            held, self._pending = held + more, self._pending + len(more)
            end = max(held.rfind(","), held.rfind("{"), 0)
            chunk, in_string = _standard(held[:end], in_string)
            held = held[end:]
            yield chunk
            if self._pending > len(more):
                check_size(self._pending)
        yield _standard(held, in_string)[0]


def _standard(text: str, in_string: bool) -> tuple[str, bool]:
    """Respells what programs write and a line of JSON Lines may hold, but a strict parser refuses or garbles.

    That is a raw tab or half a surrogate pair in a string, NaN, a comma before `]`, and the byte-order marks of files
    that were joined. Also returns whether the text ends within a string.
    """
    text = text.replace("\\\\", "\\u005c").replace('\\"', "\\u0022")  # now every quote opens or closes a string
    parts = _SURROGATES.sub(lambda found: found[0] if found[1] else "\\ufffd", text).split('"')
    inside, outside = slice(not in_string, None, 2), slice(in_string, None, 2)
    if parts[inside]:
        parts[inside] = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", '"'.join(parts[inside])).split('"')
    if parts[outside]:
        between = '"'.join(parts[outside]).replace("\ufeff", " ")
        if _LONG_NUMBER.search(between):
            raise Malformed(TOO_MANY_DIGITS)
        parts[outside] = _LAST_COMMA.sub("", _NOT_A_NUMBER.sub("null", between)).split('"')
    return '"'.join(parts), in_string == bool(len(parts) % 2)
