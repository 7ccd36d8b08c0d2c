"""Quantised tensors of a Hugging Face folder, which are multiplied out as they are read."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.hf_files import FLOAT8, QUANTISED, Readable, StoredTensor
from torchtitan.checkpoint.tensors import Box
from torchtitan.errors import InputError

_FLOAT8_SCALES = "_scale_inv"  # follows the name of a float8 weight
_BLOCKS, _SCALES = "_blocks", "_scales"  # follow the name of an MXFP4 weight
_BLOCK, _EXPONENT_BIAS = 32, 127
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the first eight codes. The others are their negatives.


class BlockScaled(NamedTuple):
    """A float8 matrix as DeepSeek-V3 is published, in which each block has one factor."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]  # the blocks at the lower and right edges may be smaller

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that such a model computes in, and that an import keeps."""
        return torch.bfloat16

    def read(self, box: Box) -> Tensor:
        """Returns the scaled values in float32."""
        rows, columns = (
            torch.arange(axis.start, axis.stop) // size for axis, size in zip(box, self.block, strict=True)
        )
        scales = self.scales.read(tuple(range(int(axis[0]), int(axis[-1]) + 1) for axis in (rows, columns))).float()
        return self.values.read(box).float().mul_(scales[:, columns - columns[0]][rows - rows[0]])


class MXFP4(NamedTuple):
    """Experts' matrices as gpt-oss is published, in which 32 inputs of four bits share a power of two.

    It reads as [experts, in, out].
    """

    blocks: StoredTensor  # [experts, out, in / 32, 16], with the even input in a byte's low bits
    scales: StoredTensor  # [experts, out, in / 32]

    @property
    def shape(self) -> torch.Size:
        experts, outputs, blocks = self.scales.shape
        return torch.Size([experts, blocks * _BLOCK, outputs])

    @property
    def dtype(self) -> torch.dtype:
        """It holds every value exactly."""
        return torch.bfloat16

    def read(self, box: Box) -> Tensor:
        experts, inputs, outputs = box
        blocks = range(inputs.start // _BLOCK, -(-inputs.stop // _BLOCK))
        magnitudes, pairs = torch.tensor(_MAGNITUDES), self.blocks.read((experts, outputs, blocks, range(_BLOCK // 2)))
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2).int()
        exponents = self.scales.read((experts, outputs, blocks)).float() - _EXPONENT_BIAS
        values = torch.cat([magnitudes, -magnitudes])[codes].mul_(exponents.exp2()[..., None])
        return values.flatten(-2).narrow(-1, inputs.start % _BLOCK, len(inputs)).mT


def dequantized(stored: Mapping[str, StoredTensor], float8_block: tuple[int, ...] | None) -> dict[str, Readable]:
    """Each quantised tensor and its scales become one. `float8_block` is from the model's `quantization_config`."""
    tensors: dict[str, Readable] = dict(stored)
    for name, values in stored.items():
        if values.dtype == FLOAT8:
            tensors[name] = _block_scaled(values, stored.get(name + _FLOAT8_SCALES), float8_block)
            del tensors[name + _FLOAT8_SCALES]
        elif values.dtype == torch.uint8 and name.endswith(_BLOCKS):
            stem = name.removesuffix(_BLOCKS)
            if stem in stored:
                raise InputError(f"{values.file}: {name} is also there as {stem}, which is not quantised.")
            tensors[stem] = _mxfp4(values, stored.get(stem + _SCALES))
            del tensors[name], tensors[stem + _SCALES]
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:
            raise InputError(f"{stored[name].file}: {name} has dtype U8. {QUANTISED}")
    return tensors


def _block_scaled(values: StoredTensor, scales: StoredTensor | None, block: tuple[int, ...] | None) -> BlockScaled:
    where = f"{values.file}: {values.name} is in float8"
    if block is None:
        raise InputError(f"{where}, but the model has no quantization_config to say how it is scaled.")
    if len(values.shape) != len(block):
        raise InputError(f"{where}, which is read only for matrices. Save the experts one by one.")
    grid = [-(-size // step) for size, step in zip(values.shape, block, strict=True)]
    if scales is None or list(scales.shape) != grid:
        found = "is missing" if scales is None else f"is {list(scales.shape)}"
        raise InputError(
            f"{where}, so blocks of {list(block)} need a {values.name}{_FLOAT8_SCALES} of {grid}, which {found}."
        )
    return BlockScaled(values, scales, block)


def _mxfp4(blocks: StoredTensor, scales: StoredTensor | None) -> MXFP4:
    where, grid = f"{blocks.file}: {blocks.name} is {list(blocks.shape)}", blocks.shape[:-1]
    if len(grid) != 3 or blocks.shape[-1] != _BLOCK // 2:
        raise InputError(f"{where}, but MXFP4 blocks are [experts, outputs, inputs / {_BLOCK}, {_BLOCK // 2}].")
    if scales is None or (scales.shape, scales.dtype) != (grid, torch.uint8):
        raise InputError(f"{where}, so it needs a {blocks.name.removesuffix(_BLOCKS)}{_SCALES} of {list(grid)} in U8.")
    return MXFP4(blocks, scales)
