"""The one place where parallelism, activation checkpointing and compile attach to our own modules."""

from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class Wrappable(nn.Module):
    """A module that says what it does in `compute`. Its `forward` runs that inside whatever has wrapped it.

    Unlike a wrapping module, this leaves each parameter's name as it is. Unlike hooks, it can repeat or compile a call.
    """

    wrapped: Forward | None = None
    compute: Forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.compute(*args, **kwargs) if self.wrapped is None else self.wrapped(*args, **kwargs)


def wrap_forward(module: nn.Module, wrapper: Callable[[Forward], Forward]) -> None:
    if isinstance(module, Wrappable) and type(module).forward is Wrappable.forward:
        module.wrapped = wrapper(module.wrapped or module.compute)
    else:  # a plugin's module, or torchao's
        module.forward = wrapper(module.forward)
