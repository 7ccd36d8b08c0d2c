"""Which shards each reader of a stream reads in an epoch, and in what order."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.stream.consumed import ConsumedRecords
from torchtitan.runtime.keyed_seeds import derive_seed

_KEPT_EPOCHS = 4


def shuffled(count: int, seed: int | None, *name: int | str) -> np.ndarray:
    """Returns a permutation made from the generator's raw bits, which NumPy promises never to change."""
    if seed is None:
        return np.arange(count)
    return np.random.PCG64(derive_seed(seed, *name)).random_raw(count).argsort(kind="stable")


class AssignmentKey(NamedTuple):
    """The settings that decide which reader gets which shard."""

    seed: int | None  # None keeps the order of the files
    readers: int
    shards: int | None = None  # if set, the epoch has only so many of the first shards


class ShardAssignment(NamedTuple):
    """Each list has an entry for each reader."""

    shards: list[list[int]]
    weights: list[int]  # the bytes of those shards, and at least 1


def assign_shards(
    sizes: Sequence[int], key: AssignmentKey, epoch: int, readers: int, finished: Collection[int] = ()
) -> ShardAssignment:
    """Gives each shard in turn to the reader with the fewest bytes. Readers beyond those of `key` get none."""
    assignment = ShardAssignment([[] for _ in range(readers)], [1] * readers)
    loads = [(0, reader) for reader in range(min(key.readers, readers))]
    for shard in shuffled(key.shards or len(sizes), key.seed, "shards", epoch).tolist():
        if shard not in finished:
            load, reader = loads[0]
            assignment.shards[reader].append(shard)
            assignment.weights[reader] = load + max(1, sizes[shard])
            heapq.heapreplace(loads, (assignment.weights[reader], reader))
    return assignment


class ShardAssigner:
    """Computes the assignment of each epoch, and caches the latest ones."""

    def __init__(
        self,
        sizes: Sequence[int],
        key: AssignmentKey,
        begun: Mapping[int, AssignmentKey] = {},
        consumed: Mapping[int, ConsumedRecords] = {},
    ) -> None:
        """An epoch that was `begun` under another key is finished under that one, or documents would be missed."""
        self._sizes, self._key, self._begun, self.consumed = sizes, key, begun, consumed
        self.readers = min(len(sizes), max(each.readers for each in (key, *begun.values())))
        self._cache: dict[int, ShardAssignment] = {}

    def key_of(self, epoch: int) -> AssignmentKey:
        return self._begun.get(epoch, self._key)

    def finished(self, epoch: int) -> Collection[int]:
        """Returns the shards that no reader gets in that epoch, since all of their records are consumed."""
        return self.consumed[epoch].finished if epoch in self.consumed else ()

    def assignment(self, epoch: int) -> ShardAssignment:
        if (found := self._cache.get(epoch)) is None:
            found = assign_shards(self._sizes, self.key_of(epoch), epoch, self.readers, self.finished(epoch))
            # The schedule and the readers call this from two threads, so the cache is replaced and never changed.
            self._cache = dict([*self._cache.items(), (epoch, found)][-_KEPT_EPOCHS:])
        return found
