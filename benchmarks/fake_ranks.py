"""One rank of a job of any size, alone in its process. Its collectives return at once, and move nothing."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from torchtitan.planning.dry_run.compat import fake_process_group
from torchtitan.runtime.channel import Channel
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.world import World
from torchtitan.watchdog.monitor import Watchdog

T = TypeVar("T")
RANKS_PER_NODE = 8


class MirrorChannel(Channel):
    """A control channel on which every other rank gives what this one gives."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size, lambda members: mock.Mock())

    def _up(self, value: T, combine: Callable[[list[T]], T]) -> T:
        self.collectives += 1
        return combine([pickle.loads(pickle.dumps(value))] * self.size)

    def _down(self, value: T) -> T:
        return value

    def scatter(self, values: Sequence[T]) -> T:
        self.collectives += 1
        return values[self.rank]


@contextlib.contextmanager
def fake_world(rank: int, ranks: int, device: torch.device) -> Iterator[World]:
    """Stands in for `join_world`. The watchdog is off, since it would miss the other ranks."""

    def unwatched(watchdog: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(watchdog)

    local_ranks = min(ranks, RANKS_PER_NODE)
    place = RankInfo(rank, ranks, rank % local_ranks, local_ranks)
    with fake_process_group(rank, ranks), mock.patch.object(Watchdog, "watching", unwatched):
        yield World(place, device, MirrorChannel(rank, ranks), lambda: MirrorChannel(rank, ranks), dist.HashStore())
