"""The operators of `attention.cpp`. Query i sees the keys from `starts[batch, i]`, or 0, to i + `offset`."""

from typing import Any

import torch
from torch import Tensor

from torchtitan.kernels.native.library import call, require, require_floats, unit_stride

_MAX_LENGTH = 2**31 - 2**10  # the kernel compares indices in 32 bits


def _check(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, offset: int) -> None:
    require_floats("attention", q, k, v)
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and (len(q), q.size(3)) == (len(k), k.size(3))
    require(fits, "attention", "[batch, heads, queries, dim], and [batch, kv_heads, keys, dim] twice", q, k, v)
    require(q.numel() > 0 and k.numel() > 0, "attention", "no empty tensor", q, k)
    require(q.size(1) % k.size(1) == 0, "attention", "key-value heads that divide the heads", q, k)
    require(max(q.size(2), k.size(2), abs(offset)) < _MAX_LENGTH, "attention", "lengths and an offset below 2^31", q, k)
    if starts is not None:
        fits = starts.is_cpu and starts.dtype == torch.int64 and starts.shape == (len(q), q.size(2))
        require(fits, "attention", "starts [batch, queries] of int64", q, starts)


def like_heads(x: Tensor) -> Tensor:
    """Returns an empty tensor like x, laid out as [batch, seq, heads, dim] for the projections on either side."""
    return x.new_empty(x.size(0), x.size(2), x.size(1), x.size(3)).transpose(1, 2)


def as_heads(x: Tensor) -> Tensor:
    """Returns x in the layout of `like_heads`, and copies it only if it has another."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = q.new_empty(q.size(0), q.size(2), q.size(1), v.size(3)).transpose(1, 2)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


def empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return like_heads(q), like_heads(k), like_heads(v)


@torch.library.custom_op("torchtitan::attention", mutates_args=(), device_types="cpu")
def attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, offset: int) -> tuple[Tensor, Tensor]:
    """Returns the output and its logsumexp, which takes no gradient. A query that sees no key gets zeros and -inf."""
    _check(q, k, v, starts, offset)
    out, lse = empty_results(q, k, v)
    call("attention", *unit_stride(q, k, v), starts, offset, out, lse)
    return out, lse


@torch.library.custom_op("torchtitan::attention_backward", mutates_args=(), device_types="cpu")
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, offset: int
) -> tuple[Tensor, Tensor, Tensor]:
    _check(q, k, v, starts, offset)
    require_floats("attention_backward", q, grad, out)
    fits = grad.shape == out.shape == q.shape and lse.shape == q.shape[:-1] and lse.dtype == torch.float32
    require(fits, "attention_backward", "a gradient, output and float32 logsumexp that suit q", grad, out, lse, q)
    grads = empty_gradients(grad, q, k, v)
    call("attention_backward", *unit_stride(grad, q, k, v, out), lse, starts, offset, *grads)
    return grads


def register_attention_pair(forward: Any, backward: Any) -> None:
    """Tells autograd and the compiler about two operators with the signatures of those above."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, starts, ctx.last = inputs
        ctx.save_for_backward(q, k, v, *output, starts)
        ctx.mark_non_differentiable(output[1])

    def gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(grad, *ctx.saved_tensors, ctx.last), None, None

    forward.register_fake(empty_results)
    backward.register_fake(empty_gradients)
    forward.register_autograd(gradients, setup_context=keep)


register_attention_pair(attention, attention_backward)
