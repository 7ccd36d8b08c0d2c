"""The short convolution before a recurrence, with its SiLU. It keeps only its input for the backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.recurrence import causal_convolution

# Elements of one temporary. A GPU needs large kernels to stay busy; a CPU gains from staying in its cache.
_BLOCK_ELEMENTS = {"cpu": 2**17, "cuda": 2**25}


def convolved_silu(x: Tensor, before: Tensor, weight: Tensor, positions: Tensor, plain: bool = False) -> Tensor:
    """Returns the SiLU of `causal_convolution`, computed in at least float32.

    x is [batch, seq, channels], and `before` [batch, width - 1, channels] has the inputs that precede it. `weight` is
    [channels, width] and `positions` [batch, seq]. With `plain`, it is left to autograd.
    """
    if plain or (x.is_cuda and torch.compiler.is_compiling()):  # the compiler fuses it into one kernel
        extended = torch.cat([before, x], 1).to(torch.promote_types(x.dtype, torch.float32))
        return F.silu(causal_convolution(extended, weight, positions)).to(x.dtype)
    return _forward(x, before, weight, positions)


def _blocks(
    x: Tensor, before: Tensor, weight: Tensor, positions: Tensor
) -> Iterator[tuple[slice, list[Tensor], Tensor, Tensor]]:
    """Yields some tokens at a time: their place, the input of each tap, each tap's mask, and the convolution."""
    (batch, length, channels), reach = x.shape, before.size(1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    taps = weight.T.to(dtype).contiguous().unbind()
    lags = torch.arange(reach, 0, -1, device=x.device)
    masks = (positions >= lags[:, None, None]).to(dtype)[..., None]
    step = max(8 * reach, 1, _BLOCK_ELEMENTS[x.device.type] // (batch * channels))
    for start in range(0, length, step):
        at, size = slice(start, start + step), min(step, length - start)
        extended = (x[:, start - reach : at.stop] if start else torch.cat([before, x[:, at]], 1)).to(dtype)
        own = masks[:, :, at]
        inputs = [extended[:, tap : tap + size] * own[tap] for tap in range(reach)] + [extended[:, reach:]]
        total = inputs[0] * taps[0]
        for shifted, tap in zip(inputs[1:], taps[1:], strict=True):
            total.addcmul_(shifted, tap)
        yield at, inputs, own, total


@torch.library.custom_op("torchtitan::convolved_silu", mutates_args=())
def _forward(x: Tensor, before: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    for at, _, _, total in _blocks(x, before, weight, positions):
        out[:, at] = F.silu(total, inplace=True)
    return out


@torch.library.custom_op("torchtitan::convolved_silu_backward", mutates_args=())
def _backward(
    grad: Tensor, x: Tensor, before: Tensor, weight: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, reach = torch.promote_types(x.dtype, torch.float32), before.size(1)
    taps = weight.T.to(dtype).contiguous()
    grad_extended = x.new_zeros(len(x), reach + x.size(1), x.size(2), dtype=dtype)
    grad_taps = torch.zeros_like(taps)
    for at, inputs, masks, total in _blocks(x, before, weight, positions):
        grad_total = torch.ops.aten.silu_backward(grad[:, at].to(dtype), total)
        for tap, shifted in enumerate(inputs):
            grad_taps[tap] += torch.mul(shifted, grad_total, out=total).sum((0, 1))
            seen = torch.mul(grad_total, masks[tap], out=total) if tap < reach else grad_total
            grad_extended.narrow(1, at.start + tap, total.size(1)).addcmul_(seen, taps[tap])
    parts = grad_extended[:, reach:], grad_extended[:, :reach], grad_taps.T
    grad_x, grad_before, grad_weight = (
        like.new_empty(like.shape).copy_(part) for part, like in zip(parts, (x, before, weight), strict=True)
    )
    return grad_x, grad_before, grad_weight


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_forward.register_fake(lambda x, *_: x.new_empty(x.shape))
_backward.register_fake(lambda grad, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:3]))
_forward.register_autograd(lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors), None), setup_context=_keep_inputs)
