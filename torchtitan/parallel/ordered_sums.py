"""Sums over a group's ranks in rank order, for `training.bitwise`.

A back end's own reduction adds in an order that depends on its algorithm and on where the ranks lie. Here the back end
only moves the terms, and each rank adds them itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan.parallel import compat


def _added(terms: Tensor) -> Tensor:
    """Sums [ranks, ...] from the first term to the last, in at least float32."""
    total = terms[0].to(torch.promote_types(terms.dtype, torch.float32), copy=True)
    for term in terms[1:]:
        total += term
    return total.to(terms.dtype)


def all_reduce(x: Tensor, size: int, group: str) -> Tensor:
    """Every rank receives all the terms, so this suits small tensors."""
    return _added(compat.all_gather(x, size, group))


def _reduce_scatter(parts: Tensor, group: str) -> Tensor:
    """Takes [ranks, ...], and returns the sum of the parts that all ranks have for this one."""
    return _added(compat.all_to_all(parts, group))


# By operator. As one operator, it has one result for op-level checkpointing to keep. The estimator runs its body.
BODIES: dict[str, Callable[..., Tensor]] = {"torchtitan::ordered_reduce_scatter": _reduce_scatter}
(reduce_scatter,) = (torch.library.custom_op(name, body, mutates_args=()) for name, body in BODIES.items())
reduce_scatter.register_fake(lambda parts, group: parts.new_empty(parts.shape[1:]))


class SequenceExchange(torch.autograd.Function):
    """Gathers or reduce-scatters the sequence of [batch, seq, width]. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gathers: bool, size: int, group: str) -> Tensor:
        ctx.gathers, ctx.size, ctx.group = gathers, size, group
        return _exchanged(x, gathers, size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchanged(grad, not ctx.gathers, ctx.size, ctx.group), None, None, None


def _exchanged(x: Tensor, gathers: bool, size: int, group: str) -> Tensor:
    if gathers:
        return compat.all_gather(x, size, group).transpose(0, 1).flatten(1, 2)
    return reduce_scatter(x.unflatten(1, (size, -1)).transpose(0, 1), group)
