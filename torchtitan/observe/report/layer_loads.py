"""Each sparse layer's load at evenly spaced rows. Every row of a deep model's long run would take a gigabyte."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_SAMPLES = 128
_KEY = re.compile(r"layers/(\d{1,4})/max_load", re.ASCII)


class LoadSample(NamedTuple):
    step: float
    loads: dict[int, float]  # by layer: its busiest expert's tokens over the mean


def _sample(row: Mapping[str, Any]) -> LoadSample:
    matches = ((_KEY.fullmatch(key), value) for key, value in row.items() if type(value) in (float, int))
    return LoadSample(row["step"], {int(match[1]): load for match, load in matches if match and 0 <= load < 1e100})


@dataclass
class LayerLoads:
    _kept: list[LoadSample] = field(default_factory=list)
    _stride: int = 1
    _latest: Mapping[str, Any] | None = None

    def add(self, row: Mapping[str, Any], index: int) -> None:
        """`index` counts the rows that stand before this one, so it goes back after a restart."""
        del self._kept[-(-index // self._stride) :]
        if index % self._stride == 0:
            self._kept.append(_sample(row))
        if len(self._kept) > MOST_SAMPLES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._latest = row if index % self._stride else None

    def samples(self) -> list[LoadSample]:
        """In order, and ending with the last row. A dense run has none."""
        latest = [_sample(self._latest)] if self._latest else []
        return [sample for sample in self._kept + latest if sample.loads]
