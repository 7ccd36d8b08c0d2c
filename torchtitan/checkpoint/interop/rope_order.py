"""Matches rows between a RoPE that pairs channel i of n with i + n / 2, and ours, which pairs 2i with 2i + 1."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan.checkpoint.tensors import Box
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.params import RopeRows


def their_rows(rows: range, heads: RopeRows | None) -> Tensor:
    """Returns the index there of each of those rows of ours. With no `heads`, it is the same."""
    index = torch.arange(rows.start, rows.stop)
    if heads is None:
        return index
    order, first = torch.arange(heads.head_dim), 0 if heads.leading else heads.head_dim - heads.rope_dim
    rotary = order[first : first + heads.rope_dim]
    rotary.copy_(rotary.view(2, -1).T.flatten().clone())
    channels = index % heads.head_dim
    return index - channels + order[channels]


def read_rows(read: Callable[[Box], Tensor], rows: Tensor, columns: Box) -> Tensor:
    """Returns those rows in that order, with one read of the box that spans them."""
    span = range(int(rows.min()), int(rows.max()) + 1)
    return read((span, *columns))[rows - span.start]


def rotated_tensors(spec: DecoderSpec) -> dict[str, RopeRows]:
    """Returns the tensors whose rows other projects usually have in another order."""
    return {name: rows for name, param in spec.tensors().items() if (rows := param.rope_rows) and not rows.interleaved}
