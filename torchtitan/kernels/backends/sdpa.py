"""Attention through PyTorch's fused kernels. They take a mask only as a tensor, so it is built in slabs."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.backends import reference
from torchtitan.kernels.backends.reference import Gradients
from torchtitan.kernels.native.attention import empty_gradients, empty_results, register_attention_pair
from torchtitan.kernels.native.library import unit_stride

aten = torch.ops.aten

SLAB_QUERIES = 256


def attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> Tensor:
    if not is_plain(q, k, starts, causal=True):
        return _in_slabs(q, k, v, starts, True)[0]
    if q.is_cuda and q.dtype == torch.float32:
        # CUDA's only fused float32 kernel has no grouped queries, and the fallback holds all the scores.
        k, v = reference.per_query_head(q, k), reference.per_query_head(q, v)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))


def is_plain(q: Tensor, k: Tensor, starts: Tensor | None, causal: bool) -> bool:
    """PyTorch's own causal mask begins at the first key, so it suits only a square."""
    return starts is None and (not causal or q.size(2) == k.size(2))


def _has_cuda_flash(q: Tensor) -> bool:
    return q.dtype in (torch.bfloat16, torch.float16) and q.size(-1) % 8 == 0 and q.size(-1) <= 256


def block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    if is_plain(q, k, starts, causal):
        if q.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu(*unit_stride(q, k, v), 0.0, causal)
        if _has_cuda_flash(q):
            return aten._scaled_dot_product_flash_attention(*unit_stride(q, k, v), 0.0, causal)[:2]
    return _in_slabs(q, k, v, starts, causal)


def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> Gradients:
    if is_plain(q, k, starts, causal):
        tensors = (*unit_stride(grad, q, k, v, out), lse.contiguous())
        if q.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal)
        if _has_cuda_flash(q):
            no_dropout = torch.empty(2, dtype=torch.uint64, device=q.device)
            return aten._scaled_dot_product_flash_attention_backward(
                *tensors, None, None, q.size(2), k.size(2), 0.0, causal, no_dropout, no_dropout[0]
            )
    return _in_slabs_backward(grad, q, k, v, out, lse, starts, causal)


def _slabs(q: Tensor, k: Tensor, starts: Tensor | None, causal: bool) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yields some queries, the run of keys that any of them sees, and their starts within that run."""
    queries, keys = q.size(2), k.size(2)
    tops = range(0, queries, SLAB_QUERIES)
    if starts is not None:  # on a GPU this waits for the device, once for all the slabs
        earliest = torch.stack([slab.min() for slab in starts.split(SLAB_QUERIES, dim=1)]).tolist()
    for index, top in enumerate(tops):
        rows = slice(top, min(top + SLAB_QUERIES, queries))
        stop = rows.stop + keys - queries if causal else keys
        if starts is None:
            yield rows, slice(stop), None
        else:
            first = max(0, min(earliest[index], stop - 1))
            yield rows, slice(first, stop), starts[:, rows] - first


def _bias(hidden: Tensor, q: Tensor) -> Tensor:
    return q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


@torch.library.custom_op("torchtitan::attention_in_slabs", mutates_args=())
def _in_slabs(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(q, k, v)
    for rows, keys, first in _slabs(q, k, starts, causal):
        qkv = unit_stride(q[:, :, rows], k[:, :, keys], v[:, :, keys])
        if q.is_cpu:
            hidden = reference.hidden_keys(qkv[0], qkv[1], first, causal)
            part, part_lse = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, attn_mask=_bias(hidden, q))
            # The kernel gives a logsumexp of 0 to a query that sees nothing.
            out[:, :, rows], lse[:, :, rows] = part, part_lse.masked_fill(hidden.all(-1), -torch.inf)
        else:
            out[:, :, rows], lse[:, :, rows] = reference.block(qkv[0], qkv[1], qkv[2], first, causal)
    return out, lse


@torch.library.custom_op("torchtitan::attention_in_slabs_backward", mutates_args=())
def _in_slabs_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = empty_gradients(grad, q, k, v)
    sum_k, sum_v = (torch.zeros_like(x, dtype=lse.dtype) for x in (grad_k, grad_v))
    lse = lse.masked_fill(lse == -torch.inf, 0)
    for rows, keys, first in _slabs(q, k, starts, causal):
        g, qs, ks, vs, o = unit_stride(grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows])
        tensors = g, qs, ks, vs, o, lse[:, :, rows].contiguous()
        if q.is_cpu:
            bias = _bias(reference.hidden_keys(qs, ks, first, causal), q)
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, False, attn_mask=bias)
        else:
            parts = reference.block_backward(*tensors, first, causal)
        grad_q[:, :, rows] = parts[0]
        sum_k[:, :, keys] += parts[1]
        sum_v[:, :, keys] += parts[2]
    return grad_q, sum_k.to(k.dtype), sum_v.to(v.dtype)


register_attention_pair(_in_slabs, _in_slabs_backward)
