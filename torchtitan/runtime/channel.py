"""Collectives on small Python values, along a tree, so that a rank's sockets and waits barely grow with the job.

The ranks form gloo groups of eight. The first ranks of eight such groups form a group of the next level, and so on.
"""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from torchtitan.progress import advance

T = TypeVar("T")

FAN_OUT = 8
# gloo cannot tell a slow rank from a stuck one, so the watchdog ends these waits. A rank that dies ends them at once.
NO_TIMEOUT = timedelta(days=7)


class PeerGroup(Protocol):
    """A few ranks that can send to each other. Its members count from 0, and member 0 leads it."""

    def send(self, value: object, member: int) -> None: ...

    def receive(self, member: int) -> Any: ...


def groups_of(rank: int, ranks: int) -> list[range]:
    """Lists the members of each group that `rank` is in, lowest level first. It leads all but perhaps the last."""
    groups, stride = [], 1
    while stride < ranks and rank % stride == 0:
        first = rank - rank % (stride * FAN_OUT)
        groups.append(range(first, min(first + stride * FAN_OUT, ranks), stride))
        stride *= FAN_OUT
    return [members for members in groups if len(members) > 1]


class Channel:
    """All ranks make the same calls in the same order, from one thread at a time."""

    def __init__(self, rank: int, size: int, connect: Callable[[range], PeerGroup]) -> None:
        self.rank, self.size = rank, size
        self.collectives = 0
        groups = [(members, connect(members)) for members in groups_of(rank, size)]
        self._led = [(members, group) for members, group in groups if members.start == rank]
        self._parent = groups[-1][1] if rank else None

    def all_reduce(self, value: T, combine: Callable[[list[T]], T]) -> T:
        """Combines all ranks' values, for every rank. `combine` gets partial results, in the order of their ranks."""
        return self._down(self._up(value, combine))

    def reduce(self, value: T, combine: Callable[[list[T]], T]) -> T:
        """Works like `all_reduce`, but only rank 0 gets the whole result, and the others do not wait for it."""
        return self._up(value, combine)

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value on every rank. Its traffic is the ranks squared, so prefer `all_reduce`."""
        return self.all_reduce([value], _joined)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and none elsewhere. The others do not wait for rank 0."""
        values = self._up([value], _joined)
        return [] if self.rank else values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value."""
        self.collectives += 1
        return self._down(value)

    def scatter(self, values: Sequence[T]) -> T:
        """Rank 0 gives a value for each rank, and each gets its own. What the others give is not read."""
        self.collectives += 1
        if self._parent:
            values = self._parent.receive(0)
        for members, group in reversed(self._led):
            for member in range(1, len(members)):
                group.send(values[member * members.step : (member + 1) * members.step], member)
        advance()
        return values[0]

    def _up(self, value: T, combine: Callable[[list[T]], T]) -> T:
        self.collectives += 1
        for members, group in self._led:
            value = combine([value, *map(group.receive, range(1, len(members)))])
        if self._parent:
            self._parent.send(value, 0)
        return value

    def _down(self, value: T) -> T:
        if self._parent:
            value = self._parent.receive(0)
        for members, group in reversed(self._led):
            for member in range(1, len(members)):
                group.send(value, member)
        advance()
        return value


def _joined(lists: list[list[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(lists))
