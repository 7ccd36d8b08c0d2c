"""Lets a model on any layout read rows of prefix trees, by standing in for its attention back end."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.kernels.backends import padding
from torchtitan.kernels.tree_attention import TreeAttention
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.context import SequenceShard
from torchtitan.parallel.parts import units_of


class _TreeBackend:
    def __init__(self, shard: SequenceShard, mesh: DeviceMesh) -> None:
        self._shard, self._mesh = shard, mesh
        self._positions: Tensor | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None, sinks: Tensor | None = None
    ) -> Tensor:
        assert positions is not None
        if positions is not self._positions:  # all the layers of one call get the same tensor
            length = positions.size(1) * self._shard.size
            held = [replace(self._shard, rank=rank).positions(length) for rank in range(self._shard.size)]
            self._positions, self._order = positions, torch.cat(held).argsort().to(positions.device)
            self._attention = TreeAttention(self._whole(positions, 1)[0], held[self._shard.rank])
        return padding.attend(self._attention, q, self._whole(k, 2), self._whole(v, 2), window, sinks)

    def _whole(self, own: Tensor, dim: int) -> Tensor:
        """Gathers all context-parallel ranks' shards, in the order of the row."""
        if self._shard.size == 1:
            return own
        own = own.contiguous()
        shards = [torch.empty_like(own) for _ in range(self._shard.size)]
        dist.all_gather(shards, own, group=self._mesh.get_group())
        return torch.cat(shards, dim).index_select(dim, self._order)


@contextlib.contextmanager
def reading_trees(model: ParallelModel, shard: SequenceShard, cp: DeviceMesh) -> Iterator[None]:
    """Within this context, each batch must be one row of prefix trees, as `kernels/tree_attention.py` describes it."""
    backend = _TreeBackend(shard, cp)
    with contextlib.ExitStack() as restore:
        for stage in model.stages:
            for unit, module in units_of(stage, model.description, "mixer"):
                assert unit.mixer is not None
                previous = unit.mixer.set_attention(module, backend)
                restore.callback(unit.mixer.set_attention, module, previous)
        yield
