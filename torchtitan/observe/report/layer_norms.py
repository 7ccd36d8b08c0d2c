"""Each layer's norms through a run. A long run's rows are merged by their maximum, so that no spike is lost."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

NORMS = ("grad_norm", "weight_norm", "update_norm")
MOST_ROWS = 2048
_KEY = re.compile(rf"(embedding|output|layers/\d{{1,4}})/{NORMS[0]}", re.ASCII)


@dataclass
class LayerNorms:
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
            self.parts = sorted((found[1] for found in map(_KEY.fullmatch, row) if found), key=_depth)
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
        """The part whose gradient norm at that step is furthest above its recent median, and the factor."""
        at = int(np.searchsorted(self.steps, step, side="right")) - 1
        if at < 1 or (self._stride == 1 and self.steps[at] != step):
            return None
        factors = self.rows[at][:, 0] / np.median(np.array(self.rows[max(0, at - 20) : at])[:, :, 0], axis=0)
        return None if np.isnan(factors).all() else (self.parts[np.nanargmax(factors)], float(np.nanmax(factors)))


def _depth(part: str) -> float:
    return {"embedding": -1, "output": math.inf}.get(part) or int(part.partition("/")[2])


def _positive(value: Any) -> float:
    return value if type(value) in (float, int) and 1e-30 < value < 1e30 else math.nan
