"""The routed experts of a sparse layer: from tokens, their choices and the weights of those, to the weighted sum.

It is one operator, whose arguments and results have shapes that the routing does not change. A compiled block is
therefore one graph, for any counts of tokens.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.grouped import combined_matmul, grouped_matmul, grouped_outer
from torchtitan.kernels.native.library import DTYPES
from torchtitan.kernels.options import Activation
from torchtitan.kernels.permutation import Permutation
from torchtitan.kernels.pointwise import Pointwise

_INPUTS, _OUTPUT = (0, 2), 1  # the places of w1 and w3, and of w2, in the list of tensors
_VECTOR = 64  # the most elements that one of PyTorch's pointwise loops takes at a time on a CPU

_Rows = tuple[Tensor, Tensor | None]  # a matrix, and any `picks` that make it stand for those of its rows


class Routed(NamedTuple):
    x: Tensor  # [tokens, dim]
    weights: Tensor  # [tokens, top_k], in float32
    choices: Tensor  # [tokens, top_k]


class _ExpertTensors(NamedTuple):
    """The operators' list of tensors, each of which stacks those of the experts that this rank holds.

    The list is w1 and w2, then w3 if the activation is gated, and then any biases of w1 and w3.
    """

    inputs: Sequence[Tensor]  # w1 and any w3, each [experts, hidden, dim]
    output: Tensor  # w2 [experts, dim, hidden]
    biases: Sequence[Tensor]  # none, or one [experts, hidden] for each of `inputs`

    @classmethod
    def of(cls, tensors: Sequence[Tensor], activation: Activation) -> "_ExpertTensors":
        matrices = 3 if activation.gated else 2
        return cls([tensors[0], *tensors[2:matrices]], tensors[1], tensors[matrices:])

    def listed(self) -> list[Tensor]:
        return [self.inputs[0], self.output, *self.inputs[1:], *self.biases]


@dataclass(frozen=True)
class ExpertAdapters:
    """Low-rank adapters follow the other tensors in the list: A [experts, rank, in], then B [experts, out, rank]."""

    matrices: tuple[int, ...] = ()  # the places of the adapted ones in the list
    scale: float = 1.0

    def split(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[int, Sequence[Tensor]]]:
        """Returns the experts' own tensors, and each adapter's A and B by the place of its matrix."""
        first = len(tensors) - 2 * len(self.matrices)
        return tensors[:first], {place: tensors[first + 2 * at :][:2] for at, place in enumerate(self.matrices)}

    def merged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """This is the reference implementation, which adds each adapter to its matrix under autograd."""
        own, adapters = self.split(tensors)
        updates = {place: self.scale * b @ a for place, (a, b) in adapters.items()}
        return [each + updates[place] if place in updates else each for place, each in enumerate(own)]


def frozen_count(tensors: Sequence[Tensor]) -> int:
    """Counts the tensors at the start of the list that need no gradient."""
    return next((place for place, each in enumerate(tensors) if each.requires_grad), len(tensors))


def looped(routed: Routed, tensors: Sequence[Tensor], activation: Activation) -> Tensor:
    """This is the reference implementation, which runs one expert at a time under autograd."""
    x, weights, choices = routed
    total = torch.zeros_like(x, dtype=weights.dtype)
    for expert, own in enumerate(zip(*tensors, strict=True)):
        inputs, output, biases = _ExpertTensors.of(own, activation)
        tokens, slots = torch.where(choices == expert)
        projected = [F.linear(x[tokens], matrix, bias) for matrix, bias in itertools.zip_longest(inputs, biases)]
        hidden = Pointwise().activate(activation, *projected)
        total = total.index_add(0, tokens, F.linear(hidden, output) * weights[tokens, slots, None])
    return total.to(x.dtype)


@dataclass(frozen=True)
class GroupedExperts:
    """A routing weight scales the hidden channels and not the output, so backward needs no expert's output."""

    activation: Activation = field(default_factory=Activation)
    pointwise: Pointwise = field(default_factory=Pointwise)
    use_native: bool = False  # for the matmuls
    recompute: bool = False  # whether backward computes the input projections again
    # Whether a row's result must not depend on which other experts and rows there are, as `training.bitwise` needs.
    independent_rows: bool = False
    adapters: ExpertAdapters = field(default_factory=ExpertAdapters)

    def _is_native(self, x: Tensor) -> bool:
        return self.use_native and x.dtype in DTYPES

    def _spread(self, x: Tensor, permutation: Permutation) -> _Rows:
        """Returns the rows, or for the native kernels the tokens and their `picks`."""
        return (x, permutation.tokens()) if self._is_native(x) else (permutation.spread(x), None)

    def _project(self, x: Tensor, tensors: Sequence[Tensor], permutation: Permutation) -> list[Tensor]:
        (rows, picks), native = self._spread(x, permutation), self._is_native(x)
        own, adapters = self.adapters.split(tensors)
        experts = _ExpertTensors.of(own, self.activation)
        projected = [
            grouped_matmul([rows], [matrix.mT], permutation.bounds, native, picks) for matrix in experts.inputs
        ]
        for place, result in zip(_INPUTS, projected, strict=False):
            if place in adapters:
                a, b = adapters[place]
                narrow = self._narrowed(rows, a.mT, permutation, picks)
                result += grouped_matmul([narrow], [b.mT], permutation.bounds, native)
        if experts.biases:
            owners = permutation.experts()
            for result, bias in zip(projected, experts.biases, strict=True):
                result += bias.index_select(0, owners)
        return projected

    def _narrowed(self, rows: Tensor, factor: Tensor, permutation: Permutation, picks: Tensor | None = None) -> Tensor:
        """Returns the rows times one factor of an adapter and times its scale, as [rows, rank]."""
        narrow = grouped_matmul([rows], [factor], permutation.bounds, self._is_native(rows), picks)
        return narrow.mul_(self.adapters.scale)

    def _combined(self, rows: list[Tensor], matrices: list[Tensor], permutation: Permutation) -> Tensor:
        """Returns the sum of the matmuls of each token's rows."""
        native = self._is_native(rows[0])
        if native and not self.independent_rows:  # it adds parts of rows, in the order of the experts
            return combined_matmul(rows, matrices, permutation.bounds, permutation.tokens(), len(permutation.rows))
        return permutation.summed(grouped_matmul(rows, matrices, permutation.bounds, native))

    def _padded(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Adds rows of zeros for the activation, where PyTorch's operators would otherwise treat some rows differently.

        A CPU leaves the elements after the last whole vector to scalar code, and CUDA sums few rows in another order.
        """
        first = tensors[0]
        is_fused = self.pointwise.is_native(first) and self.activation.has_native_kernel
        if not self.independent_rows or is_fused or (len(first) >= _VECTOR and first.numel() % _VECTOR == 0):
            return tensors
        return [F.pad(each, (0, 0, 0, -len(first) % _VECTOR)) for each in tensors]

    def forward(self, routed: Routed, tensors: Sequence[Tensor], rows: int | None = None) -> tuple[Tensor, Any]:
        """Returns the result, and what backward needs. With `rows`, only so many choices are of these experts."""
        permutation = Permutation.of(routed.choices, len(tensors[0]))
        return self.forward_sorted(routed, tensors, permutation if rows is None else permutation.first(rows))

    def forward_sorted(self, routed: Routed, tensors: Sequence[Tensor], permutation: Permutation) -> tuple[Tensor, Any]:
        projected = self._project(routed.x, tensors, permutation)
        *inputs, weights = self._padded(*projected, permutation.sorted(routed.weights))
        hidden = self.pointwise.weighted_activation(self.activation, inputs, weights)[: len(permutation.order)]
        rows, matrices = [hidden], [tensors[_OUTPUT].mT]
        if adapter := self.adapters.split(tensors)[1].get(_OUTPUT):
            rows.append(self._narrowed(hidden, adapter[0].mT, permutation))
            matrices.append(adapter[1].mT)
        return self._combined(rows, matrices, permutation), (permutation, None if self.recompute else projected)

    def backward(
        self, grad: Tensor, routed: Routed, tensors: Sequence[Tensor], kept: Any, frozen: int = 0
    ) -> Iterator[Tensor]:
        """Yields the gradients of the tokens and of the weights, and then of all `tensors` but the first `frozen`.

        The last are finished only when asked for.
        """
        (permutation, projected), (own, adapters) = kept, self.adapters.split(tensors)
        experts, trains_own = _ExpertTensors.of(own, self.activation), frozen < len(own)
        bounds, native = permutation.bounds, self._is_native(grad)
        projected = projected or self._project(routed.x, tensors, permutation)
        rows, picks = self._spread(grad, permutation)
        grad_hidden = grouped_matmul([rows], [experts.output], bounds, native, picks)
        narrow: dict[int, Tensor] = {}  # for each adapter, the gradient of its input's product with A
        if _OUTPUT in adapters:
            narrow[_OUTPUT] = self._narrowed(rows, adapters[_OUTPUT][1], permutation, picks)
            grad_hidden += grouped_matmul([narrow[_OUTPUT]], [adapters[_OUTPUT][0]], bounds, native)
        hidden, grad_weights, *grads = self._activation_backward(
            grad_hidden, projected, permutation.sorted(routed.weights)
        )
        grad_output = grouped_outer(rows, hidden, bounds, native, picks) if trains_own else None
        grad_adapters = {}
        if _OUTPUT in adapters and frozen < len(tensors):
            grad_adapters[_OUTPUT] = self._adapter_gradients(
                adapters[_OUTPUT][0], (hidden, None), (rows, picks), narrow[_OUTPUT], permutation
            )
        del rows, hidden, projected, grad_hidden  # each is top_k times the size of a dense layer's
        adapted = {place: each for place, each in zip(_INPUTS, grads, strict=False) if place in adapters}
        narrow = {place: self._narrowed(each, adapters[place][1], permutation) for place, each in adapted.items()}
        matrices = [*experts.inputs, *(adapters[place][0] for place in adapted)]
        yield self._combined([*grads, *narrow.values()], matrices, permutation)
        yield permutation.unsorted(grad_weights)
        if frozen == len(tensors):
            return
        rows, picks = self._spread(routed.x, permutation)
        if grad_output is not None:
            grad_inputs = [grouped_outer(each, rows, bounds, native, None, picks) for each in grads]
            grad_biases = [permutation.summed_by_expert(each) for each in grads] if experts.biases else []
            yield from _ExpertTensors(grad_inputs, grad_output, grad_biases).listed()[frozen:]
        for place, each in adapted.items():
            grad_adapters[place] = self._adapter_gradients(
                adapters[place][0], (rows, picks), (each, None), narrow[place], permutation
            )
        yield from [each for place in adapters for each in grad_adapters[place]][max(0, frozen - len(own)) :]

    def _adapter_gradients(
        self, a: Tensor, inputs: _Rows, grad: _Rows, grad_narrow: Tensor, permutation: Permutation
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of A and of B. The inputs' product with A is cheap, so it is computed again."""
        bounds, native = permutation.bounds, self._is_native(grad_narrow)
        narrow = self._narrowed(inputs[0], a.mT, permutation, inputs[1])
        grad_a = grouped_outer(grad_narrow, inputs[0], bounds, native, None, inputs[1])
        return grad_a, grouped_outer(grad[0], narrow, bounds, native, grad[1])

    def _activation_backward(self, grad: Tensor, projected: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
        """Returns the hidden channels again, and the gradients of `weights` and of each of `projected`."""
        count = len(grad)
        grad, *projected, weights = self._padded(grad, *projected, weights)
        hidden, grads, grad_weights = self.pointwise.weighted_activation_backward(
            self.activation, grad, projected, weights
        )
        return [each[:count] for each in (hidden, grad_weights, *grads)]


# An operator takes no objects, only their keys here.
_REGISTERED: dict[str, GroupedExperts] = {}
# What a forward call keeps has no fixed shape, so it cannot be a result. It lives as long as the handle that is one,
# which autograd and activation checkpointing keep or drop like any other tensor.
_KEPT: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def register(experts: GroupedExperts) -> str:
    """Equal implementations get one key, so that their blocks share a compiled graph."""
    _REGISTERED[key := repr(experts)] = experts
    return key


def run_experts(key: str, routed: Routed, tensors: Sequence[Tensor]) -> Tensor:
    return _operator(*routed, list(tensors), key)[0]


def _handle(x: Tensor) -> Tensor:
    return x.new_empty(1, dtype=torch.uint8)


def _forward(x: Tensor, weights: Tensor, choices: Tensor, tensors: list[Tensor], key: str) -> tuple[Tensor, Tensor]:
    handle, routed = _handle(x), Routed(x.detach(), weights.detach(), choices)
    out, _KEPT[handle.untyped_storage()] = _REGISTERED[key].forward(routed, tensors)
    return out, handle


def _backward(
    grad: Tensor,
    handle: Tensor,
    x: Tensor,
    weights: Tensor,
    choices: Tensor,
    tensors: list[Tensor],
    frozen: int,
    key: str,
) -> list[Tensor]:
    routed, kept = Routed(x.detach(), weights.detach(), choices), _KEPT[handle.untyped_storage()]
    return list(_REGISTERED[key].backward(grad, routed, tensors, kept, frozen))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, choices, tensors, ctx.key = inputs
    ctx.frozen = frozen_count(tensors)
    ctx.save_for_backward(output[1], x, weights, choices, *tensors)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    handle, x, weights, choices, *tensors = ctx.saved_tensors
    grad_x, grad_weights, *grads = _operator_backward(grad, handle, x, weights, choices, tensors, ctx.frozen, ctx.key)
    return grad_x, grad_weights, None, [None] * ctx.frozen + grads, None


# By operator. The estimator runs these, to see their collectives and buffers.
BODIES: dict[str, Callable[..., Any]] = {
    "torchtitan::experts": _forward,
    "torchtitan::experts_backward": _backward,
}
_operator, _operator_backward = (torch.library.custom_op(name, body, mutates_args=()) for name, body in BODIES.items())
_operator.register_fake(lambda x, *_: (x.new_empty(x.shape), _handle(x)))
_operator_backward.register_fake(
    lambda grad, handle, x, weights, choices, tensors, frozen, key: [
        each.new_empty(each.shape) for each in (x, weights, *tensors[frozen:])
    ]
)
_operator.register_autograd(_gradients, setup_context=_keep)
