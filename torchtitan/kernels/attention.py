"""Causal, grouped-query attention: the interface of a back end, and their registry.

Queries are [batch, heads, queries, head_dim]; keys and values [batch, kv_heads, keys, head_dim]. In latent attention
the values, and so the output, have a size of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.errors import InputError
from torchtitan.kernels.backends import cudnn, flex, native, padding, reference, sdpa
from torchtitan.kernels.backends.reference import Gradients
from torchtitan.kernels.options import ATTENTION_NAMES, PLUGGED_IN, WITH_MASKS, check_attention
from torchtitan.kernels.sinks import as_first_key, attend_with_sinks


@dataclass(frozen=True)
class BlockKernels:
    """One block of a larger attention, outside autograd, for context parallelism."""

    # (q, k, v, starts, causal) -> (output, logsumexp [batch, heads, queries]), or 0 and -inf where no key is seen
    forward: Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], tuple[Tensor, Tensor]]
    # (grad, q, k, v, output, logsumexp, starts, causal) -> gradients; output and logsumexp are the whole attention's
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, bool], Gradients]


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    # (q, k, v, starts) -> output, where `starts` [batch, queries] is the first key that each query sees
    function: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    with_sinks: Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], Tensor]  # the same, and then sinks [heads]
    blocks: BlockKernels | None = None
    document_masking: bool = False
    for_windows: "AttentionBackend | None" = None  # if another is faster under a mask, or this one takes none
    length_multiple: int = 1  # a length that it does not divide goes to `for_other_lengths`
    for_other_lengths: "AttentionBackend | None" = None

    def padded(self) -> "AttentionBackend":
        """Returns this back end with padded heads, for kernels that need the values to be as wide as the keys."""
        blocks = self.blocks
        if blocks:
            blocks = BlockKernels(
                partial(padding.block, blocks.forward), partial(padding.block_backward, blocks.backward)
            )
        function, with_sinks = partial(padding.attend, self.function), partial(padding.attend, self.with_sinks)
        return replace(self, function=function, with_sinks=with_sinks, blocks=blocks)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`positions` [batch or 1, queries] count from each document's first token. A query sees `window` keys."""
        backend, window = self.for_length(k.size(2), window)
        starts = None
        if self.document_masking or window:
            indices = torch.arange(k.size(2) - q.size(2), k.size(2), device=q.device)
            starts = self.starts(indices, positions, window).expand(q.size(0), -1)
        return backend.function(q, k, v, starts) if sinks is None else backend.with_sinks(q, k, v, starts, sinks)

    def for_length(self, keys: int, window: int | None, chunks: int = 1) -> tuple["AttentionBackend", int | None]:
        """Returns the back end for so many keys in so many chunks, and the window unless it hides nothing."""
        if window is None or window >= keys:
            if self.for_other_lengths and keys % (chunks * self.length_multiple):
                return self.for_other_lengths, None
            return self, None
        backend = self.for_windows or self
        if backend.name not in WITH_MASKS:  # only now does it show that a plugin's module has a window
            check_attention(backend.name, masked=False, context_parallel=False, windowed=True)
        return backend, window

    def starts(self, indices: Tensor, positions: Tensor | None, window: int | None) -> Tensor:
        """Returns the first key that each of the tokens at `indices` sees, as [batch or 1, queries]."""
        starts = document_starts(indices, positions) if self.document_masking else torch.zeros_like(indices)[None]
        return torch.maximum(starts, indices - (window - 1)) if window else starts


def document_starts(indices: Tensor, positions: Tensor | None) -> Tensor:
    """Returns the index in the whole sequence at which each token's document begins."""
    if positions is None:
        raise InputError(
            "data.document_masking needs a model that calls attend(q, k, v, positions), and this family passes no "
            "positions. Pass them, or set it to false."
        )
    return indices - positions


def _fused(name: str, module: ModuleType) -> AttentionBackend:
    sunk = partial(attend_with_sinks, module.block, module.block_backward, True)
    return AttentionBackend(name, module.attend, sunk, BlockKernels(module.block, module.block_backward))


BACKENDS = {
    backend.name: backend
    for backend in (
        _fused("native", native).padded(),
        _fused("sdpa", sdpa).padded(),
        _fused("cudnn", cudnn),
        _fused("flex", flex),
        replace(_fused("reference", reference), with_sinks=reference.attend),
    )
}


def register_attention(name: str, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Adds a back end that `model.attention` can choose. Registering a name again replaces it, except a built-in one.

    `attend(q, k, v)` is causal and differentiable. It gets q [batch, heads, seq, head_dim] and k and v
    [batch, kv_heads, seq, head_dim], after RoPE, and returns a tensor shaped as q. Latent attention's heads are padded
    to one size for it. Sinks reach it as one more token, at the start, and eight more channels in each head.
    A job that asks such a back end for document masking, a sliding window or context parallelism is refused.
    """
    name = name.lower()
    if name in ATTENTION_NAMES:
        raise ValueError(f"{name} is a built-in back end. Register yours under another name.")

    def with_sinks(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, sinks: Tensor) -> Tensor:
        queries, keys, values = as_first_key(q, k, v, sinks)
        return attend(F.pad(queries, (0, 0, 1, 0)), keys, values)[:, :, 1:, : v.size(-1)]

    PLUGGED_IN.add(name)
    BACKENDS[name] = AttentionBackend(name, lambda q, k, v, starts: attend(q, k, v), with_sinks).padded()
