"""Reads the records in a dump folder: the current run's files, and the numbered files of the runs before it."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchtitan.config.keys import KEYS
from torchtitan.config.public import STRIPPED, public_settings
from torchtitan.observe.run_info import RunInfo, read_run_info
from torchtitan.redaction import public_values
from torchtitan.text_files import read_small_text

CONFIG, METRICS, RECOVERIES = "config.toml", "metrics.jsonl", "recoveries.jsonl"
LOG, RUN_INFO, REPORT = "log.txt", "run.json", "report.html"
FILES = (CONFIG, METRICS, RECOVERIES, LOG, RUN_INFO, REPORT)
PARETO_PLOTS = "memory_budget_pareto"  # a folder
CONFIG_HEADER = "# The resolved configuration of the run in this folder. Running it repeats the job.\n"
MAX_ROW_LENGTH = 2**26  # a row has three figures for each source, named by its path
_MAX_CONFIG_BYTES = 2**24
_BLOCK_BYTES = 2**16
_NUMBERED = re.compile(r"(?:config|metrics|run)\.([1-9]\d{0,8})\.(?:toml|jsonl|json)", re.ASCII)

Row = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """It reads each of `config.toml` and `run.json` once, so it does not follow a job that writes them."""

    folder: Path
    number: int | None = None  # None is the current run

    def path(self, name: str) -> Path:
        path = self.folder / name
        return path if self.number is None else path.with_stem(f"{path.stem}.{self.number}")

    @functools.cached_property
    def info(self) -> RunInfo | None:
        return read_run_info(self.path(RUN_INFO))

    @functools.cached_property
    def config_toml(self) -> str | None:
        """The configuration that a run wrote here. A `config.toml` of the user's own does not count."""
        text = read_config_text(self.path(CONFIG))
        return text.removeprefix(CONFIG_HEADER) if text.startswith(CONFIG_HEADER) else None

    @property
    def settings(self) -> dict[str, Any]:
        return settings_in(self.config_toml or "")

    def changes(self, config_toml: str, step: int | None = None) -> dict[str, Any]:
        """This run's values, at that step or else at its last, of the keys in which that configuration differs."""
        own, other = self.settings, settings_in(config_toml)
        for launch in reversed(self.info.launches if self.info else []):
            if step is not None and launch.first_step > step:
                own |= launch.previous_settings
        # An older version wrote fewer keys.
        values = {key: [each.get(key, _default(key)) for each in (own, other)] for key in own | other}
        return {key: before for key, (before, now) in values.items() if before != now and key != STRIPPED}

    def lines_backwards(self) -> Iterator[bytes]:
        """The lines of the metrics, starting with whatever follows the last newline."""
        if not self.path(METRICS).is_file():
            return
        with self.path(METRICS).open("rb") as file:
            position, line = file.seek(0, os.SEEK_END), b""
            while position and len(line) <= MAX_ROW_LENGTH:
                size = min(position, max(_BLOCK_BYTES, len(line)))
                position = file.seek(position - size)
                line, *whole = (file.read(size) + line).split(b"\n")
                yield from reversed(whole)
            yield line

    def rows_backwards(self) -> Iterator[Row]:
        with contextlib.suppress(OSError):
            yield from _parsed(self.lines_backwards())

    def last_row(self) -> Row:
        return next(self.rows_backwards(), {})

    def rows(self, name: str = METRICS) -> Iterator[Row]:
        """The rows of the metrics or the recoveries, as they were written."""
        if self.path(name).is_file():
            with self.path(name).open("rb") as file:
                yield from _parsed(file)

    def curve(self) -> list[Row]:
        """The rows in order of their steps, without those that a resume went back over."""
        rows: list[Row] = []
        for row in self.rows():
            while rows and rows[-1]["step"] >= row["step"]:
                rows.pop()
            rows.append(row)
        return rows


def records_in(folder: Path) -> list[Record]:
    """The newest comes first, and is the current one."""
    names = os.listdir(folder) if folder.is_dir() else []
    numbers = {int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    return [Record(folder), *(Record(folder, number) for number in sorted(numbers, reverse=True))]


def read_config_text(path: Path) -> str:
    """Returns an empty text if the file cannot be read."""
    try:
        return read_small_text(path, "the file", _MAX_CONFIG_BYTES)
    except ValueError:
        return ""


def settings_in(config_toml: str) -> dict[str, Any]:
    """The values by dotted key, with no secret. They are not validated, since any version may have written them."""
    try:
        return public_settings(dict(_flat(tomli.loads(config_toml), "")))
    except (ValueError, RecursionError):
        return {}


def _flat(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _default(key: str) -> Any:
    return KEYS[key].get_default(call_default_factory=True) if key in KEYS else None


def _parsed(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield public_values(row) if b":/" in line else row
