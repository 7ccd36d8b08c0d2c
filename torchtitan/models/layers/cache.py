"""The keys and values of the tokens so far, kept by position."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Cursor:
    """Where the tokens of the call in progress belong. All layers share one."""

    def __init__(self) -> None:
        self.capacity = 0  # positions that a layer must hold
        self.positions: Tensor | None = None  # [batch], of each row's one new token; None while reading the prompts
        self.length = 0  # of the longest row, with that token
        self.visible: Tensor | None = None  # [batch, 1, 1, length]; None if all rows are equally long

    def start(self, capacity: int) -> None:
        self.capacity, self.positions = capacity, None

    def advance(self, positions: Tensor, shortest: int, longest: int) -> None:
        """The two lengths are known on the host, so that nothing here waits for a GPU."""
        self.positions, self.length, self.visible = positions, longest, None
        if shortest < longest:
            self.visible = (torch.arange(longest, device=positions.device) <= positions[:, None])[:, None, None]


class CachedAttend:
    """Stands in for one layer's `attend`.

    Prompts are padded on the right, where causal attention never looks, so the layer's own back end reads them. Each
    new token then overwrites the padding at its own position.
    """

    def __init__(self, attend: Any, cursor: Cursor) -> None:
        self.uncached, self._cursor = attend, cursor
        self._keys = self._values = self._rows = torch.empty(0)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cursor = self._cursor
        batch, kv_heads, length, head_dim = k.shape
        if cursor.positions is None:
            # Zeros, since a masked NaN would still spread.
            self._keys, self._values = k.new_zeros(2, batch, kv_heads, max(length, cursor.capacity), head_dim)
            self._keys[:, :, :length], self._values[:, :, :length] = k, v
            self._rows = torch.arange(batch, device=k.device)
            return self.uncached(q, k, v, *args, **kwargs)
        # Any token after the first is padding, which lets tensor parallelism divide the sequence.
        self._keys[self._rows, :, cursor.positions] = k[:, :, 0]
        self._values[self._rows, :, cursor.positions] = v[:, :, 0]
        # The heads of a group count as so many queries of one head, which reads its keys once for all of them.
        grouped = q[:, :, 0].unflatten(1, (kv_heads, -1))
        keys, values = self._keys[:, :, : cursor.length], self._values[:, :, : cursor.length]
        heads = F.scaled_dot_product_attention(grouped, keys, values, cursor.visible)
        return heads.reshape(batch, -1, 1, head_dim).expand_as(q)
