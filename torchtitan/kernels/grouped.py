"""Grouped matmuls. The rows are sorted by group, and group g has those from `bounds[g]` to `bounds[g + 1]`.

The native kernels compute in float32, and widen bfloat16 first. They alone take `picks`, which make an operand stand
for `operand[picks]`, and read its rows where they lie.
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


def _count(rows: Tensor, picks: Tensor | None) -> int:
    return len(rows if picks is None else picks)


def _check_rows(operator: str, rows: Tensor, picks: Tensor | None, bounds: Tensor) -> None:
    indices = [bounds] if picks is None else [bounds, picks]
    typed = all(x.is_cpu and x.ndim == 1 and x.dtype == torch.int64 and x.is_contiguous() for x in indices)
    require(
        typed and rows.is_cpu and rows.ndim == 2, operator, "a matrix and int64 indices, on the CPU", rows, *indices
    )
    covers = bool((bounds.diff() >= 0).all()) and (int(bounds[0]), int(bounds[-1])) == (0, _count(rows, picks))
    require(covers, operator, "rows, and bounds that cover them", rows, *indices)
    if picks is not None:
        require(int(picks.min()) >= 0 and int(picks.max()) < len(rows), operator, "picks among the rows", rows, picks)


def _native_rows(operator: str, rows: Tensor, picks: Tensor | None, bounds: Tensor) -> Tensor:
    _check_rows(operator, rows, picks, bounds)
    require(rows.size(1) > 0, operator, "rows that are not empty", rows)
    return rows.float().contiguous()


def _native_pairs(
    operator: str, lefts: list[Tensor], rights: list[Tensor], picks: Tensor | None, bounds: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    lefts, rights = [_native_rows(operator, left, picks, bounds) for left in lefts], [x.float() for x in rights]
    for left, right in zip(lefts, rights, strict=True):
        fits = right.shape == (len(bounds) - 1, left.size(1), rights[0].size(-1)) and 1 in right.stride()[1:]
        require(fits and right.is_cpu, operator, "a matrix for each group", left, right)
    return lefts, rights


@torch.library.custom_op("torchtitan::grouped_matmul", mutates_args=())
def grouped_matmul(
    lefts: list[Tensor], rights: list[Tensor], bounds: Tensor, native: bool, picks: Tensor | None = None
) -> Tensor:
    """Returns the sum over the pairs of [rows, k] times, for each row, its group's matrix in [groups, k, n]."""
    if not _count(lefts[0], picks):
        return _result(lefts, rights, bounds, native, picks)
    if native:
        total = torch.empty_like(_result(lefts, rights, bounds, native, picks), dtype=torch.float32)
        rows, matrices = _native_pairs("grouped_matmul", lefts, rights, picks, bounds)
        call("grouped_matmul", rows, picks, matrices, len(rows), bounds, total)
        return total.to(lefts[0].dtype)
    assert picks is None
    total = _product(lefts[0], rights[0], bounds)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total += _product(left, right, bounds)
    return total


@torch.library.custom_op("torchtitan::combined_matmul", mutates_args=(), device_types="cpu")
def combined_matmul(lefts: list[Tensor], rights: list[Tensor], bounds: Tensor, places: Tensor, count: int) -> Tensor:
    """Returns [count, n], with each row of the native `grouped_matmul` added to the row that `places` names."""
    total = torch.zeros_like(_combined_result(lefts, rights, bounds, places, count), dtype=torch.float32)
    if len(lefts[0]) and total.size(1):
        rows, matrices = _native_pairs("combined_matmul", lefts, rights, None, bounds)
        _check_rows("combined_matmul", total, places, bounds)
        in_order = bool(torch.isin((places.diff() < 0).nonzero() + 1, bounds).all())
        require(in_order, "combined_matmul", "places that ascend within each group", places, bounds)
        call("combined_matmul", rows, matrices, len(rows), bounds, places, total)
    return total.to(lefts[0].dtype)


def _product(left: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
    if _is_aligned(left, right) and right.size(2) * right.itemsize % _ALIGNMENT == 0:
        return F.grouped_mm(left, right, offs=bounds[1:].int())
    return torch.cat([left[rows] @ matrix for rows, matrix in zip(_groups(bounds), right, strict=True)])


@torch.library.custom_op("torchtitan::grouped_outer", mutates_args=())
def grouped_outer(
    left: Tensor,
    right: Tensor,
    bounds: Tensor,
    native: bool,
    left_picks: Tensor | None = None,
    right_picks: Tensor | None = None,
) -> Tensor:
    """Returns [groups, m, n]: each group's rows of `left` [rows, m], transposed, times those of `right` [rows, n]."""
    if not _count(left, left_picks):
        return _outer_result(left, right, bounds).zero_()
    if native:
        dtype, left = left.dtype, _native_rows("grouped_outer", left, left_picks, bounds)
        right, result = _native_rows("grouped_outer", right, right_picks, bounds), _outer_result(left, right, bounds)
        call("grouped_outer", left, left_picks, right, right_picks, bounds, result)
        return result.to(dtype)
    assert left_picks is None and right_picks is None
    if not _is_aligned(left, right):
        return torch.stack([left[rows].T @ right[rows] for rows in _groups(bounds)])
    result = F.grouped_mm(left.T, right, offs=bounds[1:].int())
    # Some GPUs leave the matrix of an empty group unwritten (pytorch#172439).
    return result.masked_fill_((bounds.diff() == 0)[:, None, None], 0) if result.is_cuda else result


def _result(
    lefts: list[Tensor], rights: list[Tensor], bounds: Tensor, native: bool, picks: Tensor | None = None
) -> Tensor:
    return lefts[0].new_empty(_count(lefts[0], picks), rights[0].size(2))


def _combined_result(lefts: list[Tensor], rights: list[Tensor], bounds: Tensor, places: Tensor, count: int) -> Tensor:
    return lefts[0].new_empty(count, rights[0].size(2))


def _outer_result(left: Tensor, right: Tensor, bounds: Tensor, *_: object) -> Tensor:
    return left.new_empty(len(bounds) - 1, left.size(1), right.size(1))


grouped_matmul.register_fake(_result)
combined_matmul.register_fake(_combined_result)
grouped_outer.register_fake(_outer_result)
