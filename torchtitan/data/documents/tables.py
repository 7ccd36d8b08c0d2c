"""CSV and TSV, as spreadsheets save them. The header is the first row that names the text's column."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchtitan.data.chat.records import conversation_columns, conversation_of
from torchtitan.data.documents.records import (
    MAX_RECORD_CHARACTERS,
    Lines,
    Malformed,
    check_size,
    clean,
    find_column,
    missing_column,
    text_of,
    titled,
)

MAX_TITLE_ROWS = 100
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # a lone column may hold any of the others unquoted
_NAME = re.compile(r"[^\W\d][\w.-]*")
_OPEN_CELL = re.compile(f'(^|[{_SEPARATORS}])"[^"]*$')


class _Header(NamedTuple):
    names: list[str]
    separator: str
    spaced: bool  # as in `id, text`


def read_table(
    lines: Lines, field: str, title: str | None, messages: str, note: Callable[[str], None]
) -> Iterator[str]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header = _find_header(lines, field, messages, note)
    if header is None:
        return
    lines.jump()
    text = find_column(header.names, field)
    width, column = len(header.names), header.names.index(text or conversation_columns(header.names, messages)[0])
    for row in _whole_rows(lines, header, column, note):
        if not row:
            yield ""
        elif not text:
            yield conversation_of(dict(itertools.zip_longest(header.names, row[:width])), messages)
        elif title:
            cells = dict(itertools.zip_longest(header.names, row[:width]))
            yield titled(text_of(cells, title), clean(row[column], "the text"))
        else:
            yield clean(row[column], "the text")


def read_cells(lines: Lines, field: str, note: Callable[[str], None]) -> Iterator[list[str]]:
    """Yields the first row that names `field`, and then the cells of each row below it that is not blank."""
    if header := _find_header(lines, field, field, note):
        yield header.names
        width = len(header.names)
        yield from ((row + [""] * width)[:width] for row in _whole_rows(lines, header, 0, note) if row)


def _whole_rows(lines: Lines, header: _Header, column: int, note: Callable[[str], None]) -> Iterator[list[str]]:
    """Yields each row below the header, and an empty list for one whose cells are all blank."""
    width = len(header.names)
    for row, ended in _rows(lines, header, column):
        if not any(cell.strip() for cell in row):
            if row:
                yield []
        elif width > 1 and [row[0].lstrip("\ufeff"), *row[1:]] == header.names:
            note("its header is repeated below, and is left out there")
        # Some programs leave out the empty cells at the end of a row. A truncated file also lacks its last line end.
        elif any(cell.strip() for cell in row[width:]) or len(row) <= column or (len(row) < width and not ended):
            raise Malformed(
                f"the row has {len(row)} cells, but the header has {width}. It is cut short, or a text that holds "
                f"{header.separator!r} or a line end needs double quotes around it"
            )
        else:
            yield row


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _ways_to_split(line: str) -> list[tuple[list[str], str]]:
    """Returns the line's cells under each separator, with the most cells first."""
    return sorted(((_cells(line, separator), separator) for separator in _SEPARATORS), key=lambda pair: -len(pair[0]))


def _find_header(lines: Lines, field: str, messages: str, note: Callable[[str], None]) -> _Header | None:
    above: list[tuple[int, list[str]]] = []
    for line in itertools.islice(filter(_has_cells, lines), MAX_TITLE_ROWS + 1):
        number = lines.number
        while line.count('"') % 2 and _OPEN_CELL.search(line) and lines.number < number + MAX_TITLE_ROWS:
            if not (rest := next(lines, "")):
                break
            line = line.replace("\n", " ") + rest  # a cell with a line break
        ways = _ways_to_split(line)
        for names, separator in ways:
            is_header = find_column(names, field) or _names_conversations(names, messages)
            if is_header and not _is_data(names, number, above) and not _is_title(names, lines, field):
                if above:
                    note(f"its header is on line {number}, and the lines above that are left out")
                return _Header(names, separator if len(names) > 1 else _NO_SEPARATOR, f"{separator} " in line)
        above.append((number, ways[0][0]))
    if not above:
        return None
    lines.record_line, names = next((found for found in above if _is_names(found[1])), above[0])
    raise missing_column(filter(None, names), field)


def _names_conversations(row: list[str], messages: str) -> bool:
    """Whether the row is a header of conversations. A title such as `Conversations` stands alone, with a capital."""
    found = conversation_columns(row, messages)
    return bool(found) and (sum(map(bool, row)) > 1 or found[0] == messages or found[0].islower())


def _has_cells(line: str) -> bool:
    return bool(line.strip(f' \n"{_SEPARATORS}'))


def _is_data(row: list[str], number: int, above: list[tuple[int, list[str]]]) -> bool:
    """Whether the row only happens to hold the column's name, since a header that is as wide lies above it."""
    if _is_names(row) and above and above[-1][0] < number - 1:
        return False  # a blank row sets it off from notes such as `Source,Wikipedia`
    numbered = any(cell[:1].isdigit() for cell in row)
    wide = (other for _, other in above if len(other) >= len(row))
    return any(_is_names(other) or (numbered and sum(map(bool, other)) > 1) for other in wide)


def _is_title(row: list[str], lines: Lines, field: str) -> bool:
    """Whether the row is a title that holds the column's name, above a plain header. It puts back what it reads."""
    if _is_names(row):
        return False
    ahead = [next(lines, "")]
    while ahead[-1] and not _has_cells(ahead[-1]) and len(ahead) < MAX_TITLE_ROWS:
        ahead.append(next(lines, ""))
    lines.carry, lines.number = "".join(ahead) + lines.carry, lines.number - sum(map(bool, ahead))
    names = _ways_to_split(ahead[-1])[0][0]
    return _is_names(names) and find_column(names, field) is not None


def _is_names(row: list[str]) -> bool:
    return len(row) > 1 and all(map(_NAME.fullmatch, row))


def _is_also_unquoted(spanned: list[str], row: list[str], width: int, column: int) -> bool:
    """Whether the lines that gave `row` are whole rows of a plain TSV too, in which two stray quotes would pair up."""
    plain = [line.split("\t") for line in spanned if line.strip()]
    if any(len(cells) != width for cells in plain) or (len(plain) == 1 and len(row) == width):
        return False
    # Code that is indented with tabs has no id or label before them.
    return not column or len({(not cells[0], cells[0].isdigit()) for cells in plain}) == 1


def _rows(lines: Lines, header: _Header, column: int) -> Iterator[tuple[list[str], bool]]:
    """Yields each row, and whether a line end follows it."""
    last, size, spanned = "", 0, list[str]()

    def measured() -> Iterator[str]:
        nonlocal last, size
        for last in lines:
            size += len(last)
            check_size(size)
            spanned.append(last)
            yield last

    reader = csv.reader(measured(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        lines.record_line, size = lines.number + 1, 0
        spanned.clear()
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # A plain TSV quotes nothing, so that a text may begin with a quotation.
            if header.separator != "\t" or lines.number != lines.record_line or "expected after" not in str(error):
                raise Malformed(
                    f"the row is cut short or its quotes do not match ({error}). Write a quote inside a text twice"
                ) from None
            row = last.removesuffix("\n").split("\t")
        if header.separator == "\t" and '"' in last and _is_also_unquoted(spanned, row, len(header.names), column):
            raise Malformed(
                f"the table has two readings up to line {lines.number}: its quotes enclose a tab or a line end, or "
                "are part of the texts. Save it as CSV or JSON Lines"
            )
        yield row, last.endswith("\n")
