"""RMSNorm, RoPE, SwiGLU and GeGLU: in one pass each on a CPU, or else as PyTorch computes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.native import rows
from torchtitan.kernels.native.library import DTYPES


@dataclass(frozen=True)
class Pointwise:
    use_native: bool = False

    def is_native(self, x: Tensor) -> bool:
        return self.use_native and x.dtype in DTYPES

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps) if self.is_native(x) else F.rms_norm(x, weight.shape, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return rows.swiglu(gate, up) if self.is_native(gate) else F.silu(gate) * up

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """With GELU's tanh approximation."""
        return rows.geglu(gate, up) if self.is_native(gate) else F.gelu(gate, approximate="tanh") * up

    def gated(self, activation: str) -> Callable[[Tensor, Tensor], Tensor]:
        return {"silu": self.swiglu, "gelu_tanh": self.geglu}[activation]

    def weighted_gate(self, activation: str, gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
        """Each row of the gate's result times its weight in [rows, 1]. Outside autograd, as is the next method."""
        if self.is_native(gate) and len(gate):
            return rows.weighted_gate(activation != "silu", gate, up, weights)
        return Pointwise().gated(activation)(gate, up).mul_(weights)

    def weighted_gate_backward(
        self, activation: str, grad: Tensor, gate: Tensor, up: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """That result again, and the gradients of the gate, of `up` and of the weights. It may overwrite `grad`."""
        if self.is_native(gate) and len(gate):
            return rows.weighted_gate_backward(activation != "silu", grad, gate, up, weights)
        opened = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        hidden = opened * up
        grad_weights = (grad * hidden).sum(-1, keepdim=True, dtype=weights.dtype)
        grad_up = opened.mul_(grad.mul_(weights))
        if activation == "silu":
            grad_gate = torch.ops.aten.silu_backward(grad.mul_(up), gate)
        else:
            grad_gate = torch.ops.aten.gelu_backward(grad.mul_(up), gate, approximate="tanh")
        return hidden.mul_(weights), grad_gate, grad_up, grad_weights

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        """x [batch, seq, heads, head_dim], rotated in float32 over adjacent pairs of channels."""
        if self.is_native(x):
            return rows.rope(x, rotation, False)
        pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # it cannot fuse complex numbers
            (real, imaginary), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
            turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
        else:
            turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
        return turned.flatten(-2).to(x.dtype)
