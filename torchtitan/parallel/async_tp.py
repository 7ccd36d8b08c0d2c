"""Async tensor parallelism: a sublayer's linears and collectives, in the form that Inductor's pass overlaps.

The pass fuses an all-gather with the matmuls that read its result directly, and a reduce-scatter with the one matmul
that makes its input. So here the activations travel as matrices, with their rows in the order of the ranks; a cast
to float8 comes before the gather; and the input's gradient is a single matmul, however many linears share the input.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.kernels.linear import Linear, with_bias
from torchtitan.kernels.precision import Operand, Precision
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.description import ModelDescription
from torchtitan.models.specs.decoder import StageUnit
from torchtitan.parallel.quantization import float8_precision

collectives = torch.ops._c10d_functional


def all_reduce(x: Tensor, operation: str, group: str) -> Tensor:
    """All-reduces `x`, in a form that the compiler traces."""
    return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), operation, group))


@dataclass(frozen=True)
class _TensorParallelGroup:
    name: str
    size: int
    rank: int

    def gather(self, x: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.all_gather_into_tensor(x.contiguous(), self.size, self.name))

    def scatter(self, x: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.reduce_scatter_tensor(x, "sum", self.size, self.name))

    def largest(self, x: Tensor) -> Tensor:
        return all_reduce(x, "max", self.name)

    def cast_and_gather(self, x: Tensor, precision: Precision, gradient: bool = False) -> Operand:
        data, scale = precision.cast(x, 1, gradient, largest=None if precision.rowwise else self.largest)
        return Operand(self.gather(data), self.gather(scale) if scale is not None and precision.rowwise else scale)

    def by_rank(self, x: Tensor) -> Tensor:
        """Reorders [batch, seq, width] as [ranks * batch * slice, width]."""
        return x.unflatten(1, (self.size, -1)).transpose(0, 1).flatten(0, 2)

    def by_sequence(self, x: Tensor, batch: int) -> Tensor:
        return x.unflatten(0, (self.size, batch, -1)).transpose(0, 1).flatten(1, 2)


def _columns(
    x: Tensor, weights: Sequence[Tensor], group: _TensorParallelGroup, precision: Precision
) -> tuple[Operand, list[Tensor]]:
    whole = group.cast_and_gather(x, precision)
    return whole, [precision.matmul(whole, precision.cast(w, 1).transposed(), x.dtype, forward=True) for w in weights]


class _ColumnParallel(torch.autograd.Function):
    """Gathers the rows of all ranks, and computes each weight's output for them."""

    @staticmethod
    def forward(
        ctx: Any, group: _TensorParallelGroup, precision: Precision, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        whole, outputs = _columns(x, weights, group, precision)
        ctx.group, ctx.precision = group, precision
        ctx.save_for_backward(*whole, *weights)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, precision, dtype = ctx.group, ctx.precision, grads[0].dtype
        data, scale, *weights = ctx.saved_tensors
        left, right = precision.join(grads, weights, group.largest)
        if precision.rowwise:
            # All ranks have the same scales, so these can wait until after the sum.
            summed = group.scatter(precision.matmul(Operand(left.data), Operand(right.data), dtype))
            grad_x = (summed * left.scale.chunk(group.size)[group.rank] * right.scale).to(dtype)
        else:
            grad_x = group.scatter(precision.matmul(left, right, dtype))
        whole = precision.cast_again(Operand(data, scale), 0)
        lefts = [precision.cast(grad, 0, gradient=True).transposed() for grad in grads]
        return None, None, grad_x, *[precision.matmul(left, whole, dtype) for left in lefts]


class _RowParallel(torch.autograd.Function):
    """Multiplies the rows of all ranks by this rank's weight, and reduce-scatters the sum."""

    @staticmethod
    def forward(ctx: Any, group: _TensorParallelGroup, precision: Precision, x: Tensor, weight: Tensor) -> Tensor:
        ctx.group, ctx.precision = group, precision
        ctx.save_for_backward(x, weight)
        operands = precision.cast(x, 1), precision.cast(weight, 1).transposed()
        return group.scatter(precision.matmul(*operands, x.dtype, forward=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        precision, (x, weight) = ctx.precision, ctx.saved_tensors
        whole = ctx.group.cast_and_gather(grad, precision, gradient=True)
        grad_x = precision.matmul(whole, precision.cast(weight, 0), grad.dtype)
        left = precision.cast_again(whole, 0, gradient=True).transposed()
        return None, None, grad_x, precision.matmul(left, precision.cast(x, 0), grad.dtype)


class _SequenceExchange(torch.autograd.Function):
    """Gathers or reduce-scatters [batch, seq, width], around linears that compute in a way of their own.

    At a batch of one, DTensor would make a view in place of the `cat` by which the pass knows these.
    """

    @staticmethod
    def forward(ctx: Any, group: _TensorParallelGroup, gathers: bool, x: Tensor) -> Tensor:
        ctx.group, ctx.gathers = group, gathers
        return _exchanged(group, gathers, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _exchanged(ctx.group, not ctx.gathers, grad)


def _exchanged(group: _TensorParallelGroup, gathers: bool, x: Tensor) -> Tensor:
    if gathers:
        return torch.cat(group.gather(x).chunk(group.size), dim=1)
    return group.scatter(torch.cat(x.chunk(group.size, dim=1)))


def overlap_sublayer(module: nn.Module, unit: StageUnit, description: ModelDescription, mesh: DeviceMesh) -> None:
    """Makes the sublayer take and return this rank's slice of the sequence."""
    group = _TensorParallelGroup(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())
    if unit.projection is None:
        wrap_forward(module, lambda forward: _then_scatter(_after_gather(forward, group), group))
        return
    if precision := _shared_precision([module.get_submodule(name) for name in description.linears(unit, 0)]):
        setattr(module, unit.projection, _projecting(group, precision))
    else:
        setattr(module, unit.projection, _after_gather(getattr(module, unit.projection), group))
    for linear in map(module.get_submodule, description.linears(unit, 1)):
        wrap_forward(linear, functools.partial(_summing, linear, group))


def _shared_precision(linears: list[nn.Module]) -> Precision | None:
    """Returns the linears' precision, or None if they differ or one computes in a way that is not known here."""
    if any(isinstance(linear, Linear) and linear.lora_scale for linear in linears):
        return None
    found = {Precision() if type(linear) is Linear else float8_precision(linear) for linear in linears}
    return found.pop() if len(found) == 1 else None


def _after_gather(forward: Forward, group: _TensorParallelGroup) -> Forward:
    return lambda x, *args: forward(_SequenceExchange.apply(group, True, x), *args)


def _then_scatter(forward: Forward, group: _TensorParallelGroup) -> Forward:
    return lambda *args: _SequenceExchange.apply(group, False, forward(*args))


def _projecting(group: _TensorParallelGroup, precision: Precision) -> Callable[..., list[Tensor]]:
    def project(x: Tensor, *linears: Any) -> list[Tensor]:
        rows, weights = x.flatten(0, 1), [linear.weight for linear in linears]
        # Without gradients, the compiler binds a function's `*weights` wrongly.
        if torch.is_grad_enabled():
            outputs = _ColumnParallel.apply(group, precision, rows, *weights)
        else:
            outputs = _columns(rows, weights, group, precision)[1]
        pairs = zip(outputs, linears, strict=True)
        return [with_bias(group.by_sequence(output, x.size(0)), linear) for output, linear in pairs]

    return project


def _summing(linear: Any, group: _TensorParallelGroup, forward: Forward) -> Forward:
    if (precision := _shared_precision([linear])) is None:
        return _then_scatter(forward, group)

    def summed(x: Tensor) -> Tensor:
        rows = _RowParallel.apply(group, precision, group.by_rank(x), linear.weight)
        return with_bias(rows.unflatten(0, (x.size(0), -1)), linear)

    return summed
