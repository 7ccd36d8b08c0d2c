"""The two ways in which context-parallel ranks exchange their keys and values."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.parallel import ordered_sums
from torchtitan.runtime import compat


class KVExchange(Protocol):
    def shards(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields each rank with its shard, this one first. A transfer runs while the caller computes."""

    def sum_gradients(self, own: Tensor, gradient: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Calls `gradient` on each shard, and returns what all ranks computed for this one's, summed."""


class AllGatherExchange:
    """Uses one collective, and holds all shards in memory during one layer's attention."""

    def __init__(self, group: dist.ProcessGroup, ordered: bool) -> None:
        """With `ordered`, the gradients are added in rank order."""
        self._group, self._rank, self._size, self._ordered = group, group.rank(), group.size(), ordered

    def shards(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        everything = own.new_empty(self._size, *own.shape)
        transfer = compat.all_gather_single(everything.flatten(0, 1), own, group=self._group, async_op=True)
        yield self._rank, own
        transfer.wait()
        for distance in range(1, self._size):
            source = (self._rank - distance) % self._size
            yield source, everything[source]

    def sum_gradients(self, own: Tensor, gradient: Callable[[int, Tensor], Tensor]) -> Tensor:
        parts = own.new_empty(self._size, *own.shape, dtype=torch.promote_types(own.dtype, torch.float32))
        for source, shard in self.shards(own):
            parts[source] = gradient(source, shard)
        del shard  # it holds all the others
        if self._ordered:
            return ordered_sums.reduce_scatter(parts, self._group.group_name)
        total = torch.empty_like(parts[self._rank])
        compat.reduce_scatter_single(total, parts.flatten(0, 1), group=self._group)
        return total


class RingExchange:
    """Passes the shards around a ring. Each rank computes on one while the next arrives.

    The gradients are always added in one order, that of the ring from the shard's owner on.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank, self._size = group, group.rank(), group.size()
        self._next = dist.get_global_rank(group, (self._rank + 1) % self._size)
        self._previous = dist.get_global_rank(group, (self._rank - 1) % self._size)

    def _pass_on(self, outgoing: Tensor) -> Callable[[], Tensor]:
        """Starts the exchange. The result waits for it, and gives what the previous rank sent."""
        incoming = torch.empty_like(outgoing)
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, outgoing, self._next, self._group),
                dist.P2POp(dist.irecv, incoming, self._previous, self._group),
            ]
        )

        def received() -> Tensor:
            for transfer in transfers:
                transfer.wait()
            return incoming

        return received

    def shards(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        shard = own
        for distance in range(self._size - 1):
            received = self._pass_on(shard)
            yield (self._rank - distance) % self._size, shard
            shard = received()
        yield (self._rank + 1) % self._size, shard

    def sum_gradients(self, own: Tensor, gradient: Callable[[int, Tensor], Tensor]) -> Tensor:
        # A shard's running sum follows it around the ring, and one more hop brings it home.
        received = None
        for source, shard in self.shards(own):
            total = gradient(source, shard)
            if received:
                total += received()
            received = self._pass_on(total)
        assert received
        return received()


def kv_exchange(method: str, group: dist.ProcessGroup, ordered: bool) -> KVExchange:
    return RingExchange(group) if method == "alltoall" else AllGatherExchange(group, ordered)
