"""Attention over prefix trees, in which sequences that begin alike hold that beginning once. Forward only.

A row lists its trees depth first, and a token's position is its depth. So the positions alone give the trees' shape:
0 1 2 3 2 3 0 1 is two continuations of one context of two tokens, and then another sequence.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.backends.cudnn import without_cudnn
from torchtitan.kernels.sinks import as_first_key

# Queries at once. Each slab reads its own keys and the ancestors of its first query, however long the row is.
_SLAB = {"cpu": 64, "cuda": 512}


def subtree_ends(positions: Sequence[int]) -> list[int]:
    """Returns for each token the index after that of its last descendant."""
    ends = [len(positions)] * len(positions)
    path: list[int] = []
    for index, depth in enumerate(positions):
        while len(path) > depth:
            ends[path.pop()] = index
        path.append(index)
    return ends


class TreeAttention:
    """The attention of one row in all layers, in which a token sees itself and its ancestors."""

    def __init__(self, positions: Tensor, queries: Tensor) -> None:
        """`positions` [keys] are the whole row's. `queries`, on the host, are the indices of this rank's tokens."""
        device, ends = positions.device, torch.tensor(subtree_ends(positions.tolist()))
        self._positions, self._ends, self._size = positions, ends.to(device), _SLAB[device.type]
        self._slabs: list[tuple[Tensor, Tensor, slice | None]] = []
        for slab in queries.split(self._size):
            keys = (ends[: int(slab.max()) + 1] > slab.min()).nonzero()[:, 0]
            first, stop = int(keys[0]), int(keys[-1]) + 1
            # A long text's keys are one run, and need no copy.
            run = slice(first, stop) if stop - first == len(keys) else None
            self._slabs.append((slab.to(device), keys.to(device), run))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """q is [1, heads, queries, head_dim], and k and v are [1, kv_heads, keys, head_dim]."""
        group = q.size(1) // k.size(1)
        k, v, parts = k.transpose(1, 2), v.transpose(1, 2), []
        for part, (queries, keys, run) in zip(q.split(self._size, dim=2), self._slabs, strict=True):
            sees = (keys <= queries[:, None]) & (queries[:, None] < self._ends[keys])
            if window:
                sees &= self._positions[queries, None] - self._positions[keys] < window
            seen_k, seen_v = ((x[:, run] if run else x.index_select(1, keys)).transpose(1, 2) for x in (k, v))
            if sinks is not None:
                part, seen_k, seen_v = as_first_key(part, seen_k, seen_v, sinks)
                sees = F.pad(sees, (1, 0), value=True)
            # The heads of a group count as so many queries of one head, which reads its keys once for all of them.
            grouped = part.unflatten(1, (-1, group)).flatten(2, 3)
            with without_cudnn(q.device):
                heads = F.scaled_dot_product_attention(grouped, seen_k, seen_v, sees.repeat(group, 1))
            parts.append(heads.reshape(part.shape)[..., : q.size(-1)].transpose(1, 2))
        return torch.cat(parts, dim=1).transpose(1, 2)
