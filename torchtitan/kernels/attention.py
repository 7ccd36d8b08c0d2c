"""Causal, grouped-query attention: the interface of a back end, and their registry.

Queries are [batch, heads, queries, head_dim]; keys and values [batch, kv_heads, keys, head_dim]. In latent attention
the values, and so the output, have a size of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchtitan.errors import InputError
from torchtitan.kernels.backends import cudnn, flex, native, padding, reference, sdpa
from torchtitan.kernels.backends.reference import Gradients
from torchtitan.kernels.options import ATTENTION_NAMES, PLUGGED_IN, WITH_MASKS, check_attention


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
        return replace(self, function=partial(padding.attend, self.function), blocks=blocks)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None, window: int | None = None
    ) -> Tensor:
        """`positions` [batch or 1, queries] count from each document's first token. A query sees `window` keys."""
        backend, window = self.for_length(k.size(2), window)
        if not (self.document_masking or window):
            return backend.function(q, k, v, None)
        indices = torch.arange(k.size(2) - q.size(2), k.size(2), device=q.device)
        return backend.function(q, k, v, self.starts(indices, positions, window).expand(q.size(0), -1))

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


BACKENDS = {
    backend.name: backend
    for backend in (
        AttentionBackend("native", native.attend, BlockKernels(native.block, native.block_backward)).padded(),
        AttentionBackend("sdpa", sdpa.attend, BlockKernels(sdpa.block, sdpa.block_backward)).padded(),
        AttentionBackend("cudnn", cudnn.attend, BlockKernels(cudnn.block, cudnn.block_backward)),
        AttentionBackend("flex", flex.attend, BlockKernels(flex.block, flex.block_backward)),
        AttentionBackend("reference", reference.attend, BlockKernels(reference.block, reference.block_backward)),
    )
}


def register_attention(name: str, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Adds a back end that `model.attention` can choose. Registering a name again replaces it, except a built-in one.

    `attend(q, k, v)` is causal and differentiable. It gets q [batch, heads, seq, head_dim] and k and v
    [batch, kv_heads, seq, head_dim], after RoPE, and returns a tensor shaped as q. Latent attention's heads are padded
    to one size for it.
    A job that asks such a back end for document masking, a sliding window or context parallelism is refused.
    """
    name = name.lower()
    if name in ATTENTION_NAMES:
        raise ValueError(f"{name} is a built-in back end. Register yours under another name.")
    PLUGGED_IN.add(name)
    BACKENDS[name] = AttentionBackend(name, lambda q, k, v, starts: attend(q, k, v)).padded()
