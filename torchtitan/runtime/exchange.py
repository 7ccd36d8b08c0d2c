"""Sends values from any rank to any others, with few sockets and with no rank that handles them all.

The ranks form a grid with sides of eight, and each line of it is a gloo group. A message travels along one axis after
another. Ranks beyond the largest power of two send and receive through a partner in the grid.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchtitan.runtime.channel import FAN_OUT, PeerGroup

T = TypeVar("T")
Message = tuple[Sequence[int], T]  # the ranks that get it, and its value


def grid_size(ranks: int) -> int:
    return ranks if ranks <= FAN_OUT else 2 ** (ranks.bit_length() - 1)


def _coordinate(rank: int, stride: int) -> int:
    """Returns the rank's place on the axis of the grid along which neighbours are `stride` ranks apart."""
    return (rank // stride) % FAN_OUT


def lines_of(rank: int, ranks: int) -> list[range]:
    """Lists the members of each group that `rank` is in: its pair, if it has one, and then its line on each axis."""
    grid = grid_size(ranks)
    lines, stride = [range(rank % grid, ranks, grid)], 1
    while stride < grid and rank < grid:
        first = rank - _coordinate(rank, stride) * stride
        lines.append(range(first, min(first + stride * FAN_OUT, grid), stride))
        stride *= FAN_OUT
    return [members for members in lines if len(members) > 1]


class Exchange:
    """All ranks make the same calls in the same order, from one thread at a time."""

    def __init__(self, rank: int, size: int, connect: Callable[[range], PeerGroup]) -> None:
        self.rank, self.size, self._grid = rank, size, grid_size(size)
        self._lines = [(members, connect(members)) for members in lines_of(rank, size)]
        self._pair = self._lines.pop(0)[1] if rank % self._grid + self._grid < size else None

    def gather(self, values: list[T]) -> list[T]:
        """Returns all ranks' values, with each rank's in their order."""
        if self._pair and self.rank >= self._grid:
            self._pair.send(values, 0)
            return self._pair.receive(0)
        if self._pair:
            values = values + self._pair.receive(1)
        for members, group in self._lines:
            values = [value for part in self._swap(members, group, [values] * len(members)) for value in part]
        if self._pair:
            self._pair.send(values, 1)
        return values

    def route(self, messages: list[Message[T]]) -> list[T]:
        """Returns the values that were sent to this rank. One for several ranks is copied only where the paths part."""
        if self._pair and self.rank >= self._grid:
            self._pair.send(messages, 0)
            return self._pair.receive(0)
        if self._pair:
            messages = messages + self._pair.receive(1)
        for members, group in self._lines:
            parts: list[list[Message[T]]] = [[] for _ in members]
            for receivers, value in messages:
                ways = collections.defaultdict(list)
                for receiver in receivers:
                    ways[_coordinate(receiver % self._grid, members.step)].append(receiver)
                for member, some in ways.items():
                    parts[member].append((some, value))
            messages = [message for part in self._swap(members, group, parts) for message in part]
        if self._pair:
            self._pair.send([value for receivers, value in messages if self.rank + self._grid in receivers], 1)
        return [value for receivers, value in messages if self.rank in receivers]

    def _swap(self, members: range, group: PeerGroup, parts: Sequence[Any]) -> Iterator[Any]:
        """Sends each member its part, and returns the part that each has sent.

        XOR gives each member one partner in each round. The lower of two sends first, since a send blocks.
        """
        own, received = members.index(self.rank), list(parts)
        for other in (own ^ turn for turn in range(1, FAN_OUT) if own ^ turn < len(members)):
            if own < other:
                group.send(parts[other], other)
            received[other] = group.receive(other)
            if own > other:
                group.send(parts[other], other)
        return iter(received)
