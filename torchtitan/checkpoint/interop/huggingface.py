"""Reads a Hugging Face model's safetensors as our tensors, a slice at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.folders import reported_as
from torchtitan.checkpoint.interop.foreign import check_tensors, tensor_shapes
from torchtitan.checkpoint.interop.hf_config import CONFIG, read_hints, read_json, read_sizes
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import Part, Parts
from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.models.resolve import shape_from
from torchtitan.models.spec import EMBEDDING, HEAD
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "norm": "model.norm",
    "output": "lm_head",
}


def their_name(name: str, architecture: Architecture) -> str:
    match = re.fullmatch(r"(layers\.\d+\.)?(.+)\.(weight|bias)", name)
    assert match
    module = architecture.modules.get(match[2]) or _MODULES[match[2]]
    return f"{'model.' + match[1] if match[1] else ''}{module}.{match[3]}"


def pair_neighbours(rows: Tensor, head_dim: int) -> Tensor:
    """Their RoPE pairs a head's channel i with i + head_dim / 2; ours, 2i with 2i + 1. `rows` are whole heads."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def pair_halves(rows: Tensor, head_dim: int) -> Tensor:
    return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


class _Stored(NamedTuple):
    file: Path
    name: str
    shape: torch.Size
    dtype: torch.dtype


class SafetensorsSource:
    def __init__(self, folder: Path, shape: DecoderShape, architecture: Architecture) -> None:
        """Checks every name, shape and file's length, so that a read does not fail half-way."""
        self.shapes, self._specs = tensor_shapes(shape), shape.spec.tensors()
        theirs = {name: their_name(name, architecture) for name in (*self.shapes, HEAD)}
        stored = _stored_tensors(folder)
        embedding, head = theirs[EMBEDDING], theirs[HEAD]
        self._tied_head = None
        if shape.spec.tie_embeddings and head in stored:  # a tied matrix is saved under either name, or both
            self._tied_head = stored.pop(head)
            if stored.setdefault(embedding, self._tied_head).shape != self._tied_head.shape:
                stored[head] = self._tied_head
        found = {name: tensor.shape for name, tensor in stored.items()}
        check_tensors(found, {theirs[name]: size for name, size in self.shapes.items()}, folder, f"its {CONFIG}")
        self._stored = {name: stored[theirs[name]] for name in self.shapes}
        self.dtypes = {name: tensor.dtype for name, tensor in self._stored.items()}

    def read(self, parts: Parts) -> None:
        # The embedding matrix first: it alone can still fail a check, against a tied head.
        for name, part in sorted(parts.items(), key=lambda item: item[0] != EMBEDDING):
            if part.values.numel():
                part.values.copy_(self._values(name, part))
                advance()

    def _values(self, name: str, part: Part) -> Tensor:
        rows, *rest = part.box
        if size := self._specs[name].head_dim:
            heads = range(rows.start // size * size, -(-rows.stop // size) * size)
            whole = pair_neighbours(_read_box(self._stored[name], (heads, *rest)), size)
            return whole[rows.start - heads.start : rows.stop - heads.start]
        values = _read_box(self._stored[name], part.box)
        if name == EMBEDDING and self._tied_head and not torch.equal(values, _read_box(self._tied_head, part.box)):
            raise InputError(
                f"{self._tied_head.file.with_name(CONFIG)} says tie_word_embeddings, but {self._tied_head.name} "
                "differs from the embedding. Set it to false there."
            )
        return values


def open_huggingface(folder: Path) -> tuple[State, SafetensorsSource]:
    sizes = read_sizes(folder / CONFIG)
    shape = shape_from(sizes)
    architecture = family_of(shape).huggingface
    assert isinstance(shape, DecoderShape) and architecture
    if dropout := read_json(folder / CONFIG).get("attention_dropout"):
        logger.warning(
            f"note: {folder / CONFIG} has attention_dropout = {shown(dropout)}, which training here leaves out."
        )
    return State(sizes, hints=read_hints(folder)), SafetensorsSource(folder, shape, architecture)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    from safetensors import safe_open

    with reported_as(InputError, f"Cannot read {file}"):
        if not file.is_file():
            raise InputError(f"{file} is missing. Download the model again.")
    with reported_as(InputError, f"{file} is cut short, damaged or unreadable"), safe_open(file, "pt") as tensors:
        yield tensors


def _read_box(tensor: _Stored, box: tuple[range, ...]) -> Tensor:
    # A mapping of its own for each, so that the pages that were read do not stay resident.
    with _opened(tensor.file) as file:
        return file.get_slice(tensor.name)[tuple(slice(axis.start, axis.stop) for axis in box)]


def _stored_tensors(folder: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for path in _weight_files(folder):
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if name.endswith("rotary_emb.inv_freq"):  # older versions saved it; it follows from the sizes
                    continue
                tensor = file.get_slice(name)
                if name in stored:
                    raise InputError(f"{name} is in both {stored[name].file} and {path.name}.")
                if tensor.get_dtype() not in DTYPES:
                    raise InputError(f"{path}: {name} has dtype {tensor.get_dtype()}. Quantised models do not load.")
                stored[name] = _Stored(path, name, torch.Size(tensor.get_shape()), DTYPES[tensor.get_dtype()])
        advance()
    return stored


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
