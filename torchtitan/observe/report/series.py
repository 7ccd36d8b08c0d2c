"""Keeps the wide series of a run in bounded memory: its layers' loads and norms, and its scores."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_SCORE_KEY = re.compile(r"val/.+/(loss|bits_per_byte)|tasks/.+/.+", re.DOTALL)
_MOST_SERIES = 4096

NORMS = ("grad_norm", "weight_norm", "update_norm")
MOST_ROWS = 2048
_NORM_KEY = re.compile(rf"(embedding|output|layers/\d{{1,4}})/{NORMS[0]}", re.ASCII)

MOST_SAMPLES = 128
_LOAD_KEY = re.compile(r"layers/(\d{1,4})/max_load", re.ASCII)


class LoadSample(NamedTuple):
    step: float
    loads: dict[int, float]  # by layer: its busiest expert's tokens over the mean


def _sample(row: Mapping[str, Any]) -> LoadSample:
    matches = ((_LOAD_KEY.fullmatch(key), value) for key, value in row.items() if type(value) in (float, int))
    return LoadSample(row["step"], {int(match[1]): load for match, load in matches if match and 0 <= load < 1e100})


@dataclass
class LayerLoads:
    """Each sparse layer's load at evenly spaced rows. Every row of a deep model's long run would take a gigabyte."""

    _kept: list[LoadSample] = field(default_factory=list)
    _stride: int = 1
    _latest: Mapping[str, Any] | None = None

    def add(self, row: Mapping[str, Any], index: int) -> None:
        """Adds a row. `index` counts the rows that stand before it, so it goes back after a restart."""
        del self._kept[-(-index // self._stride) :]
        if index % self._stride == 0:
            self._kept.append(_sample(row))
        if len(self._kept) > MOST_SAMPLES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._latest = row if index % self._stride else None

    def samples(self) -> list[LoadSample]:
        """Returns the samples in order, ending with the last row's. A dense run has none."""
        latest = [_sample(self._latest)] if self._latest else []
        return [sample for sample in self._kept + latest if sample.loads]


@dataclass
class LayerNorms:
    """Each layer's norms through a run. A long run's rows are merged by their maximum, so that no spike is lost."""

    parts: list[str] = field(default_factory=list)  # from the embedding to the output
    steps: list[float] = field(default_factory=list)  # the first of each row
    rows: list[np.ndarray] = field(default_factory=list)  # each [parts, norms]
    _stride: int = 1
    _in_last: int = 0

    def add(self, row: Mapping[str, Any]) -> None:
        while self.steps and self.steps[-1] >= row["step"]:  # the run went back
            del self.steps[-1], self.rows[-1]
            self._in_last = self._stride
        if f"layers/0/{NORMS[0]}" not in row:
            return
        if not self.rows:
            self.parts = sorted((found[1] for found in map(_NORM_KEY.fullmatch, row) if found), key=_depth)
        values = np.array([[_positive(row.get(f"{part}/{norm}")) for norm in NORMS] for part in self.parts], "f4")
        if self.rows and self._in_last < self._stride:
            self.rows[-1], self._in_last = np.fmax(self.rows[-1], values), self._in_last + 1
            return
        if len(self.rows) == MOST_ROWS:
            self.rows = list(map(np.fmax, self.rows[::2], self.rows[1::2]))
            self.steps, self._stride = self.steps[::2], 2 * self._stride
        self.steps.append(row["step"])
        self.rows.append(values)
        self._in_last = 1

    def steepest(self, step: float) -> tuple[str, float] | None:
        """Returns the part whose gradient norm at that step is furthest above its recent median, and the factor."""
        at = int(np.searchsorted(self.steps, step, side="right")) - 1
        if at < 1 or (self._stride == 1 and self.steps[at] != step):
            return None
        factors = self.rows[at][:, 0] / np.median(np.array(self.rows[max(0, at - 20) : at])[:, :, 0], axis=0)
        return None if np.isnan(factors).all() else (self.parts[np.nanargmax(factors)], float(np.nanmax(factors)))


def _depth(part: str) -> float:
    return {"embedding": -1, "output": math.inf}.get(part) or int(part.partition("/")[2])


def _positive(value: Any) -> float:
    return value if type(value) in (float, int) and 1e-30 < value < 1e30 else math.nan


@dataclass
class Scores:
    """The scores of each held-out set and task through a run. Few rows have them, so only those are kept."""

    series: dict[str, dict[int, float]] = field(default_factory=dict)  # by name, then by the row's index in the history
    _rows: int = 0

    def add(self, figures: Mapping[str, float], index: int) -> None:
        for values in self.series.values() if index < self._rows else ():  # the run went back
            while values and next(reversed(values)) >= index:
                values.popitem()
        self._rows = index + 1
        for name, value in figures.items():
            if name in self.series or len(self.series) < _MOST_SERIES:
                self.series.setdefault(name, {})[index] = value

    def latest(self) -> dict[str, float]:
        return {name: next(reversed(values.values())) for name, values in self.series.items() if values}


def is_score(name: str) -> bool:
    return name.startswith(("val/", "tasks/")) and bool(_SCORE_KEY.fullmatch(name))
