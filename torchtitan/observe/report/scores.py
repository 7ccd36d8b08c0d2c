"""The scores of each held-out set and task through a run. Few rows have them, so only those are kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_KEY = re.compile(r"val/.+/(loss|bits_per_byte)|tasks/.+/.+", re.DOTALL)
_MOST_SERIES = 4096


@dataclass
class Scores:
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
    return name.startswith(("val/", "tasks/")) and bool(_KEY.fullmatch(name))
