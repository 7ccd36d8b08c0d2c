"""The operators of `rows.cpp`."""

from typing import Any

import torch
from torch import Tensor

from torchtitan.kernels.native.library import call, require, require_floats, unit_stride

# A norm's weight gradient is summed in parts. Their number follows the shape, not the threads, so that results repeat.
_ROWS_PER_PART = 64


def _operator(function: Any) -> Any:
    return torch.library.custom_op(f"torchtitan::{function.__name__}", function, mutates_args=(), device_types="cpu")


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _rows(operator: str, *tensors: Tensor) -> list[Tensor]:
    require_floats(operator, *tensors)
    first = tensors[0]
    alike = first.ndim > 0 and first.numel() > 0 and all(x.shape == first.shape for x in tensors)
    require(alike, operator, "tensors of one shape, not empty", *tensors)
    return unit_stride(*(x.reshape(-1, x.size(-1)) for x in tensors))


def _gain(x: Tensor, weight: Tensor) -> Tensor:
    require_floats("rms_norm", x, weight)
    require(weight.shape == x.shape[-1:], "rms_norm", "[..., dim] and [dim]", x, weight)
    return weight.contiguous()


@_operator
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = _like(x)
    rows, out_rows = _rows("rms_norm", x, out)
    call("rms_norm", rows, _gain(x, weight), float(eps), out_rows)
    return out


@_operator
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad_x = _like(x)
    *inputs, out_rows = _rows("rms_norm_backward", grad, x, grad_x)
    parts = x.new_zeros(-(-len(out_rows) // _ROWS_PER_PART), x.size(-1), dtype=torch.float32)
    call("rms_norm_backward", *inputs, _gain(x, weight), float(eps), out_rows, parts)
    return grad_x, parts.sum(0).to(weight.dtype)


@_operator
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = _like(gate)
    call("swiglu", *_rows("swiglu", gate, up, out))
    return out


@_operator
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = _like(gate), _like(up)
    call("swiglu_backward", *_rows("swiglu_backward", grad, gate, up, *grads))
    return grads


@_operator
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    out = _like(gate)
    call("geglu", *_rows("geglu", gate, up, out))
    return out


@_operator
def geglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = _like(gate), _like(up)
    call("geglu_backward", *_rows("geglu_backward", grad, gate, up, *grads))
    return grads


def _row_weights(gate: Tensor, weights: Tensor) -> Tensor:
    fits = gate.ndim == 2 and weights.shape == (len(gate), 1) and weights.dtype == torch.float32
    require(fits and weights.is_cpu, "weighted_gate", "a float32 weight for each row", gate, weights)
    return weights


@_operator
def weighted_gate(gelu: bool, gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    out = _like(gate)
    *inputs, out_rows = _rows("weighted_gate", gate, up, out)
    call("weighted_gate", gelu, *inputs, _row_weights(gate, weights), out_rows)
    return out


@_operator
def weighted_gate_backward(
    gelu: bool, grad: Tensor, gate: Tensor, up: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = _like(gate), _like(gate), _like(up), _like(weights)
    inputs = _rows("weighted_gate_backward", grad, gate, up)
    call("weighted_gate_backward", gelu, *inputs, _row_weights(gate, weights), *results)
    return results


@_operator
def rope(x: Tensor, rotation: Tensor, inverse: bool) -> Tensor:
    """x is [batch, seq, heads, dim], and the cosines and sines are [batch or 1, seq, 1, dim / 2, 2]."""
    require_floats("rope", x)
    fits = x.ndim == 4 and rotation.shape[1:] == (x.size(1), 1, x.size(3) / 2, 2) and len(rotation) in (1, len(x))
    require(fits and rotation.dtype == torch.float32, "rope", "a float32 rotation that suits x", x, rotation)
    out = _like(x)
    call("rope", *unit_stride(x, rotation.flatten(2).expand(len(x), -1, -1)), inverse, out)
    return out


def _per_row(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.size(0), dtype=torch.float32)


@_operator
def logsumexp(logits: Tensor) -> Tensor:
    require_floats("logsumexp", logits)
    require(logits.ndim == 2, "logsumexp", "a matrix", logits)
    out = _per_row(logits)
    call("logsumexp", *unit_stride(logits), out)
    return out


@torch.library.custom_op("torchtitan::softmax_gradient", mutates_args=("logits",), device_types="cpu")
def softmax_gradient(logits: Tensor, log_total: Tensor, columns: Tensor, factors: Tensor | None = None) -> None:
    """Overwrites the logits with factors * exp(logits - log_total), less one in each row's column if it has one."""
    require_floats("softmax_gradient", logits)
    factors = torch.ones_like(log_total) if factors is None else factors
    fits = logits.is_contiguous() and log_total.shape == columns.shape == factors.shape == logits.shape[:-1]
    rule = "a contiguous matrix, with a float32, an int64 and a float32 for each row"
    typed = (log_total.dtype, columns.dtype, factors.dtype) == (torch.float32, torch.int64, torch.float32)
    require(logits.ndim == 2 and fits and typed, "softmax_gradient", rule, logits, log_total, columns)
    call("softmax_gradient", logits, log_total, columns, factors)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.rest = inputs[2:]


def _keep_rotation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.inverse = inputs[2]


for _forward in (rms_norm, swiglu, geglu, rope):
    _forward.register_fake(_like)
for _backward in (rms_norm_backward, swiglu_backward, geglu_backward):
    _backward.register_fake(lambda grad, first, second, *_: (_like(first), _like(second)))
weighted_gate.register_fake(lambda gelu, gate, *_: _like(gate))
weighted_gate_backward.register_fake(lambda gelu, *tensors: tuple(map(_like, tensors)))
logsumexp.register_fake(_per_row)
rms_norm.register_autograd(
    lambda ctx, grad: (*rms_norm_backward(grad, *ctx.saved_tensors, *ctx.rest), None), setup_context=_keep_inputs
)
swiglu.register_autograd(lambda ctx, grad: swiglu_backward(grad, *ctx.saved_tensors), setup_context=_keep_inputs)
geglu.register_autograd(lambda ctx, grad: geglu_backward(grad, *ctx.saved_tensors), setup_context=_keep_inputs)
rope.register_autograd(
    lambda ctx, grad: (rope(grad, *ctx.saved_tensors, not ctx.inverse), None, None), setup_context=_keep_rotation
)
