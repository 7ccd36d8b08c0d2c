"""What the mixers keep of the tokens so far during generation: keys and values by position, or a state of their own.

Prompts are padded on the right, where causal attention never looks, so a layer's own back end reads them. Each new
token then overwrites the padding at its own position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.sinks import drain_grouped


class GenerationCache:
    """Holds each layer's cache, and says where the tokens of the call in progress belong."""

    def __init__(self, capacity: int, prompt_lengths: Tensor) -> None:
        self.capacity = capacity  # in positions
        self.prompt_lengths = prompt_lengths  # [batch]
        self.positions: Tensor | None = None  # [batch], of each row's one new token; None while reading the prompts
        self._shortest = self._longest = 0
        self._visible: dict[int | None, tuple[slice, Tensor | None]] = {}
        self._layers: dict[int, LayerCache] = {}

    def __getitem__(self, layer: int) -> "LayerCache":
        if layer not in self._layers:
            self._layers[layer] = LayerCache(self)
        return self._layers[layer]

    def advance(self, positions: Tensor, shortest: int, longest: int) -> None:
        """The two lengths count the new token. They are known on the host, so that nothing here waits for a GPU."""
        self.positions, self._shortest, self._longest, self._visible = positions, shortest, longest, {}

    def visible(self, window: int | None) -> tuple[slice, Tensor | None]:
        """Returns the keys that some row sees, and their mask [batch, 1, 1, keys] if the rows differ in length."""
        if window not in self._visible:
            assert self.positions is not None
            reach = window or self._longest
            keys, mask = slice(max(0, self._shortest - reach), self._longest), None
            if self._shortest < self._longest:
                age = self.positions[:, None] - torch.arange(keys.start, keys.stop, device=self.positions.device)
                mask = ((age >= 0) & (age < reach))[:, None, None]
            self._visible[window] = keys, mask
        return self._visible[window]


class LayerCache:
    def __init__(self, whole: GenerationCache) -> None:
        self._whole = whole
        self._keys = self._values = self._rows = torch.empty(0)
        self.state: Any = None  # for a mixer that keeps something other than keys and values

    @property
    def lengths(self) -> Tensor:
        """[batch]: how many of each row's tokens in this call are real. The padding after them must change no state."""
        prompts = self._whole.prompt_lengths
        return torch.ones_like(prompts) if self.is_decoding else prompts

    @property
    def is_decoding(self) -> bool:
        return self._whole.positions is not None

    def store(self, k: Tensor, v: Tensor) -> None:
        """Both are [batch, kv_heads, seq, head_dim]."""
        self._keys, self._values = self._stored(self._keys, k), self._stored(self._values, v)

    def store_latent(self, k: Tensor, rank: int) -> None:
        """k [batch, 1, seq, channels] is a latent of `rank` channels, which is the value too, and then a rotary key."""
        self._keys = self._stored(self._keys, k)
        self._values = self._keys[..., :rank]

    def _stored(self, held: Tensor, new: Tensor) -> Tensor:
        batch, kv_heads, length, head_dim = new.shape
        if self._whole.positions is None:
            # Zeros, since a masked NaN would still spread.
            held = new.new_zeros(batch, kv_heads, max(length, self._whole.capacity), head_dim)
            held[:, :, :length] = new
            self._rows = torch.arange(batch, device=new.device)
        else:  # any token after the first is padding, which lets tensor parallelism divide the sequence
            held[self._rows, :, self._whole.positions] = new[:, :, 0]
        return held

    def attend(
        self, q: Tensor, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        seen, mask = self._whole.visible(window)
        # The heads of a group count as so many queries of one head, which reads its keys once for all of them.
        grouped = q[:, :, 0].unflatten(1, (self._keys.size(1), -1))
        keys, values = self._keys[:, :, seen], self._values[:, :, seen]
        heads = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        if sinks is not None:
            heads = drain_grouped(heads, grouped, keys, mask, scale, sinks)
        return heads.flatten(1, 2)[:, :, None].expand(-1, -1, q.size(2), -1)
