"""The operators of `matmul.cpp`."""

import torch
from torch import Tensor

from torchtitan.kernels.native.library import call, require


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    tensors = left, right, out
    require(all(x.is_cpu and x.dtype == torch.float32 for x in tensors), "matmul", "float32 on the CPU", *tensors)
    fits = left.ndim == right.ndim == 2 and left.size(1) == len(right) and out.shape == (len(left), right.size(1))
    require(fits and out.is_contiguous(), "matmul", "[m, k], [k, n] and a contiguous [m, n]", *tensors)
    if left.numel() and right.numel():
        call("matmul", *(x if 1 in x.stride() else x.contiguous() for x in (left, right)), out, add)
    elif not add:
        out.zero_()


def _result(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    return lefts[0].new_empty(lefts[0].size(0), rights[0].size(-1))


@torch.library.custom_op("torchtitan::matmul", mutates_args=(), device_types="cpu")
def matmul(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """The sum of the pairs' matmuls."""
    out = _result(lefts, rights)
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        _multiply(left, right, out, add=index > 0)
    return out


@torch.library.custom_op("torchtitan::add_matmul", mutates_args=("total",), device_types="cpu")
def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    _multiply(left, right, total, add=True)


matmul.register_fake(_result)
