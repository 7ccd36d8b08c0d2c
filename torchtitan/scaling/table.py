"""Reads runs from a CSV with the columns `parameters`, `tokens` and `loss`."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

from torchtitan.data.documents.records import FileCursor, Lines, Malformed, MissingText
from torchtitan.data.documents.tables import read_cells
from torchtitan.errors import InputError, shown
from torchtitan.scaling.numbers import MAX_COUNT, MIN_COUNT, parse_number
from torchtitan.scaling.runs import Result, Runs, best_runs, listed
from torchtitan.storage.text import read_small_text

_MIN_LOSS, _MAX_LOSS = 1e-6, 999  # a higher one with no decimal mark has had that read as a separator of thousands
_MAX_BYTES = 2**24
_REQUIRED = ("parameters", "tokens", "loss")
_HEADER = "A table of runs needs a header with the columns parameters, tokens and loss."
# Losses compare only if these columns have one value each.
_HELD_OUT = re.compile(
    r"((held_?out|val|valid|validation|eval|evaluation|test)([_.]?(set|data|dataset|corpus))?|dataset|"
    r"(model[_.])?tokenizer)([_.](name|path|file))?"
)
_BLANK = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_DIVERGED = {"nan", "inf", "infinity", "#num!", "diverged"}

Row = dict[str, str]


def read_runs(path: Path) -> Runs:
    notes: list[str] = []
    rows = _rows(path, notes)
    columns = list(next(iter(rows.values())))
    further = [name for name in columns if name not in (*_REQUIRED, "flops", "seed")]
    values = {name: sorted({row[name] for row in rows.values()}) for name in further}
    for name in filter(_HELD_OUT.fullmatch, further):
        if len(values[name]) > 1:
            raise InputError(
                f"{path} has losses on different held-out sets, which do not compare: its column {name} holds "
                f"{listed([shown(value, 30) for value in values[name]])}. Keep the rows of one, or score every run "
                "on one set with `torchtitan eval`."
            )
    if unused := [shown(name, 30) for name in further if not _HELD_OUT.fullmatch(name)]:
        notes.append(f"Columns that are not in the law, and at most tell settings apart: {listed(unused)}.")
    settings = _settings(list(rows.values()), further) if "seed" in columns else further
    decimal_mark = "," if any("," in row["loss"] for row in rows.values()) else "."
    if blank := [line for line, row in rows.items() if row["loss"].casefold() in _BLANK]:
        notes.append(f"With no loss, and left out: {listed([f'line {line}' for line in blank])}.")
    results = []
    for line in sorted(rows.keys() - blank):
        try:
            results.append(_result(f"line {line}", rows[line], settings, decimal_mark))
        except Malformed as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
    return best_runs(str(path), results, notes)


def _settings(rows: Sequence[Row], further: Sequence[str]) -> list[str]:
    """Returns the columns that tell settings apart. A run's name or hours would keep its seeds apart too."""

    def distinct(*names: str) -> int:
        return len({tuple(row[name] for name in names) for row in rows})

    kept = [name for name in further if distinct(name) < len(rows)]
    if distinct("seed") < len(rows):  # so the settings share their seeds
        run = ("parameters", "tokens", "seed")
        count = distinct(*run, *kept)
        for name in sorted(kept, key=lambda name: -distinct("parameters", "tokens", name)):
            others = [other for other in kept if other != name]
            if distinct(*run, *others) == count:
                kept = others
    return kept


def _rows(path: Path, notes: list[str]) -> dict[int, Row]:
    """Returns the rows by their line numbers."""
    text = read_small_text(path, "the table", _MAX_BYTES, fallback="cp1252")  # as Excel saves a plain CSV
    lines = Lines(io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8"), FileCursor())
    cells = read_cells(lines, "loss", lambda note: notes.append(f"In the table, {note}."))
    rows: dict[int, list[str]] = {}
    try:
        header = next(cells, [])
        for row in cells:
            rows[lines.record_line] = [cell.strip() for cell in row]
    except MissingText:
        raise InputError(f"{path} has no column named loss. {_HEADER}") from None
    except Malformed as error:
        raise InputError(f"{path}, line {lines.record_line}: {error}.") from None
    if not rows:
        raise InputError(f"{path} has no runs. {_HEADER} Each row below it is a run.")
    names = [re.sub(r"[\s-]+", "_", name.strip().casefold()) or f"column_{at}" for at, name in enumerate(header, 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path} has more than one column named {shown(twice[0])}. Rename or remove the others.")
    if missing := [name for name in _REQUIRED if name not in names]:
        found = listed([shown(name, 30) for name in header])
        raise InputError(f"{path} has no column named {missing[0]}, only {found}. {_HEADER}")
    filled = [at for at, name in enumerate(names) if name in _REQUIRED or any(row[at] for row in rows.values())]
    return {line: {names[at]: row[at] for at in filled} for line, row in rows.items()}


def _result(name: str, row: Row, settings: Sequence[str], decimal_mark: str) -> Result:
    def number(column: str, low: float, high: float, example: str) -> float:
        value = parse_number(row[column], decimal_mark)
        if value is None or not low <= value <= high:
            raise Malformed(
                f"{column} is {shown(row[column], 40)}, and should be a number from {low:g} to {high:g}, such as "
                f"{example.replace('.', decimal_mark)}. The table's decimal mark is that of its losses, "
                f"{decimal_mark!r}"
            )
        return value

    def count(column: str) -> float:
        return number(column, MIN_COUNT, MAX_COUNT, "1500000000, 1.5E+09 or 1.5B")

    parameters, tokens = count("parameters"), count("tokens")
    flops = count("flops") if "flops" in row else 6 * parameters * tokens
    highest = MAX_COUNT if decimal_mark in row["loss"] else _MAX_LOSS
    loss = math.nan if row["loss"].casefold() in _DIVERGED else number("loss", _MIN_LOSS, highest, "2.85")
    return Result(name, parameters, tokens, flops, loss, tuple(row[column] for column in settings))
