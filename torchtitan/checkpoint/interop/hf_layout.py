"""Moves values between our tensors and Hugging Face's, as an `HFTensor` places them. Experts go one at a time."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torchtitan.checkpoint.interop.hf_names import HFTensor
from torchtitan.checkpoint.interop.rope_order import read_rows, their_rows
from torchtitan.checkpoint.tensors import Box


def _rows(theirs: HFTensor, rows: range) -> Tensor:
    index = their_rows(rows, theirs.rope_rows)
    return theirs.first_row + (index // theirs.run * theirs.stride + index % theirs.run if theirs.run else index)


def read_ours(read: Callable[[Box], Tensor], theirs: HFTensor, box: Box, expert: int = 0) -> Tensor:
    """Returns a box of our tensor, or of that expert's part of it. `read` gives any box of their tensor."""

    def read_matrix(box: Box) -> Tensor:
        box = box[::-1] if theirs.transposed else box
        values = read((range(expert, expert + 1), *box))[0] if theirs.stacked else read(box)
        return values.T if theirs.transposed else values

    rows, columns = box[0], box[1:]
    if theirs.is_in_order:
        return read_matrix((range(theirs.first_row + rows.start, theirs.first_row + rows.stop), *columns))
    return read_rows(read_matrix, _rows(theirs, rows), columns)


def assemble(places: Sequence[HFTensor], ours: Sequence[Tensor]) -> Tensor:
    """Returns their tensor, or one expert's part of it, from all of ours that it holds."""
    first, whole = places[0], ours[0]
    if len(places) > 1 or not first.is_in_order:
        whole = whole.new_empty(sum(map(len, ours)), *whole.shape[1:])
        for theirs, values in zip(places, ours, strict=True):
            whole[_rows(theirs, range(len(values)))] = values
    return whole.T.contiguous() if first.transposed else whole
