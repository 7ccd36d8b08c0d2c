"""Routed experts on other ranks, as two operators: one sends the tokens off, and the other collects the result.

What runs between the two overlaps the tokens' way out, and in backward their gradients' way home. The first gives the
second a ticket, which stands for the transfer. The ticket's gradient stands for the transfer of backward.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torchtitan.kernels.experts import Routed


class Dispatcher(Protocol):
    """`matrices` are w1, w2 and w3, each with one matrix for every expert that this rank holds."""

    def send(self, routed: Routed) -> Any:
        """Starts the transfer, and returns it."""

    def forward(self, sent: Any, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """The result, and what backward needs."""

    def backward(self, grad: Tensor, matrices: Sequence[Tensor], kept: Any) -> tuple[Any, list[Tensor]]:
        """The transfer that it has started, and the gradient of each of the matrices."""

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        """The gradients of the tokens and of the weights."""


# An operator takes no objects, only their keys here.
_REGISTERED: dict[str, Dispatcher] = {}
# What a ticket stands for lives as long as it does, and autograd keeps or drops it like any other tensor.
_BEHIND: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def register_dispatcher(dispatcher: Dispatcher) -> str:
    """Equal ones get one key, so that their blocks share a compiled graph."""
    _REGISTERED[key := repr(dispatcher)] = dispatcher
    return key


def dispatch(key: str, routed: Routed) -> Tensor:
    return _dispatch(*routed, key)


def collect(key: str, ticket: Tensor, tokens: int, matrices: Sequence[Tensor]) -> Tensor:
    return _collect(ticket, *matrices, tokens, key)[0]


def _ticket(like: Tensor, value: Any) -> Tensor:
    ticket = like.new_zeros(1)
    _BEHIND[ticket.untyped_storage()] = value
    return ticket


def _send(x: Tensor, weights: Tensor, choices: Tensor, key: str) -> Tensor:
    return _ticket(x, _REGISTERED[key].send(Routed(x.detach(), weights.detach(), choices)))


def _forward(ticket: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, tokens: int, key: str) -> tuple[Tensor, Tensor]:
    out, kept = _REGISTERED[key].forward(_BEHIND[ticket.untyped_storage()], (w1, w2, w3))
    return out, _ticket(ticket, kept)


def _backward(
    grad: Tensor, kept: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, key: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    returning, grads = _REGISTERED[key].backward(grad, (w1, w2, w3), _BEHIND[kept.untyped_storage()])
    return _ticket(grad, returning), grads[0], grads[1], grads[2]


def _receive(ticket: Tensor, tokens: int, dim: int, top_k: int, key: str) -> tuple[Tensor, Tensor]:
    return _REGISTERED[key].receive(_BEHIND.pop(ticket.untyped_storage()))


def _keep_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _, key = inputs
    ctx.arguments = *x.shape, weights.size(1), key


def _keep_matrices(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[1:4])
    ctx.key = inputs[-1]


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
    lambda ticket, w1, w2, w3, tokens, key: (ticket.new_empty(tokens, w1.size(2)), ticket.new_empty(1))
)
_collect_backward.register_fake(
    lambda grad, kept, w1, w2, w3, key: tuple(each.new_empty(each.shape) for each in (kept, w1, w2, w3))
)
_dispatch_backward.register_fake(_empty_gradients)
_dispatch.register_autograd(
    lambda ctx, ticket: (*_dispatch_backward(ticket, *ctx.arguments), None, None), setup_context=_keep_sizes
)
_collect.register_autograd(
    lambda ctx, grad, _: (*_collect_backward(grad, *ctx.saved_tensors, ctx.key), None, None),
    setup_context=_keep_matrices,
)
