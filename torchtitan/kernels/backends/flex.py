"""Attention through FlexAttention, which skips the blocks that a document mask or a window hides."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels import compat
from torchtitan.kernels.backends.reference import Gradients
from torchtitan.kernels.native.attention import as_heads, register_attention_pair

BLOCK = 128


def _padded(starts: Tensor, keys: int) -> Tensor:
    """The kernel reads whole blocks. The padding's queries see no key, so a last, short block is never a full one."""
    return F.pad(starts, (0, -starts.size(1) % BLOCK), value=keys + BLOCK)


def _sees(offset: int, batch: Tensor, query: Tensor, key: Tensor, padded: Tensor) -> Tensor:
    return (key <= query + offset) & (key >= padded[batch, query])


def _offset(queries: int, keys: int, causal: bool) -> int:
    """Query i sees no key after i + offset."""
    return keys - queries if causal else keys


def block_mask(starts: Tensor, keys: int | None = None, causal: bool = True) -> Any:
    """Builds the mask from each block's first and last start. PyTorch would evaluate every pair of positions."""
    from torch.nn.attention.flex_attention import BlockMask

    queries = starts.size(1)
    keys = queries if keys is None else keys
    padded, offset = _padded(starts, keys), _offset(queries, keys, causal)
    by_block = padded.unflatten(1, (-1, BLOCK))[:, None]
    columns = torch.arange(-(-keys // BLOCK), device=starts.device)
    # The last key that each block's first query sees.
    reach = torch.arange(0, queries, BLOCK, device=starts.device)[:, None] + offset
    # A row's blocks are one run, with the full ones as a run inside it. Sorting them would take minutes to compile.
    first = by_block.amin(-1, keepdim=True).clamp(min=0) // BLOCK
    first_full = (by_block.amax(-1, keepdim=True).clamp(min=0) + BLOCK - 1) // BLOCK
    touched = ((reach + BLOCK - 1).clamp(max=keys - 1) // BLOCK + 1 - first).clamp(min=0)
    full = ((reach + 1).clamp(max=keys) // BLOCK - first_full).clamp(min=0)
    partial = first + columns + full * (first + columns >= first_full)

    def listed(count: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        return count[..., 0].int(), indices.clamp(max=len(columns) - 1).int()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _sees(offset, batch, query, key, padded)

    lists = *listed(touched - full, partial), *listed(full, first_full + columns)
    return BlockMask.from_kv_blocks(*lists, BLOCK, sees, (queries, keys))


def _or_zeros(starts: Tensor | None, q: Tensor) -> Tensor:
    return q.new_zeros(q.size(0), q.size(2), dtype=torch.int64) if starts is None else starts


def _attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    mask = block_mask(_or_zeros(starts, q), k.size(2))
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=q.size(1) != k.size(1))


def _block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    mask = block_mask(_or_zeros(starts, q), k.size(2), causal)
    grouped = q.size(1) != k.size(1)
    out, more = flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped, return_aux=AuxRequest(lse=True))
    assert more.lse is not None
    return out, more.lse


def _block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> Gradients:
    starts, keys = _or_zeros(starts, q), k.size(2)
    offset, mask = _offset(q.size(2), keys, causal), block_mask(starts, keys, causal)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor, padded: Tensor) -> Tensor:
        return _sees(offset, batch, query, key, padded)

    return compat.flex_attention_backward(grad, q, k, v, out, lse, mask, sees, _padded(starts, keys))


def attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> Tensor:
    """Only the compiler makes a fused kernel of it."""
    return (_attend if torch.compiler.is_compiling() else compat.compiled_kernel(_attend))(q, k, v, starts)


def block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():
        return _operator(q, k, v, starts, causal)
    # FlexAttention is told that no gradient is wanted, since `block_backward` computes them.
    return compat.compiled_kernel(_block)(q.detach(), k.detach(), v.detach(), starts, causal)


def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> Gradients:
    if torch.compiler.is_compiling():
        return _operator_backward(grad, q, k, v, out, lse, starts, causal)
    tensors = (tensor.detach() for tensor in (grad, q, k, v, out, compat.as_flex_logsumexp(lse)))
    return compat.compiled_kernel(_block_backward, opaque=True)(*tensors, starts, causal)


# Dynamo cannot read a call of the backward kernel alone, so a compiled block sees the two kernels as operators.
@torch.library.custom_op("torchtitan::flex_block", mutates_args=())
def _operator(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse = block(q, k, v, starts, causal)
    return as_heads(out), lse.contiguous()


@torch.library.custom_op("torchtitan::flex_block_backward", mutates_args=())
def _operator_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = block_backward(grad, q, k, v, out, lse, starts, causal)
    return as_heads(grad_q), as_heads(grad_k), as_heads(grad_v)


register_attention_pair(_operator, _operator_backward)
