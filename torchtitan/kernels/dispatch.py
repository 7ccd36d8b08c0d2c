"""Routed experts on other ranks, as two operators: one sends the tokens off, and the other collects the result.

What runs between the two overlaps the tokens' way out, and in backward their gradients' way home. The first gives the
second a ticket, which stands for the transfer. The ticket's gradient stands for the transfer of backward.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torchtitan.kernels.experts import Routed, frozen_count


class Dispatcher(Protocol):
    """Each of `tensors` stacks one tensor of every expert that this rank holds."""

    def send(self, routed: Routed) -> Any:
        """Starts the transfer, and returns it."""

    def forward(self, sent: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Returns the result, and what backward needs."""

    def backward(self, grad: Tensor, tensors: Sequence[Tensor], kept: Any, frozen: int) -> tuple[Any, list[Tensor]]:
        """Returns the transfer that it has started, and the gradients of all the tensors but the first `frozen`."""

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the tokens and of the weights."""


# An operator takes no objects, only their keys here.
_REGISTERED: dict[str, Dispatcher] = {}
# What a ticket stands for lives as long as it does, and autograd keeps or drops it like any other tensor.
_BEHIND: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def register_dispatcher(dispatcher: Dispatcher) -> str:
    """Equal dispatchers get one key, so that their blocks share a compiled graph."""
    _REGISTERED[key := repr(dispatcher)] = dispatcher
    return key


def dispatch(key: str, routed: Routed) -> Tensor:
    return _dispatch(*routed, key)


def collect(key: str, ticket: Tensor, tokens: int, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Tensor:
    """Any `stand_ins` get the gradients in place of `tensors`, whose dtype autograd would narrow them to."""
    return _collect(ticket, list(tensors), list(stand_ins), tokens, key)[0]


def _ticket(like: Tensor, value: Any) -> Tensor:
    ticket = like.new_zeros(1)
    _BEHIND[ticket.untyped_storage()] = value
    return ticket


def _send(x: Tensor, weights: Tensor, choices: Tensor, key: str) -> Tensor:
    return _ticket(x, _REGISTERED[key].send(Routed(x.detach(), weights.detach(), choices)))


def _forward(
    ticket: Tensor, tensors: list[Tensor], stand_ins: list[Tensor], tokens: int, key: str
) -> tuple[Tensor, Tensor]:
    out, kept = _REGISTERED[key].forward(_BEHIND[ticket.untyped_storage()], tensors)
    return out, _ticket(ticket, kept)


def _backward(
    grad: Tensor, kept: Tensor, tensors: list[Tensor], frozen: int, dtype: torch.dtype, key: str
) -> list[Tensor]:
    """`dtype` is that of the tensors' gradients."""
    returning, grads = _REGISTERED[key].backward(grad, tensors, _BEHIND[kept.untyped_storage()], frozen)
    return [_ticket(grad, returning), *grads]


def _receive(ticket: Tensor, tokens: int, dim: int, top_k: int, key: str) -> tuple[Tensor, Tensor]:
    return _REGISTERED[key].receive(_BEHIND.pop(ticket.untyped_storage()))


def _keep_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _, key = inputs
    ctx.arguments = *x.shape, weights.size(1), key


def _keep_tensors(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, stand_ins, _, ctx.key = inputs
    ctx.has_stand_ins = bool(stand_ins)
    ctx.frozen, ctx.dtype = frozen_count(stand_ins or tensors), (stand_ins or tensors)[0].dtype
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *tensors)


def _collect_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    kept, *tensors = ctx.saved_tensors
    ticket, *grads = _collect_backward(grad, kept, tensors, ctx.frozen, ctx.dtype, ctx.key)
    grads = [None] * ctx.frozen + grads
    if ctx.has_stand_ins:
        return ticket, [None] * len(tensors), grads, None, None
    return ticket, grads, [], None, None


def _empty_tensor_gradients(
    grad: Tensor, kept: Tensor, tensors: list[Tensor], frozen: int, dtype: torch.dtype, key: str
) -> list[Tensor]:
    return [kept.new_empty(1), *(each.new_empty(each.shape, dtype=dtype) for each in tensors[frozen:])]


def _empty_gradients(ticket: Tensor, tokens: int, dim: int, top_k: int, key: str) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(ticket.dtype, torch.float32)
    return ticket.new_empty(tokens, dim), ticket.new_empty(tokens, top_k, dtype=wide)


# By operator. The estimator runs these, to see their collectives and buffers.
BODIES: dict[str, Callable[..., Any]] = {
    "torchtitan::dispatch": _send,
    "torchtitan::collect": _forward,
    "torchtitan::collect_backward": _backward,
    "torchtitan::dispatch_backward": _receive,
}
_dispatch, _collect, _collect_backward, _dispatch_backward = (
    torch.library.custom_op(name, body, mutates_args=()) for name, body in BODIES.items()
)
_dispatch.register_fake(lambda x, *_: x.new_empty(1))
_collect.register_fake(
    lambda ticket, tensors, _, tokens, key: (ticket.new_empty(tokens, tensors[0].size(2)), ticket.new_empty(1))
)
_collect_backward.register_fake(_empty_tensor_gradients)
_dispatch_backward.register_fake(_empty_gradients)
_dispatch.register_autograd(
    lambda ctx, ticket: (*_dispatch_backward(ticket, *ctx.arguments), None, None), setup_context=_keep_sizes
)
_collect.register_autograd(_collect_gradients, setup_context=_keep_tensors)
