"""The norms of a decoder."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan.errors import InputError
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.specs.params import NormSpec


class Norm(Wrappable):
    """Normalises over the last dimension."""

    def __init__(self, spec: NormSpec, width: int, pointwise: Pointwise) -> None:
        super().__init__()
        self.kind, self.eps, self.zero_centered, self.pointwise = spec.kind, spec.eps, spec.zero_centered, pointwise
        self.weight = nn.Parameter(torch.empty(width)) if spec.has_weight else None

    def compute(self, x: Tensor) -> Tensor:
        if self.kind != "rmsnorm":
            return F.layer_norm(x, x.shape[-1:], self.weight, None, self.eps)
        assert self.weight is not None
        if not self.zero_centered:
            return self.pointwise.rms_norm(x, self.weight, self.eps)
        return self.pointwise.rms_norm(_widened(x), self._gain(), self.eps).to(x.dtype)

    def _gain(self) -> Tensor:
        """In bfloat16, 1 + weight would lose most of a small weight."""
        assert self.weight is not None
        return _widened(self.weight) + 1 if self.zero_centered else _widened(self.weight)

    def extra_repr(self) -> str:
        return f"{self.kind}, eps={self.eps}"


class ProjectionNorm(Norm):
    """An RMSNorm over all the heads of a projection. Under tensor parallelism, a rank has only some of them."""

    sum_over_ranks: Callable[[Tensor], Tensor] | None = None

    def __init__(self, spec: NormSpec, width: int, pointwise: Pointwise) -> None:
        super().__init__(spec, width, pointwise)
        self.width = width

    def compute(self, x: Tensor) -> Tensor:
        if self.sum_over_ranks is None:
            return super().compute(x)
        return _SplitRMSNorm.apply(x, self._gain(), self.width, self.eps, self.sum_over_ranks)


def split_projection_norms(module: nn.Module, sum_over_ranks: Callable[[Tensor], Tensor], layers_key: str) -> None:
    """Makes each `ProjectionNorm` in the module sum its squares over the ranks of tensor parallelism.

    `layers_key` is the key of `[parallelism]` that can leave the module whole.
    """
    for norm in module.modules():
        if not isinstance(norm, ProjectionNorm):
            continue
        if norm.kind != "rmsnorm":
            raise InputError(
                f"Tensor parallelism cannot split a {norm.kind} over all heads, only an rmsnorm. Leave its layers out "
                f"of parallelism.{layers_key}, or set parallelism.tensor_parallel_degree = 1."
            )
        norm.sum_over_ranks = sum_over_ranks


class _SplitRMSNorm(torch.autograd.Function):
    """Like a fused norm, it keeps only its input for the backward pass, and no float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, width: int, eps: float, total: Callable[[Tensor], Tensor]) -> Tensor:
        factor = torch.rsqrt(total(_widened(x).square().sum(-1, keepdim=True)) / width + eps)
        ctx.save_for_backward(x, gain, factor)
        ctx.width, ctx.total = width, total
        return (x * factor * gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, factor = ctx.saved_tensors
        normed, grad_normed = x * factor, grad * gain
        along = ctx.total((grad_normed * normed).sum(-1, keepdim=True)) / ctx.width
        grad_x = (grad_normed - normed * along) * factor
        return grad_x.to(x.dtype), (grad * normed).flatten(0, -2).sum(0), None, None, None


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
