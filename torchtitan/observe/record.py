"""Reads the records in a dump folder, whichever version wrote them: the current run's, and the numbered ones before."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel

from torchtitan import __version__
from torchtitan.config.keys import KEYS
from torchtitan.config.public import STRIPPED, public_settings
from torchtitan.errors import InputError
from torchtitan.redaction import public_values
from torchtitan.storage.text import read_small_text

RUN_INFO_VERSION = 1
ROW_VERSION = 1  # of the metrics and the recoveries
_MAX_RUN_INFO_BYTES = 2**26
_PACKAGES = ("torch", "numpy", "datasets", "tiktoken", "tokenizers", "torchdata", "torchao", "triton")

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


class HeldOutInfo(BaseModel, frozen=True):
    """Identifies a held-out set. Two losses can be compared if their sets are equal in every field."""

    fingerprint: str
    tokens: int
    seq_len: int
    vocab_size: int
    document_masking: bool


class LaunchInfo(BaseModel):
    first_step: int
    versions: dict[str, str]
    platform: dict[str, str] = {}  # as a checkpoint records it
    held_out: dict[str, HeldOutInfo] = {}
    previous_settings: dict[str, Any] = {}  # of the keys that this launch changed


class ParentInfo(BaseModel):
    """Names the run whose checkpoint a branch went on from."""

    run_id: str | None  # None if that run is from before runs had ids
    step: int
    folder: str  # its `job.dump_folder`


class RunInfo(BaseModel):
    """The contents of `run.json`: a run's id, its model's size, and the software and settings of each launch."""

    format_version: int = RUN_INFO_VERSION
    run_id: str
    versions: dict[str, str]
    parameters: int
    active_parameters: int
    flops_per_token: float
    launches: list[LaunchInfo]  # the first, and each resume that differed from the launch before it
    ancestors: dict[str, int] = {}  # the runs whose rows this one begins with, each with the last such step
    parent: ParentInfo | None = None  # if the rows before the first are in another folder
    tensorboard: list[str] = []  # its folders of events

    def continuing(self, earlier: "RunInfo") -> "RunInfo":
        """Returns this launch's information joined to that of the steps before it."""
        (launch,) = self.launches
        launches = [each for each in earlier.launches if each.first_step < launch.first_step]
        if not launches or launch.previous_settings or not _alike(launch, launches[-1]):
            launches.append(launch)
        done = launch.first_step - 1
        ancestors = {run_id: min(step, done) for run_id, step in earlier.ancestors.items()}
        kept: dict[str, Any] = {"launches": launches, "parent": self.parent or earlier.parent}
        if earlier.run_id != self.run_id:
            return self.model_copy(update=kept | {"ancestors": ancestors | {earlier.run_id: done}})
        folders = [*earlier.tensorboard, *self.tensorboard]
        return self.model_copy(update=kept | {"ancestors": ancestors, "tensorboard": folders})


def _alike(first: LaunchInfo, second: LaunchInfo) -> bool:
    return (first.versions, first.platform, first.held_out) == (second.versions, second.platform, second.held_out)


@dataclass(frozen=True)
class RunRecord:
    """One run's files. It reads `config.toml` and `run.json` once, so it does not follow a job that writes them."""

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

    def settings_at(self, step: int) -> dict[str, Any]:
        """Returns the settings that trained that step, as far as the record says when they changed."""
        settings = self.settings
        for launch in reversed(self.info.launches if self.info else []):
            if launch.first_step > step:
                settings |= launch.previous_settings
        return settings

    def changed_by(self, launch: LaunchInfo) -> dict[str, Any]:
        """Returns the new values of the keys that one of this run's launches changed."""
        settings = self.settings_at(launch.first_step)
        return {key: settings.get(key, _default(key)) for key in launch.previous_settings}

    def changes(self, config_toml: str, step: int | None = None) -> dict[str, Any]:
        """Returns this run's values of the keys in which that configuration differs, at `step` or at its last step."""
        own, other = self.settings if step is None else self.settings_at(step), settings_in(config_toml)
        # An older version wrote fewer keys.
        values = {key: [each.get(key, _default(key)) for each in (own, other)] for key in own | other}
        return {key: before for key, (before, now) in values.items() if before != now and key != STRIPPED}

    def lines_backwards(self) -> Iterator[bytes]:
        """Yields the lines of the metrics from last to first, starting with whatever follows the last newline."""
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
        """Yields the rows of the metrics or the recoveries, in the order in which they were written."""
        if self.path(name).is_file():
            with self.path(name).open("rb") as file:
                yield from _parsed(file)

    def curve(self) -> list[Row]:
        """Returns the rows in order of their steps, without those that a resume went back over."""
        rows: list[Row] = []
        for row in self.rows():
            while rows and rows[-1]["step"] >= row["step"]:
                rows.pop()
            rows.append(row)
        return rows


def records_in(folder: Path) -> list[RunRecord]:
    """Lists a folder's records from the current one to the oldest."""
    names = os.listdir(folder) if folder.is_dir() else []
    numbers = {int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    return [RunRecord(folder), *(RunRecord(folder, number) for number in sorted(numbers, reverse=True))]


def read_config_text(path: Path) -> str:
    """Returns an empty text if the file cannot be read."""
    try:
        return read_small_text(path, "the file", _MAX_CONFIG_BYTES)
    except ValueError:
        return ""


def settings_in(config_toml: str) -> dict[str, Any]:
    """Returns the values by dotted key, with no secret. Any version may have written them, so none is validated."""
    try:
        return public_settings(dict(_flat(tomli.loads(config_toml), "")))
    except (ValueError, RecursionError):
        return {}


def without_none(value: Any) -> Any:
    """Returns the value as TOML stores it, without its null entries."""
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return [without_none(item) for item in value] if isinstance(value, list) else value


def _flat(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _default(key: str) -> Any:
    return KEYS[key].get_default(call_default_factory=True) if key in KEYS else None


def parse_row(line: bytes | str) -> Row | None:
    """Returns the row in a line of the metrics or the recoveries, with no secret, or None if the line holds none."""
    try:
        text = line.decode() if isinstance(line, bytes) else line
        row = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None
    if not (isinstance(row, dict) and "step" in row):
        return None
    return public_values(row) if ":/" in text else row  # an older version wrote URLs whole


def _parsed(lines: Iterable[bytes]) -> Iterator[Row]:
    return (row for row in map(parse_row, lines) if row and isinstance(row["step"], int))


def installed_versions() -> dict[str, str]:
    versions = {"torchtitan": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def read_run_info(path: Path) -> RunInfo | None:
    """Returns None if there is no such file, or if no run wrote it."""
    try:
        document = json.loads(read_small_text(path, "the file", _MAX_RUN_INFO_BYTES))
        if not ("run_id" in document and document["format_version"] > RUN_INFO_VERSION):
            return RunInfo.model_validate(document)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise InputError(f"A newer torchtitan wrote {path}. Use that version, or another job.dump_folder.")
