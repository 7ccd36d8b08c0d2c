"""The default interval between snapshots, from what they are measured to cost."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

SHARE = 0.01  # of the job's time
_REMEMBERED = 5


class Cost(NamedTuple):
    """Seconds."""

    taken: float  # from training
    in_background: float
    step: float

    @classmethod
    def worst(cls, costs: Sequence["Cost"]) -> "Cost":
        return cls(*map(max, zip(*costs, strict=True)))


class Pace:
    def __init__(self) -> None:
        self._costs: collections.deque[Cost] = collections.deque(maxlen=_REMEMBERED)
        self.typical: Cost | None = None

    def add(self, cost: Cost) -> None:
        self._costs.append(cost)
        self.typical = Cost(*map(statistics.median, zip(*self._costs, strict=True)))

    @property
    def interval(self) -> int:
        """It is 1 only if a snapshot is known to end well within a step, since the next one would wait for it."""
        if not (cost := self.typical):
            return 2
        return max(math.ceil(cost.taken / (SHARE * cost.step)), 1 if cost.in_background < cost.step / 2 else 2)
