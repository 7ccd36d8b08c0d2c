"""The trainer's kernels, with those changed that do not suit one token at a time."""

import dataclasses

from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.native.thin import thin_linear
from torchtitan.kernels.pointwise import Pointwise

# Up to this many rows a matmul is bound by reading its weights, and libraries lose time rearranging them.
_FEW_ROWS = 16


class _ThinMatmul(Matmul):
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return thin_linear(x, weight) if x.numel() <= _FEW_ROWS * x.size(-1) else super().linear(x, weight)


def for_decoding(kernels: Kernels) -> Kernels:
    if not kernels.pointwise.use_native:
        return kernels
    # On a single row, calling a native norm or RoPE costs more than PyTorch takes to compute it.
    matmul = _ThinMatmul(**vars(kernels.matmul) | {"fuse": False})
    return dataclasses.replace(kernels, matmul=matmul, pointwise=Pointwise())
