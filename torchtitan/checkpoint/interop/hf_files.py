"""The safetensors files of a Hugging Face folder. Each header is read once, and then any box of any tensor."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtitan.checkpoint.interop.hf_config import INDEX, WEIGHTS, read_json
from torchtitan.checkpoint.tensors import Box
from torchtitan.errors import InputError, shown
from torchtitan.progress import advance
from torchtitan.storage.errors import reported_as

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
FLOAT8 = torch.float8_e4m3fn
_READABLE = DTYPES | {"F8_E4M3": FLOAT8, "U8": torch.uint8}
QUANTISED = "Of quantised models, only block-scaled float8 and MXFP4 load."
_DAMAGED = "is cut short, damaged or unreadable"


class Readable(Protocol):
    """A tensor of the model, however its files hold it."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, box: Box) -> Tensor: ...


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


class Concatenated(NamedTuple):
    """A tensor whose rows are stored in several."""

    pieces: list[Readable]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].dtype

    def read(self, box: Box) -> Tensor:
        start, stop, found = box[0].start, box[0].stop, []
        for piece in self.pieces:
            if rows := range(max(start, 0), min(stop, piece.shape[0])):
                found.append(piece.read((rows, *box[1:])))
            start, stop = start - piece.shape[0], stop - piece.shape[0]
        return torch.cat(found)


def stored_tensors(folder: Path, is_wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        entries, start = _header(path)
        for name, entry in entries.items():
            # Older versions saved the frequencies, which follow from the sizes.
            if name == "__metadata__" or name.endswith("rotary_emb.inv_freq") or not is_wanted(name):
                continue
            if name in stored:
                raise InputError(f"{name} is in both {stored[name].file} and {path.name}.")
            if (dtype := _READABLE.get(entry["dtype"])) is None:
                raise InputError(f"{path}: {name} has dtype {entry['dtype']}. {QUANTISED}")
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
