"""Reads a run back from its dump folder, while it runs or after."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from torchtitan.errors import InputError
from torchtitan.observe.record import (
    CONFIG,
    MAX_ROW_LENGTH,
    METRICS,
    RECOVERIES,
    REPORT,
    ROW_VERSION,
    RUN_INFO,
    RunInfo,
    parse_row,
    read_config_text,
    read_run_info,
    settings_in,
)
from torchtitan.observe.report.series import LayerLoads, LayerNorms, Scores, is_score
from torchtitan.storage.errors import reported_as
from torchtitan.storage.locations import user_path
from torchtitan.storage.text import decoded

SERIES = ("step", "loss", "val_loss", "val_accuracy", "grad_norm", "lr", "tokens_per_second", "peak_memory_bytes")
RECIPE_SERIES = ("z_loss", "mtp_loss", "distillation_loss", "val_ema_loss", "val_bits_per_byte", "phase", "tokens")
BALANCING_SERIES = ("aux_loss", "router_z_loss", "moe/max_load")
_MAX_OTHER_LINE = 2**16


@dataclass
class History:
    folder: Path
    settings: dict[str, Any]  # by dotted key
    # One entry for each step that stands, in order. What a row lacks is NaN.
    series: dict[str, "array[float]"] = field(
        default_factory=lambda: {name: array("d") for name in SERIES + RECIPE_SERIES + BALANCING_SERIES}
    )
    layer_loads: LayerLoads = field(default_factory=LayerLoads)
    layer_norms: LayerNorms = field(default_factory=LayerNorms)
    scores: Scores = field(default_factory=Scores)
    last_row: dict[str, Any] = field(default_factory=dict)
    restarts: list[int] = field(default_factory=list)  # the first step logged after each
    recoveries: list[dict[str, Any]] = field(default_factory=list)
    unreadable: int = 0
    info: RunInfo | None = None
    first_row: dict[str, Any] = field(default_factory=dict)
    parent: "History | None" = None  # the run that it branched from, once that is found

    @property
    def default_page(self) -> Path:
        return self.folder / REPORT if self.folder.is_dir() else _beside(self.folder, REPORT)

    def latest(self, name: str) -> float | None:
        """Returns the last finite figure of that series."""
        return next((value for value in reversed(self.series[name]) if not math.isnan(value)), None)

    def values(self, name: str) -> Sequence[float]:
        """Returns a series or a score with one value for each step, which is NaN where none was logged."""
        if name in self.series:
            return self.series[name]
        values = array("d", [math.nan]) * len(self.series["step"])
        for index, value in self.scores.series.get(name, {}).items():
            values[index] = value
        return values

    @property
    def seconds(self) -> dict[str, float]:
        """The job's wall time, by what it was spent on."""
        return _seconds(self.last_row)

    def add(self, row: dict[str, Any]) -> None:
        steps = self.series["step"]
        went_back = bool(steps) and row["step"] <= steps[-1]
        # A resume from the last logged step repeats none, but it has started up once more.
        if went_back or _startup(row) > _startup(self.last_row):
            self.restarts.append(row["step"])
        while steps and steps[-1] >= row["step"]:
            for values in self.series.values():
                values.pop()
        self.layer_loads.add(row, len(steps))
        self.layer_norms.add(row)
        scores = {name: x for name, x in row.items() if is_score(name) and not math.isnan(number(x))}
        self.scores.add(scores, len(steps))
        for name, values in self.series.items():
            values.append(number(row.get(name)))
        self.first_row, self.last_row = self.first_row or row, row


def number(value: Any) -> float:
    """Returns the value if it can be plotted, and else NaN."""
    return value if type(value) in (float, int) and -1e100 < value < 1e100 else math.nan


def _seconds(row: Mapping[str, Any]) -> dict[str, float]:
    table = row.get("seconds")
    return {kind: value for kind, value in table.items() if number(value) >= 0} if isinstance(table, dict) else {}


def _startup(row: Mapping[str, Any]) -> float:
    table = row.get("seconds")
    return number(table.get("startup")) if isinstance(table, dict) else math.nan


def read_history(location: str) -> History:
    """Reads a run from its dump folder, or from one of its metrics files."""
    path = user_path(location)
    with reported_as(InputError, f"Cannot read {path}", catching=OSError):
        metrics = path if path.is_file() else path / METRICS
        if not metrics.is_file():
            lack = "has no metrics.jsonl" if path.is_dir() else "does not exist"
            raise InputError(f"{path} {lack}. Name a run's job.dump_folder.")
        history = History(path, settings_in(read_config_text(_beside(metrics, CONFIG))))
        history.info = read_run_info(_beside(metrics, RUN_INFO))
        for row in _rows_in(metrics, history):
            history.add(row)
        recoveries = _beside(metrics, RECOVERIES)
        history.recoveries += _rows_in(recoveries, history) if recoveries.is_file() else ()
    if not history.last_row:
        raise InputError(f"{metrics} holds no logged step. Wait for the run's first, or name another folder.")
    return history


def _rows_in(file: Path, history: History) -> Iterator[dict[str, Any]]:
    with file.open("rb") as stream, decoded(stream) as text:
        text.reconfigure(errors="replace")
        for row in _rows(text, history):
            if number(row.get("format_version")) > ROW_VERSION:
                raise InputError(f"A newer torchtitan wrote {file}. Use that version to read it.")
            yield row


def _rows(text: IO[str], history: History) -> Iterator[dict[str, Any]]:
    while line := text.readline(_MAX_OTHER_LINE):
        limit = MAX_ROW_LENGTH if line.startswith("{") else _MAX_OTHER_LINE
        if not line.endswith("\n"):
            line += text.readline(limit - len(line))
        if len(line) == limit and not line.endswith("\n"):
            raise InputError(f"{history.folder} has a metrics line of over {limit:,} characters. No run writes one.")
        row = parse_row(line)
        if row and number(row["step"]) >= 0:
            yield row
        elif line.endswith("\n") and line.strip():  # a live run may be in the middle of its last line
            history.unreadable += 1


def _beside(metrics: Path, name: str) -> Path:
    """Returns the path of the run's file of that name, which has the same number as its metrics."""
    path = metrics.with_name(name)
    return path.with_stem(path.stem + metrics.stem.removeprefix("metrics"))
