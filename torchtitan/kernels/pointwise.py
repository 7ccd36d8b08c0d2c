"""RMSNorm, RoPE, SwiGLU and GeGLU: in one pass each on a CPU, or else as PyTorch computes them."""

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
