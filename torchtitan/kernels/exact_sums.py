"""Sums that are the same in any order: each term is rounded to a grid, whose multiples float64 adds exactly.

A grid of 2^-k holds every sum below 2^(53 - k).
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

GRADIENT_GRID = 2.0**-42
_GRADIENT_RANGE = 2.0**53 * GRADIENT_GRID
_LOSS_GRID = 2.0**-32
# A square is rounded to the first grid, its remainder to the next, and so on. Each sum is exact for 2^40 elements.
_SQUARE_GRIDS = (2.0**-21, 2.0**-34, 2.0**-47, 2.0**-60)


def on_grid(values: Tensor, grid: float = _LOSS_GRID) -> Tensor:
    """Returns the nearest multiples of `grid`, in float64. The default suits parts of a mean loss."""
    return (values.double() / grid).round() * grid


class GradientGrid:
    """Rounds the terms of a step's gradients. An element that is too large for an exact sum becomes infinite."""

    def __init__(self, device: torch.device, terms_per_sequence: float, compiled: bool = False) -> None:
        """With `compiled`, a term is rounded and widened by one kernel. The result is the same."""
        self._terms_per_sequence = terms_per_sequence
        self._limit = torch.full((), _GRADIENT_RANGE, device=device)
        self._round = _compiled(_rounded) if compiled else _rounded

    def begin_step(self, global_batch_size: int) -> None:
        """Divides the range among the terms of one sum, whose number is the same on every layout."""
        terms = round(global_batch_size * self._terms_per_sequence)
        self._limit.fill_(_GRADIENT_RANGE / 2 ** (terms - 1).bit_length())

    def round(self, gradient: Tensor, widen: bool) -> Tensor:
        """Returns the term in float64 with `widen`, and else in its own dtype, which also holds it exactly."""
        dtype = torch.float64 if widen else gradient.dtype
        return self._round(_flat(gradient), self._limit, dtype).view(gradient.shape)


def _rounded(gradient: Tensor, limit: Tensor, dtype: torch.dtype) -> Tensor:
    term = (gradient * (1 / GRADIENT_GRID)).round_()
    # Adding to zero turns -0 into 0, as a blank microbatch's term would on another layout.
    term = torch.add(term.new_zeros(()), term, alpha=GRADIENT_GRID, out=term)
    if torch.compiler.is_compiling() or not term.is_cpu or _reaches(term, limit):
        term = term.masked_fill_(term.abs() >= limit, torch.inf)
    return term.to(dtype)


def _reaches(term: Tensor, limit: Tensor) -> bool:
    """Looks for an overflow in one pass, which on a CPU is far cheaper than marking each element."""
    if not term.numel():
        return False
    least, most = torch.aminmax(term)
    return not -float(limit) < float(least) <= float(most) < float(limit)


def summed_squares(values: Tensor, compiled: bool = False) -> Tensor:
    """Returns the sum of the squares of float32 values, in parts that `norm_of` takes. Parts add up in any order."""
    return (_compiled(_summed_squares) if compiled else _summed_squares)(_flat(values))


def _summed_squares(values: Tensor) -> Tensor:
    remainder, parts = values.double().square(), []
    for grid in _SQUARE_GRIDS:
        rounded = on_grid(remainder, grid)
        parts.append(rounded.sum())
        remainder = remainder - rounded
    return torch.stack(parts)


def norm_of(parts: Tensor) -> Tensor:
    """Returns the square root of the parts' sum, or infinity if that sum was too large to be exact."""
    total = functools.reduce(torch.add, parts.unbind())
    return total.sqrt().float().where(parts[0] < 2.0**53 * _SQUARE_GRIDS[0], torch.inf)


def _flat(tensor: Tensor) -> Tensor:
    """Returns a vector that is no view to the compiler, so that one kernel serves all shapes."""
    return tensor.reshape(-1).detach()


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A vector of one element, such as a shard of sinks, stays eager: Inductor would give CUDA a host's pointer."""
    fused = torch.compile(function, dynamic=True, fullgraph=True)
    return lambda vector, *others: (fused if len(vector) > 1 else function)(vector, *others)
