"""Reads Meta's `consolidated.NN.pth` files, one for each of its tensor-parallel ranks. Their names are ours."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.foreign import check_tensors, tensor_shapes
from torchtitan.checkpoint.interop.meta_params import PARAMS, context_length, read_params
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.errors import InputError
from torchtitan.models.families import describe
from torchtitan.models.resolve import shape_from
from torchtitan.models.specs.decoder import EMBEDDING
from torchtitan.models.specs.params import ParamSpec
from torchtitan.progress import advance
from torchtitan.storage.errors import reported_as


class MetaSource:
    def __init__(self, folder: Path, files: list[dict[str, Tensor]], sizes: dict[str, Any]) -> None:
        params = describe(shape_from(sizes)).params
        self._pieces = {name: _pieces(name, params.get(name), files, sizes["n_kv_heads"]) for name in files[0]}
        self._dims, self.dtypes, found = {}, {}, {}
        for name, pieces in self._pieces.items():
            dim = self._dims[name] = _sharded_dimension(params.get(name), pieces[0])
            self.dtypes[name] = pieces[0].dtype
            found[name] = torch.Size(
                size * len(pieces) if at == dim else size for at, size in enumerate(pieces[0].shape)
            )
        self.vocab_size = sizes["vocab_size"] or next(iter(found.get(EMBEDDING, ())), 0)
        self.shapes = tensor_shapes(shape_from(sizes | {"vocab_size": self.vocab_size}))
        check_tensors(found, self.shapes, f"the {len(files)} consolidated.*.pth of {folder}", f"its {PARAMS}")

    def read(self, parts: TensorShards) -> None:
        for name, part in parts.items():
            dim, box = self._dims[name], [slice(axis.start, axis.stop) for axis in part.box]
            wanted = part.box[dim]
            for index, piece in enumerate(self._pieces[name]):
                offset = index * piece.size(dim)
                start, stop = max(wanted.start, offset), min(wanted.stop, offset + piece.size(dim))
                if start < stop:
                    box[dim] = slice(start - offset, stop - offset)
                    part.values.narrow(dim, start - wanted.start, stop - start).copy_(piece[tuple(box)])
                    advance()


def open_meta(folder: Path) -> tuple[State, MetaSource]:
    sizes, paths = read_params(folder / PARAMS), sorted(folder.glob("consolidated.*.pth"))
    for index, path in enumerate(paths or [folder]):
        if path.name != (expected := f"consolidated.{index:02}.pth"):
            raise InputError(f"{folder / expected} is missing.")
    files = [_load(path) for path in paths]
    for path, file in zip(paths, files, strict=True):
        check_tensors(_shapes(file), _shapes(files[0]), path, f"those in {paths[0].name}")
    source = MetaSource(folder, files, sizes)
    hints = {"stop_ids": [], "context_length": context_length(folder / PARAMS)}
    return State(sizes | {"vocab_size": source.vocab_size}, hints=hints), source


def _load(path: Path) -> dict[str, Tensor]:
    with reported_as(InputError, f"{path} is cut short, damaged or unreadable"):
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise InputError(f"{path} holds more than tensors, and an import runs no code.") from None
    advance()
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} should hold tensors by name.")
    if whole := [name for name, tensor in tensors.items() if not tensor.is_floating_point()]:
        raise InputError(f"{path}: {whole[0]} has dtype {tensors[whole[0]].dtype}. Quantised models do not load.")
    return {str(name): tensor.detach() for name, tensor in tensors.items() if not str(name).endswith("rope.freqs")}


def _shapes(file: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in file.items()}


def _pieces(name: str, param: ParamSpec | None, files: list[dict[str, Tensor]], n_kv_heads: int) -> list[Tensor]:
    """Returns the distinct shards of a tensor. `param` is None if the model has no such tensor."""
    pieces = [file[name] for file in files]
    if param is None or param.tp_dim is None:
        return pieces[:1]
    if name.endswith((".wk.weight", ".wv.weight")):  # with more files than such heads, neighbours repeat a head
        return pieces[:: max(1, len(files) // n_kv_heads)]
    return pieces


def _sharded_dimension(param: ParamSpec | None, piece: Tensor) -> int:
    """Meta's tensor parallelism splits as ours does, except that Llama 2 splits the embedding along its width."""
    if param is None or param.tp_dim is None:
        return 0
    return 1 if param.role == "embedding" and piece.shape[1:] != param.shape[1:] else param.tp_dim
