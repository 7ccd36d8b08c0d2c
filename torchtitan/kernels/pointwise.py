"""RMSNorm, RoPE and the MLP's activations: in one pass each on a CPU, or else as PyTorch computes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.native import rows
from torchtitan.kernels.native.library import DTYPES
from torchtitan.kernels.options import Activation


@dataclass(frozen=True)
class Pointwise:
    use_native: bool = False
    real_rotation: bool = False  # a CPU rounds a complex product otherwise at the end of each thread's share

    def is_native(self, x: Tensor) -> bool:
        return self.use_native and x.dtype in DTYPES

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps) if self.is_native(x) else F.rms_norm(x, weight.shape, weight, eps)

    def activate(self, activation: Activation, *projected: Tensor) -> Tensor:
        """Activates the gate, and `up` if the activation is gated."""
        gate, *up = _prepared(activation, projected)
        if self.is_native(gate) and activation.has_native_kernel:
            hidden = rows.swiglu(gate, *up) if activation.function == "silu" else rows.geglu(gate, *up)
        else:
            hidden = _activated(activation, gate, *up)
        return _over_alpha(activation, hidden)

    def weighted_activation(self, activation: Activation, projected: Sequence[Tensor], weights: Tensor) -> Tensor:
        """Activates the gate and any `up`, and scales each row by its weight in [rows, 1]. It is outside autograd."""
        prepared, weights = _prepared(activation, projected), _over_alpha(activation, weights)
        if self._fuses(activation, prepared[0]):
            return rows.weighted_gate(activation.function != "silu", *prepared, weights)
        return _activated(activation, *prepared).mul_(weights)

    def weighted_activation_backward(
        self, activation: Activation, grad: Tensor, projected: Sequence[Tensor], weights: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Returns that result again, the gradients of `projected`, and that of the weights. It may overwrite `grad`."""
        prepared, weights = _prepared(activation, projected), _over_alpha(activation, weights)
        if self._fuses(activation, prepared[0]):
            is_gelu = activation.function != "silu"
            hidden, *grads, grad_weights = rows.weighted_gate_backward(is_gelu, grad, *prepared, weights)
        else:
            hidden, *grads, grad_weights = _weighted_backward(activation, grad, weights, *prepared)
        _prepared_backward_(activation, grads, projected)
        return hidden, grads, _over_alpha(activation, grad_weights)

    def _fuses(self, activation: Activation, gate: Tensor) -> bool:
        return self.is_native(gate) and activation.has_native_kernel and len(gate) > 0

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Rotates x [batch, seq, heads, head_dim] in float32, over adjacent pairs of channels."""
        if self.is_native(x):
            return rows.rope(x, rotation, False)
        pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
        if self.real_rotation or torch.compiler.is_compiling():  # the compiler cannot fuse complex numbers
            (real, imaginary), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
            turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
        else:
            turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
        return turned.flatten(-2).to(x.dtype)


def _prepared(activation: Activation, projected: Sequence[Tensor]) -> list[Tensor]:
    """Applies the limit, alpha and offset, so that the kernels of the plain activations serve all the others.

    x * sigmoid(alpha * x) is silu(alpha * x) / alpha, and `_over_alpha` does that division.
    """
    (gate, *up), limit = projected, activation.limit
    if limit is not None:
        gate, up = gate.clamp(max=limit), [each.clamp(-limit, limit) for each in up]
    if activation.alpha != 1:
        gate = gate * activation.alpha
    if activation.up_offset:
        up = [each + activation.up_offset for each in up]
    return [gate, *up]


def _prepared_backward_(activation: Activation, grads: Sequence[Tensor], projected: Sequence[Tensor]) -> None:
    if activation.alpha != 1:
        grads[0].mul_(activation.alpha)
    if (limit := activation.limit) is not None:
        # This operator masks in one pass. Unlike a clamp's gradient, it also masks the bound, so that is one step out.
        beyond = limit + torch.finfo(grads[0].dtype).eps * 2 ** math.floor(math.log2(limit))
        for grad, x, lowest in zip(grads, projected, (-math.inf, -beyond), strict=False):
            torch.ops.aten.hardtanh_backward(grad, x, lowest, beyond, grad_input=grad)


def _over_alpha(activation: Activation, x: Tensor) -> Tensor:
    return x if activation.alpha == 1 else x * (1 / activation.alpha)


def _activated(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    opened = _opened(activation, gate)
    return opened if up is None else opened * up


def _weighted_backward(
    activation: Activation, grad: Tensor, weights: Tensor, gate: Tensor, up: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Returns what the native `weighted_gate_backward` does, and overwrites `grad`."""
    opened = _opened(activation, gate)
    hidden = opened if up is None else opened * up
    grad_weights = (grad * hidden).sum(-1, keepdim=True, dtype=weights.dtype)
    grad.mul_(weights)
    if up is None:
        return hidden.mul_(weights), _opened_backward(activation, grad, gate), grad_weights
    grad_up = opened.mul_(grad)
    return hidden.mul_(weights), _opened_backward(activation, grad.mul_(up), gate), grad_up, grad_weights


def _opened(activation: Activation, gate: Tensor) -> Tensor:
    if activation.function == "gelu_tanh":
        return F.gelu(gate, approximate="tanh")
    return F.relu(gate).square() if activation.function == "relu2" else F.silu(gate)


def _opened_backward(activation: Activation, grad: Tensor, gate: Tensor) -> Tensor:
    """Autograd does not run inside an operator, so the derivative of `_opened` is written out."""
    if activation.function == "gelu_tanh":
        return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    return 2 * F.relu(gate) * grad if activation.function == "relu2" else torch.ops.aten.silu_backward(grad, gate)
