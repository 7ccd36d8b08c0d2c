"""A matmul as two steps, a cast of each operand and the multiplication, so that a collective can come between them.

torchao's linear does both in one call. `Float8Precision` follows its tensorwise and rowwise recipes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.kernels import compat

Reduction = Callable[[Tensor], Tensor]
_LEAST_AMAX = 1e-12


class Operand(NamedTuple):
    """The matrix `data * scale`. The scale is a scalar, [rows, 1] or [1, columns]."""

    data: Tensor
    scale: Tensor | None = None

    def transposed(self) -> "Operand":
        return Operand(self.data.T, self.scale.T if self.scale is not None and self.scale.ndim else self.scale)


@dataclass(frozen=True)
class Precision:
    """Multiplies in the operands' own dtype. Everywhere, `dim` is the dimension that the matmul sums over."""

    rowwise: bool = False

    def cast(self, x: Tensor, dim: int, gradient: bool = False, largest: Reduction | None = None) -> Operand:
        """`largest` takes the maximum over the ranks that must share the scale."""
        return Operand(x)

    def cast_again(self, x: Operand, dim: int, gradient: bool = False) -> Operand:
        """Casts an operand for a matmul that sums over its other dimension."""
        return x

    def join(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], largest: Reduction | None
    ) -> tuple[Operand, Operand]:
        """Returns the operands of one matmul that equals the sum of each gradient times its weight."""
        joined = torch.cat(list(grads), dim=1), torch.cat(list(weights))
        return self.cast(joined[0], 1, gradient=True, largest=largest), self.cast(joined[1], 0, largest=largest)

    def matmul(self, left: Operand, right: Operand, dtype: torch.dtype, forward: bool = False) -> Tensor:
        return left.data @ right.data


@dataclass(frozen=True)
class Float8Precision(Precision):
    emulate: bool = False

    def cast(self, x: Tensor, dim: int, gradient: bool = False, largest: Reduction | None = None) -> Operand:
        if gathered := compat.float8_parts(x):  # FSDP has cast it
            return Operand(*gathered)
        dtype = torch.float8_e5m2 if gradient and not self.rowwise else torch.float8_e4m3fn
        limit = torch.finfo(dtype).max
        amax = (x.abs().amax(dim, keepdim=True) if self.rowwise else x.abs().max()).float()
        factor = (limit / (largest(amax) if largest else amax).double().clamp(min=_LEAST_AMAX)).float()
        if self.rowwise:
            factor = factor.log2().floor().exp2()
        return Operand((x.float() * factor).clamp(-limit, limit).to(dtype), factor.reciprocal())

    def cast_again(self, x: Operand, dim: int, gradient: bool = False) -> Operand:
        # Rowwise scales are powers of two, so this rounds again only values that one of the two casts makes subnormal.
        return self.cast(_values(x), dim, gradient) if self.rowwise else x

    def join(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], largest: Reduction | None
    ) -> tuple[Operand, Operand]:
        if self.rowwise:
            return super().join(grads, weights, largest)
        # Each weight keeps its own scale, and its gradient makes up for the difference from the first one's.
        parts = [self.cast(weight, 0) for weight in weights]
        scales = [_scale(part) for part in parts]
        left = torch.cat([grad.float() * (scale / scales[0]) for grad, scale in zip(grads, scales, strict=True)], dim=1)
        right = torch.cat([part.data.T for part in parts], dim=1).T
        return self.cast(left, 1, gradient=True), Operand(right, scales[0])

    def matmul(self, left: Operand, right: Operand, dtype: torch.dtype, forward: bool = False) -> Tensor:
        if self.emulate:
            return (_values(left) @ _values(right)).to(dtype)
        if self.rowwise and not forward and left.scale is not None:
            # The rowwise kernel is slow without fast accumulation, which only forward may use.
            unscaled = self.matmul(Operand(left.data), Operand(right.data), dtype)
            return (unscaled * _scale(left) * _scale(right)).to(dtype)
        by_rows, by_columns = left.data.contiguous(), right.data.T.contiguous().T
        return compat.scaled_mm(by_rows, by_columns, _scale(left), _scale(right), dtype, fast_accumulation=forward)


def _scale(x: Operand) -> Tensor:
    return x.data.new_ones((), dtype=torch.float32) if x.scale is None else x.scale


def _values(x: Operand) -> Tensor:
    return x.data.float() * _scale(x)
