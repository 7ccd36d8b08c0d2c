"""Grouped matmuls. The rows are sorted by group, and group g has those from `bounds[g]` to `bounds[g + 1]`.

The native kernels compute in float32, and widen bfloat16 first.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.native.library import call, require

_ALIGNMENT = 16  # bytes, which PyTorch's kernel needs to divide every row


def _is_aligned(*matrices: Tensor) -> bool:
    return all(max(x.stride()[-2:]) * x.itemsize % _ALIGNMENT == 0 and min(x.shape[-2:]) > 1 for x in matrices)


def _groups(bounds: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))


def _require_native(operator: str, bounds: Tensor, rows: Tensor, other: Tensor, fits: bool) -> None:
    floats = all(x.is_cpu and x.dtype == torch.float32 for x in (rows, other)) and rows.is_contiguous()
    ordered = bounds.dtype == torch.int64 and bounds.is_contiguous() and bool((bounds.diff() >= 0).all())
    covers = ordered and (int(bounds[0]), int(bounds[-1])) == (0, len(rows))
    require(floats and covers and fits, operator, "float32 rows, and bounds that cover them", rows, other, bounds)


@torch.library.custom_op("torchtitan::grouped_matmul", mutates_args=())
def grouped_matmul(lefts: list[Tensor], rights: list[Tensor], bounds: Tensor, native: bool) -> Tensor:
    """The sum over the pairs of [rows, k] times, for each row, its group's matrix in [groups, k, n]."""
    if not len(lefts[0]):
        return _result(lefts, rights)
    if native:
        total = torch.empty_like(_result(lefts, rights), dtype=torch.float32)
        for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            left, right = left.float(), right.float()
            fits = right.shape == (len(bounds) - 1, left.size(1), total.size(1)) and 1 in right.stride()[1:]
            _require_native("grouped_matmul", bounds, left, right, fits and len(left) == len(total))
            call("grouped_matmul", left, right, bounds, total, index > 0)
        return total.to(lefts[0].dtype)
    total = _product(lefts[0], rights[0], bounds)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total += _product(left, right, bounds)
    return total


def _product(left: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
    if _is_aligned(left, right) and right.size(2) * right.itemsize % _ALIGNMENT == 0:
        return F.grouped_mm(left, right, offs=bounds[1:].int())
    return torch.cat([left[rows] @ matrix for rows, matrix in zip(_groups(bounds), right, strict=True)])


@torch.library.custom_op("torchtitan::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, bounds: Tensor, native: bool) -> Tensor:
    """[groups, m, n]: the transpose of each group's rows of `left` [rows, m], times those of `right` [rows, n]."""
    if not len(left):
        return _outer_result(left, right, bounds).zero_()
    if native:
        dtype, left, right = left.dtype, left.float(), right.float()
        _require_native("grouped_outer", bounds, left, right, len(left) == len(right) and right.is_contiguous())
        call("grouped_outer", left, right, bounds, result := _outer_result(left, right, bounds))
        return result.to(dtype)
    if not _is_aligned(left, right):
        return torch.stack([left[rows].T @ right[rows] for rows in _groups(bounds)])
    result = F.grouped_mm(left.T, right, offs=bounds[1:].int())
    # Some GPUs leave the matrix of an empty group unwritten (pytorch#172439).
    return result.masked_fill_((bounds.diff() == 0)[:, None, None], 0) if result.is_cuda else result


def _result(lefts: list[Tensor], rights: list[Tensor], *_: object) -> Tensor:
    return lefts[0].new_empty(len(lefts[0]), rights[0].size(2))


def _outer_result(left: Tensor, right: Tensor, bounds: Tensor, *_: object) -> Tensor:
    return left.new_empty(len(bounds) - 1, left.size(1), right.size(1))


grouped_matmul.register_fake(_result)
grouped_outer.register_fake(_outer_result)
