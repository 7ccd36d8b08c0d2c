"""Attention sinks: each query head has a logit that joins its softmax, and has no value.

A sink s scales the ordinary output by sigmoid(logsumexp - s). The backward kernel of ordinary attention, given that
output and the logsumexp that includes s, returns the right gradients. So sinks need no kernel of their own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.backends.reference import Gradients

_CHANNELS = 8  # fused kernels take heads of a multiple of this


def attend_with_sinks(
    forward: Callable[..., tuple[Tensor, Tensor]],
    backward: Callable[..., Gradients],
    last: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    sinks: Tensor,
) -> Tensor:
    """`forward` and `backward` are as in `BlockKernels`, and `last` is their last argument. `sinks` is [heads]."""
    out, lse = _Attention.apply(forward, backward, last, q, k, v, starts, sinks.detach())
    return _SinkGradient.apply(out, lse, sinks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, last: Any, *tensors: Any) -> tuple[Tensor, Tensor]:
        q, k, v, starts, sinks = tensors
        out, lse = forward(q, k, v, starts, last)
        out, lse = _drained(out, lse, sinks), torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
        ctx.kernel, ctx.last = backward, last
        ctx.save_for_backward(q, k, v, out, lse, starts)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.kernel(grad, *ctx.saved_tensors, ctx.last), None, None


class _SinkGradient(torch.autograd.Function):
    """Passes the output on. A pipeline that computes the weights' gradients later runs only this again."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        ctx.save_for_backward(out, lse, sinks)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, sinks = ctx.saved_tensors
        along = (out.to(lse.dtype) * grad).sum(-1)
        return grad, None, -((sinks[:, None] - lse).exp() * along).sum((0, 2)).to(sinks.dtype)


def _drained(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)


def drain_grouped(out: Tensor, q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None, sinks: Tensor) -> Tensor:
    """Applies the sinks to the output for one new token, whose scores are few.

    `out` and q are [batch, kv_heads, heads of a group, channels], and `mask` is true at the keys that a row sees.
    """
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (scale or q.size(-1) ** -0.5)
    lse = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).logsumexp(-1)
    return _drained(out.flatten(1, 2)[:, :, None], lse.flatten(1)[..., None], sinks).view(out.shape)


def as_first_key(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts the sinks before the first key, for a kernel that gives no logsumexp. The heads get more channels.

    The queries carry their sinks in the last channel, which only the new key reads. Its value is zero.
    """
    size = q.size(-1) + _CHANNELS
    carried = (sinks * size**0.5).to(q.dtype)[:, None, None].expand(*q.shape[:-1], 1)
    q = torch.cat([F.pad(q * (size / q.size(-1)) ** 0.5, (0, _CHANNELS - 1)), carried], -1)
    reader = F.pad(k.new_ones(*k.shape[:2], 1, 1), (size - 1, 0))
    return q, torch.cat([reader, F.pad(k, (0, _CHANNELS))], 2), F.pad(v, (0, _CHANNELS, 1, 0))
