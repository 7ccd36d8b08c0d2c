"""Which shards each reader of a stream reads in an epoch, and in what order."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.runtime.seeds import derive_seed

_KEPT_EPOCHS = 4


def shuffled(count: int, seed: int | None, *name: int | str) -> np.ndarray:
    """From the generator's raw bits, which NumPy promises never to change."""
    if seed is None:
        return np.arange(count)
    return np.random.PCG64(derive_seed(seed, *name)).random_raw(count).argsort(kind="stable")


class AssignmentKey(NamedTuple):
    seed: int | None  # none: in the order of the files
    readers: int


class ShardAssignment(NamedTuple):
    """By reader."""

    shards: list[list[int]]
    weights: list[int]  # their bytes, and at least 1


class ShardAssigner:
    def __init__(
        self, sizes: Sequence[int], deal: AssignmentKey, begun: tuple[int, AssignmentKey] | None = None
    ) -> None:
        """An epoch that was `begun` under another deal is finished under it, or documents would be missed."""
        self._sizes, self._deal, self._begun = sizes, deal, dict([begun] if begun else [])
        self.readers = min(len(sizes), max(each.readers for each in (deal, *self._begun.values())))
        self._hands: dict[int, ShardAssignment] = {}

    def deal_of(self, epoch: int) -> AssignmentKey:
        return self._begun.get(epoch, self._deal)

    def hands(self, epoch: int) -> ShardAssignment:
        """The schedule and the readers call it from two threads, so the kept ones are replaced and never changed."""
        if (hands := self._hands.get(epoch)) is None:
            hands = self._dealt(epoch)
            self._hands = dict([*self._hands.items(), (epoch, hands)][-_KEPT_EPOCHS:])
        return hands

    def _dealt(self, epoch: int) -> ShardAssignment:
        """Each shard in turn goes to the reader with the fewest bytes."""
        seed, readers = self.deal_of(epoch)
        hands = ShardAssignment([[] for _ in range(self.readers)], [1] * self.readers)
        loads = [(0, reader) for reader in range(min(readers, self.readers))]
        for shard in shuffled(len(self._sizes), seed, "shards", epoch).tolist():
            load, reader = loads[0]
            hands.shards[reader].append(shard)
            hands.weights[reader] = load + max(1, self._sizes[shard])
            heapq.heapreplace(loads, (hands.weights[reader], reader))
        return hands
