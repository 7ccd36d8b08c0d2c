"""Reorders rows between a RoPE that pairs channel i of n with i + n / 2, and ours, which pairs 2i with 2i + 1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.tensors import Box
from torchtitan.models.specs.decoder import DecoderSpec


class RotaryHeads(NamedTuple):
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
        """Reads that box in our order, from a tensor that pairs halves."""
        rows, *rest = box
        whole = range(rows.start // self.size * self.size, -(-rows.stop // self.size) * self.size)
        return self.pair_neighbours(read((whole, *rest)))[rows.start - whole.start : rows.stop - whole.start]


def rotated_tensors(spec: DecoderSpec, latent: bool = False) -> dict[str, RotaryHeads]:
    """Returns the tensors whose rows must be reordered. Those that usually pair neighbours count only with `latent`."""
    return {
        name: RotaryHeads(rows.head_dim, rows.rope_dim)
        for name, param in spec.tensors().items()
        if (rows := param.rope_rows) and (latent or not rows.interleaved)
    }
