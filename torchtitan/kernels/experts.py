"""The routed experts of a sparse layer: from tokens, their choices and the weights of those, to the weighted sum.

It is one operator, whose arguments and results have shapes that the routing does not change. A compiled block is
therefore one graph, for any counts of tokens.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.grouped import combined_matmul, grouped_matmul, grouped_outer
from torchtitan.kernels.native.library import DTYPES
from torchtitan.kernels.permutation import Permutation
from torchtitan.kernels.pointwise import Pointwise


class Routed(NamedTuple):
    x: Tensor  # [tokens, dim]
    weights: Tensor  # [tokens, top_k], in float32
    choices: Tensor  # [tokens, top_k]


def looped(routed: Routed, matrices: Sequence[Tensor], activation: str) -> Tensor:
    """The reference implementation: one expert at a time, under autograd."""
    x, weights, choices = routed
    total = torch.zeros_like(x, dtype=weights.dtype)
    for expert, (w1, w2, w3) in enumerate(zip(*matrices, strict=True)):
        tokens, slots = torch.where(choices == expert)
        hidden = Pointwise().gated(activation)(F.linear(x[tokens], w1), F.linear(x[tokens], w3))
        total = total.index_add(0, tokens, F.linear(hidden, w2) * weights[tokens, slots, None])
    return total.to(x.dtype)


@dataclass(frozen=True)
class GroupedExperts:
    """`matrices` are w1, w2 and w3, each with one matrix for every expert that this rank holds.

    A routing weight scales the hidden channels and not the output, so backward needs no expert's output.
    """

    activation: str = "silu"
    pointwise: Pointwise = field(default_factory=Pointwise)
    use_native: bool = False  # for the matmuls
    recompute: bool = False  # whether backward computes the gate and up projections again

    def _is_native(self, x: Tensor) -> bool:
        return self.use_native and x.dtype in DTYPES

    def _spread(self, x: Tensor, permutation: Permutation) -> tuple[Tensor, Tensor | None]:
        """The rows, or for the native kernels the tokens and their `picks`."""
        return (x, permutation.tokens()) if self._is_native(x) else (permutation.spread(x), None)

    def _project(self, x: Tensor, matrices: Sequence[Tensor], permutation: Permutation) -> list[Tensor]:
        rows, picks = self._spread(x, permutation)
        return [grouped_matmul([rows], [w.mT], permutation.bounds, self._is_native(x), picks) for w in matrices[::2]]

    def _combined(self, rows: list[Tensor], matrices: list[Tensor], permutation: Permutation) -> Tensor:
        """For each token, the sum of its rows' matmuls."""
        if self._is_native(rows[0]):
            return combined_matmul(rows, matrices, permutation.bounds, permutation.tokens(), len(permutation.rows))
        return permutation.summed(grouped_matmul(rows, matrices, permutation.bounds, False))

    def forward(self, routed: Routed, matrices: Sequence[Tensor], rows: int | None = None) -> tuple[Tensor, Any]:
        """The result, and what backward needs. With `rows`, only so many choices are of these experts."""
        permutation = Permutation.of(routed.choices, len(matrices[0]))
        permutation = permutation if rows is None else permutation.first(rows)
        gate, up = self._project(routed.x, matrices, permutation)
        hidden = self.pointwise.weighted_gate(self.activation, gate, up, permutation.sorted(routed.weights))
        out = self._combined([hidden], [matrices[1].mT], permutation)
        return out, (permutation, None if self.recompute else (gate, up))

    def backward(self, grad: Tensor, routed: Routed, matrices: Sequence[Tensor], kept: Any) -> Iterator[Tensor]:
        """The gradients of the tokens and of the weights, and then, when they are asked for, those of the matrices."""
        (permutation, projected), (w1, w2, w3) = kept, matrices
        bounds, native = permutation.bounds, self._is_native(grad)
        gate, up = projected or self._project(routed.x, matrices, permutation)
        rows, picks = self._spread(grad, permutation)
        hidden, grad_gate, grad_up, grad_weights = self.pointwise.weighted_gate_backward(
            self.activation,
            grouped_matmul([rows], [w2], bounds, native, picks),
            gate,
            up,
            permutation.sorted(routed.weights),
        )
        grad_w2 = grouped_outer(rows, hidden, bounds, native, picks)
        del rows, hidden, gate, up  # each is top_k times the size of a dense layer's
        yield self._combined([grad_gate, grad_up], [w1, w3], permutation)
        yield permutation.unsorted(grad_weights)
        rows, picks = self._spread(routed.x, permutation)
        grad_w1, grad_w3 = (grouped_outer(each, rows, bounds, native, None, picks) for each in (grad_gate, grad_up))
        yield from (grad_w1, grad_w2, grad_w3)


# An operator takes no objects, only their keys here.
_REGISTERED: dict[str, GroupedExperts] = {}
# What a forward call keeps has no fixed shape, so it cannot be a result. It lives as long as the handle that is one,
# which autograd and activation checkpointing keep or drop like any other tensor.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def register(experts: GroupedExperts) -> str:
    """Equal implementations get one key, so that their blocks share a compiled graph."""
    _REGISTERED[key := repr(experts)] = experts
    return key


def run_experts(key: str, routed: Routed, matrices: Sequence[Tensor]) -> Tensor:
    return _operator(*routed, *matrices, key)[0]


def _handle(x: Tensor) -> Tensor:
    return x.new_empty(1, dtype=torch.uint8)


def _forward(
    x: Tensor, weights: Tensor, choices: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, key: str
) -> tuple[Tensor, Tensor]:
    handle, routed = _handle(x), Routed(x.detach(), weights.detach(), choices)
    out, _KEPT[handle.untyped_storage()] = _REGISTERED[key].forward(routed, (w1, w2, w3))
    return out, handle


def _backward(
    grad: Tensor,
    handle: Tensor,
    x: Tensor,
    weights: Tensor,
    choices: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor,
    key: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    routed, kept = Routed(x.detach(), weights.detach(), choices), _KEPT[handle.untyped_storage()]
    grad_x, grad_weights, grad_w1, grad_w2, grad_w3 = _REGISTERED[key].backward(grad, routed, (w1, w2, w3), kept)
    return grad_x, grad_weights, grad_w1, grad_w2, grad_w3


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:-1])
    ctx.key = inputs[-1]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weights, *grad_matrices = _operator_backward(grad, *ctx.saved_tensors, ctx.key)
    return grad_x, grad_weights, None, *grad_matrices, None


# By operator. The estimator runs these, to see their collectives and buffers.
BODIES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "torchtitan::experts": _forward,
    "torchtitan::experts_backward": _backward,
}
_operator, _operator_backward = (torch.library.custom_op(name, body, mutates_args=()) for name, body in BODIES.items())
_operator.register_fake(lambda x, *_: (x.new_empty(x.shape), _handle(x)))
_operator_backward.register_fake(
    lambda grad, handle, x, weights, choices, w1, w2, w3, key: tuple(
        each.new_empty(each.shape) for each in (x, weights, w1, w2, w3)
    )
)
_operator.register_autograd(_gradients, setup_context=_keep)
