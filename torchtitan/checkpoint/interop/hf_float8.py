"""Block-scaled float8 weights, as DeepSeek-V3 is published: each block of a matrix has one factor."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.hf_files import FLOAT8, Stored
from torchtitan.checkpoint.tensors import Box
from torchtitan.errors import InputError

_SCALES = "_scale_inv"  # follows the weight's name


class BlockScaled(NamedTuple):
    values: Stored
    scales: Stored
    block: tuple[int, ...]  # the blocks at the lower and right edges may be smaller

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        """For whoever keeps each tensor's own. It is what such a model computes in."""
        return torch.bfloat16

    def read(self, box: Box) -> Tensor:
        """In float32."""
        rows, columns = (
            torch.arange(axis.start, axis.stop) // size for axis, size in zip(box, self.block, strict=True)
        )
        scales = self.scales.read(tuple(range(int(axis[0]), int(axis[-1]) + 1) for axis in (rows, columns))).float()
        return self.values.read(box).float().mul_(scales[:, columns - columns[0]][rows - rows[0]])


def with_scales(stored: dict[str, Stored], block: tuple[int, ...] | None) -> dict[str, Stored | BlockScaled]:
    """Each float8 matrix and its scales become one tensor. `block` is from the model's `quantization_config`."""
    tensors: dict[str, Stored | BlockScaled] = dict(stored)
    for name, values in stored.items():
        if values.dtype != FLOAT8:
            continue
        where = f"{values.file}: {name} is in float8"
        if block is None:
            raise InputError(f"{where}, but the model has no quantization_config to say how it is scaled.")
        if len(values.shape) != len(block):
            raise InputError(f"{where}, which is read only for matrices. Save the experts one by one.")
        grid = [-(-size // step) for size, step in zip(values.shape, block, strict=True)]
        if (scales := stored.get(name + _SCALES)) is None or list(scales.shape) != grid:
            found = "is missing" if scales is None else f"is {list(scales.shape)}"
            raise InputError(f"{where}, so blocks of {list(block)} need a {name}{_SCALES} of {grid}, which {found}.")
        tensors[name] = BlockScaled(values, scales, block)
        del tensors[scales.name]
    return tensors
