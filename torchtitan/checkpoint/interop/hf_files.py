"""The safetensors files of a Hugging Face folder. Each header is read once, and then any box of any tensor."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtitan.checkpoint.interop.hf_config import read_json
from torchtitan.checkpoint.tensors import Box
from torchtitan.errors import InputError, shown
from torchtitan.progress import advance
from torchtitan.storage.errors import reported_as

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
FLOAT8 = torch.float8_e4m3fn
_READABLE = DTYPES | {"F8_E4M3": FLOAT8}
_SCALES = "_scale_inv"  # follows the name of a float8 weight
_DAMAGED = "is cut short, damaged or unreadable"


class StoredTensor(NamedTuple):
    file: Path
    name: str
    shape: torch.Size
    dtype: torch.dtype
    offset: int  # in the file

    def read(self, box: Box) -> Tensor:
        # A mapping of its own for each, so that the pages that were read do not stay resident.
        with reported_as(InputError, f"{self.file} {_DAMAGED}"):
            whole = np.memmap(self.file, f"i{self.dtype.itemsize}", "r", self.offset, tuple(self.shape))
            return torch.from_numpy(np.array(whole[tuple(slice(axis.start, axis.stop) for axis in box)])).view(
                self.dtype
            )


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        entries, start = _header(path)
        for name, entry in entries.items():
            # Older versions saved the frequencies, which follow from the sizes.
            if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):
                continue
            if name in stored:
                raise InputError(f"{name} is in both {stored[name].file} and {path.name}.")
            if (dtype := _READABLE.get(entry["dtype"])) is None:
                raise InputError(
                    f"{path}: {name} has dtype {entry['dtype']}. Of quantised models, only block-scaled float8 loads."
                )
            stored[name] = StoredTensor(path, name, torch.Size(entry["shape"]), dtype, start + entry["data_offsets"][0])
        advance()
    return stored


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """Returns the file's entries, and where the tensors begin."""
    from safetensors import safe_open

    with reported_as(InputError, f"Cannot read {file}"):
        if not file.is_file():
            raise InputError(f"{file} is missing. Download the model again.")
    # The library checks the header against the file's length, but does not tell the offsets.
    with reported_as(InputError, f"{file} {_DAMAGED}"), safe_open(file, "pt"), file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(length)), 8 + length


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has no {WEIGHTS} or {INDEX}. If its weights are in pytorch_model.bin, which can run code when "
            "loaded, save them again as safetensors."
        )
    entries = read_json(folder / INDEX).get("weight_map")
    if not isinstance(entries, dict) or not all(isinstance(entry, str) for entry in entries.values()):
        raise InputError(f"{folder / INDEX} should have a weight_map from tensors to the names of files.")
    # The hub's cache links each file of a snapshot to a blob elsewhere in the cache.
    home = folder.resolve()
    if home.parent.name == "snapshots" and home.parent.parent.name.startswith("models--"):
        home = home.parents[2]
    for entry in set(entries.values()):
        path = PurePosixPath(entry)
        if path.is_absolute() or ".." in path.parts or "\0" in entry or home not in (folder / entry).resolve().parents:
            raise InputError(f"{folder / INDEX} names {shown(entry)}, which leads out of its folder.")
    return sorted({folder / entry for entry in entries.values()})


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


def with_scales(
    stored: dict[str, StoredTensor], block: tuple[int, ...] | None
) -> dict[str, StoredTensor | BlockScaled]:
    """Each float8 matrix and its scales become one tensor. `block` is from the model's `quantization_config`."""
    tensors: dict[str, StoredTensor | BlockScaled] = dict(stored)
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
