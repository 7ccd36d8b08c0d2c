"""Lets a model on any layout read rows of prefix trees, by standing in for its attention back end."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.kernels.backends import padding
from torchtitan.kernels.tree_attention import TreeAttention
from torchtitan.models.layers.attention import Attention, LatentAttention
from torchtitan.parallel.context import SequenceShard


class _TreeBackend:
    def __init__(self, share: SequenceShard, mesh: DeviceMesh) -> None:
        self._share, self._mesh = share, mesh
        self._positions: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None) -> Tensor:
        assert positions is not None
        if positions is not self._positions:  # all the layers of one call get the same tensor
            length = positions.size(1) * self._share.size
            held = [replace(self._share, rank=rank).positions(length) for rank in range(self._share.size)]
            self._positions, self._order = positions, torch.cat(held).argsort().to(positions.device)
            self._attention = TreeAttention(self._whole(positions, 1)[0], held[self._share.rank])
        return padding.attend(self._attention, q, self._whole(k, 2), self._whole(v, 2), window)

    def _whole(self, own: Tensor, dim: int) -> Tensor:
        """Gathers all context-parallel ranks' shards, in the order of the row."""
        if self._share.size == 1:
            return own
        own = own.contiguous()
        shares = [torch.empty_like(own) for _ in range(self._share.size)]
        dist.all_gather(shares, own, group=self._mesh.get_group())
        return torch.cat(shares, dim).index_select(dim, self._order)


@contextlib.contextmanager
def reading_trees(stages: Sequence[nn.Module], share: SequenceShard, cp: DeviceMesh) -> Iterator[None]:
    """Meanwhile each batch must be one row, as `kernels/tree_attention.py` describes it."""
    layers = (each for stage in stages for each in stage.modules() if isinstance(each, Attention | LatentAttention))
    before, backend = {layer: layer.backend for layer in layers}, _TreeBackend(share, cp)
    for layer in before:
        layer.backend = backend
    try:
        yield
    finally:
        for layer, own in before.items():
            layer.backend = own
