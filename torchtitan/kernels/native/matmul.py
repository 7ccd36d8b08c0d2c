"""The operators of `matmul.cpp`, and the kernel of `thin.cpp`."""

import itertools

import torch
from torch import Tensor

from torchtitan.kernels.native.library import call, require, require_floats, unit_stride


def _multiply(lefts: list[Tensor], rights: list[Tensor], outs: list[Tensor], add: bool) -> None:
    """Neighbours in `outs` that are one tensor get the sum of their pairs' matmuls."""
    terms = []
    for tensors in zip(lefts, rights, outs, strict=True):
        left, right, out = tensors
        require(all(x.is_cpu and x.dtype == torch.float32 for x in tensors), "matmul", "float32 on the CPU", *tensors)
        fits = left.ndim == right.ndim == 2 and (left.size(1), *out.shape) == (
            right.size(0),
            left.size(0),
            right.size(1),
        )
        require(fits and out.is_contiguous(), "matmul", "[m, k], [k, n] and a contiguous [m, n]", *tensors)
        if left.numel() and right.numel():
            terms.append([*(x if 1 in x.stride() else x.contiguous() for x in (left, right)), out])
        elif not add:
            out.zero_()
    if terms:
        call("matmuls", *map(list, zip(*terms, strict=True)), len(terms), add)


def _result(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    return lefts[0].new_empty(lefts[0].size(0), rights[0].size(-1))


def _results(lefts: list[Tensor], rights: list[Tensor], counts: list[int]) -> list[Tensor]:
    return [_result(lefts[first:], rights[first:]) for first in itertools.accumulate(counts[:-1], initial=0)]


@torch.library.custom_op("torchtitan::matmul", mutates_args=(), device_types="cpu")
def matmul(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """Returns the sum of the pairs' matmuls."""
    out = _result(lefts, rights)
    _multiply(lefts, rights, [out] * len(lefts), add=False)
    return out


@torch.library.custom_op("torchtitan::matmuls", mutates_args=(), device_types="cpu")
def matmuls(lefts: list[Tensor], rights: list[Tensor], counts: list[int]) -> list[Tensor]:
    """Returns one sum for each count, of so many of the pairs' matmuls. The threads share them all at once."""
    require(min(counts, default=0) > 0 and sum(counts) == len(lefts), "matmul", "counts that cover the pairs", *lefts)
    outs = _results(lefts, rights, counts)
    _multiply(lefts, rights, [out for out, count in zip(outs, counts, strict=True) for _ in range(count)], add=False)
    return outs


@torch.library.custom_op("torchtitan::add_matmul", mutates_args=("total",), device_types="cpu")
def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    _multiply([left], [right], [total], add=True)


matmul.register_fake(_result)
matmuls.register_fake(_results)


def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Works as `F.linear` for a few rows, outside autograd. As an operator, dispatch would double its cost."""
    require_floats("thin_linear", x, weight)
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and weight.size(1) > 0
    require(fits, "thin_linear", "[..., depth] and [outputs, depth]", x, weight)
    rows, weight = unit_stride(x.reshape(-1, x.size(-1)), weight)
    out = x.new_empty(rows.size(0), weight.size(0))
    call("thin_linear", rows, weight, out)
    return out.view(*x.shape[:-1], weight.size(0))
