"""RMSNorm, RoPE and the MLP's activations: in one pass each on a CPU, or else as PyTorch computes them."""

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

    def activate(self, activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
        """An activation that is not gated takes no `up`."""
        if self.is_native(gate) and activation.has_native_kernel:
            return rows.swiglu(gate, up) if activation.function == "silu" else rows.geglu(gate, up)
        return _activated(activation, gate, up)

    def weighted_activation(self, activation: Activation, projected: Sequence[Tensor], weights: Tensor) -> Tensor:
        """Activates the gate and any `up`, and scales each row by its weight in [rows, 1]. It is outside autograd."""
        if self._fuses(activation, projected[0]):
            return rows.weighted_gate(activation.function != "silu", *projected, weights)
        return _activated(activation, *projected).mul_(weights)

    def weighted_activation_backward(
        self, activation: Activation, grad: Tensor, projected: Sequence[Tensor], weights: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Returns that result again, the gradients of `projected`, and that of the weights. It may overwrite `grad`."""
        if self._fuses(activation, gate := projected[0]):
            is_gelu = activation.function != "silu"
            hidden, *grads, grad_weights = rows.weighted_gate_backward(is_gelu, grad, *projected, weights)
            return hidden, grads, grad_weights
        up = _prepared_up(activation, projected[1]) if activation.gated else None
        opened = _opened(activation, gate)
        hidden = opened if up is None else opened * up
        grad_weights = (grad * hidden).sum(-1, keepdim=True, dtype=weights.dtype)
        grad.mul_(weights)
        if up is None:
            return hidden.mul_(weights), [_opened_backward(activation, grad, gate)], grad_weights
        grad_up = opened.mul_(grad)
        if activation.limit is not None:
            grad_up.masked_fill_(projected[1].abs() > activation.limit, 0)
        grad_gate = _opened_backward(activation, grad.mul_(up), gate)
        return hidden.mul_(weights), [grad_gate, grad_up], grad_weights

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


def _activated(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    opened = _opened(activation, gate)
    return opened if up is None else opened * _prepared_up(activation, up)


def _prepared_up(activation: Activation, up: Tensor) -> Tensor:
    if activation.limit is not None:
        up = up.clamp(-activation.limit, activation.limit)
    return up + activation.up_offset if activation.up_offset else up


def _opened(activation: Activation, gate: Tensor) -> Tensor:
    if activation.limit is not None:
        gate = gate.clamp(max=activation.limit)
    if activation.function == "gelu_tanh":
        return F.gelu(gate, approximate="tanh")
    if activation.function == "relu2":
        return F.relu(gate).square()
    return F.silu(gate) if activation.alpha == 1 else gate * torch.sigmoid(activation.alpha * gate)


def _opened_backward(activation: Activation, grad: Tensor, gate: Tensor) -> Tensor:
    """Autograd does not run inside an operator, so the derivative of `_opened` is written out."""
    if activation.function == "gelu_tanh":
        grad_gate = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
    elif activation.function == "relu2":
        grad_gate = 2 * F.relu(gate) * grad
    else:
        grad_gate = torch.ops.aten.silu_backward(grad, gate if activation.alpha == 1 else activation.alpha * gate)
    return grad_gate if activation.limit is None else grad_gate.masked_fill_(gate > activation.limit, 0)
