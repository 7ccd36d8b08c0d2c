"""Chooses the default interval between snapshots from what they are measured to cost."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_MAX_SHARE = 0.01  # of the job's time
_RECENT_COSTS = 5


class SnapshotCost(NamedTuple):
    """Says in seconds what one snapshot has cost."""

    taken: float  # from the steps' time
    in_background: float
    step: float  # the length of a step, to compare the others with

    @classmethod
    def worst(cls, costs: Sequence["SnapshotCost"]) -> "SnapshotCost":
        return cls(*map(max, zip(*costs, strict=True)))


class SnapshotInterval:
    def __init__(self) -> None:
        self._costs: collections.deque[SnapshotCost] = collections.deque(maxlen=_RECENT_COSTS)
        self.typical: SnapshotCost | None = None

    def add(self, cost: SnapshotCost) -> None:
        self._costs.append(cost)
        self.typical = SnapshotCost(*map(statistics.median, zip(*self._costs, strict=True)))

    @property
    def steps(self) -> int:
        """Returns the steps between snapshots, which is 1 only if a snapshot is known to end well within a step."""
        if not (cost := self.typical):
            return 2
        return max(math.ceil(cost.taken / (_MAX_SHARE * cost.step)), 1 if cost.in_background < cost.step / 2 else 2)
