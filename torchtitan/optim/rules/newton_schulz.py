"""Steps of X <- aX + (bS + cS^2)X, where S = XX^T, on matrices [count, rows, columns] with rows <= columns."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchtitan.kernels.linear import Matmul

Coefficients = tuple[float, ...]  # a, b and c

_STRIP_ROWS, _MOST_STRIPS = 192, 8


def batched(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def on_cpu(x: Tensor, steps: Sequence[Coefficients], matmul: Matmul) -> Tensor:
    """One large matrix at a time, which the cache can hold, and with fewer FLOPs."""
    if x.size(1) < (2 * _STRIP_ROWS if matmul.is_default(x) else _STRIP_ROWS // 3):
        return batched(x, steps)
    results = []
    for matrix in x:
        matrix = matrix.contiguous()  # oneDNN has a fast kernel only for operands without gaps
        results.append(_in_float32(matrix, steps, matmul) if x.dtype == torch.float32 else _in_bfloat16(matrix, steps))
    return torch.stack(results)


def _in_bfloat16(x: Tensor, steps: Sequence[Coefficients]) -> Tensor:
    """It rounds where `batched` does."""

    def polynomial(gram: Tensor, b: float, c: float) -> Tensor:
        return _symmetric(
            gram, gram, lambda rows, left, right: gram[rows, : rows.stop].addmm(left, right, beta=b, alpha=c)
        )

    for a, b, c in steps:
        x = torch.addmm(x, polynomial(_symmetric(x, x, lambda _, left, right: left @ right), b, c), x, beta=a)
    return x


def _in_float32(x: Tensor, steps: Sequence[Coefficients], matmul: Matmul) -> Tensor:
    """A step is X <- PX, and so S <- PSP. For a wide X it is cheaper to follow S alone, and to collect the Ps.

    That magnifies the rounding of S by a^2 at each step, so S is computed from X again after two or three.
    """

    def product(first: Tensor, second: Tensor) -> Tensor:  # polynomials in S commute, so each is symmetric
        return _symmetric(first, second, lambda _, left, right: matmul.mm(left, right))

    starts = [0, *range(2, len(steps), 3)] if x.size(1) >= 2 * len(x) else range(len(steps))
    for start, stop in itertools.pairwise([*starts, len(steps)]):
        gram, factors = product(x, x), list[Tensor]()
        for a, b, c in steps[start:stop]:
            if factors:
                gram = product(product(factors[-1], gram), factors[-1])
            factors.append(product(gram, gram).mul_(c).add_(gram, alpha=b))
            factors[-1].diagonal().add_(a)
        x = matmul.mm(functools.reduce(product, factors), x)
    return x


def _symmetric(first: Tensor, second: Tensor, mm: Callable[[slice, Tensor, Tensor], Tensor]) -> Tensor:
    """first @ second.T, which is symmetric, from strips of its rows that end at the diagonal."""
    size = len(first)
    height = 16 * math.ceil(size / min(_MOST_STRIPS, max(1, size // _STRIP_ROWS)) / 16)
    if height >= size:
        return mm(slice(0, size), first, second.T)
    whole = first.new_empty(size, size)
    for start in range(0, size, height):
        rows = slice(start, min(size, start + height))
        whole[rows, : rows.stop] = strip = mm(rows, first[rows], second[: rows.stop].T)
        whole[:start, rows] = strip[:, :start].T
    return whole
