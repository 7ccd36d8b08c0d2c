"""Reorders rows between a RoPE that pairs channel i of n with i + n / 2, and ours, which pairs 2i with 2i + 1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.tensors import Box
from torchtitan.models.spec import DecoderSpec, LatentAttentionSpec


class Heads(NamedTuple):
    """A tensor's rows are heads of `size` channels, of which RoPE rotates the last `rotary`."""

    size: int
    rotary: int

    def pair_neighbours(self, rows: Tensor) -> Tensor:
        """`rows` are whole heads."""
        return self._transposed(rows, (2, -1))

    def pair_halves(self, rows: Tensor) -> Tensor:
        return self._transposed(rows, (-1, 2))

    def _transposed(self, rows: Tensor, grid: tuple[int, int]) -> Tensor:
        plain, rotary = torch.arange(self.size).split([self.size - self.rotary, self.rotary])
        order = torch.cat([plain, rotary.view(grid).T.flatten()])
        return rows.unflatten(0, (-1, self.size))[:, order].flatten(0, 1)

    def read_as_neighbours(self, read: Callable[[Box], Tensor], box: Box) -> Tensor:
        """That box in our order, from a tensor that pairs halves."""
        rows, *rest = box
        whole = range(rows.start // self.size * self.size, -(-rows.stop // self.size) * self.size)
        return self.pair_neighbours(read((whole, *rest)))[rows.start - whole.start : rows.stop - whole.start]


def rotated_tensors(spec: DecoderSpec, latent: bool = False) -> dict[str, Heads]:
    """The tensors whose rows RoPE orders. Latent attention's usually pair neighbours, and count only with `latent`."""
    tensors = spec.tensors()
    found = {name: Heads(size, size) for name, tensor in tensors.items() if (size := tensor.head_dim)}
    for index, layer in enumerate(spec.layers):
        if latent and isinstance(attention := layer.attention, LatentAttentionSpec):
            queries, key = attention.head_dim, attention.kv_rank + attention.rope_dim
            sizes = {"wq.weight": queries, "wq_b.weight": queries, "wkv_a.weight": key, "wkv_a.bias": key}
            names = {f"layers.{index}.attention.{name}": size for name, size in sizes.items()}
            found |= {name: Heads(size, attention.rope_dim) for name, size in names.items() if name in tensors}
    return found
