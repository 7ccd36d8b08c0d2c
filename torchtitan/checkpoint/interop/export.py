"""Writes stored weights as a Hugging Face folder, with one tensor in memory at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchtitan.checkpoint.interop.hf_config import CONFIG, GENERATION, to_document
from torchtitan.checkpoint.interop.huggingface import DTYPES, INDEX, WEIGHTS, pair_halves, their_name
from torchtitan.checkpoint.tensors import TensorSource, read_whole
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.spec import EMBEDDING

SHARD_BYTES = 4 * 10**9
_MARK = "torchtitan_export"  # in each file's header, with the version of this layout

Writing = Callable[[str], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Export:
    shape: DecoderShape
    architecture: Architecture
    dtype: torch.dtype | None  # None: each tensor's own
    context_length: int
    tokenizer: Mapping[str, str]  # its files, in Hugging Face's format
    bos_id: int | None
    stop_ids: list[int]

    def write(self, source: TensorSource, writing: Writing) -> None:
        """`writing` opens a new file of the folder by name."""
        dtypes = {name: self.dtype or source.dtypes[name] for name in self.shape.spec.tensors()}
        sizes = {name: source.shapes[name].numel() * dtype.itemsize for name, dtype in dtypes.items()}
        shards = list(_shards(sizes))
        files = {f"model-{n:05}-of-{len(shards):05}.safetensors": names for n, names in enumerate(shards, 1)}
        for file, names in files.items():
            with writing(file if len(files) > 1 else WEIGHTS) as stream:
                self._write_shard(source, {name: dtypes[name] for name in names}, stream)

        tokens = {"bos_token_id": self.bos_id, "eos_token_id": self.stop_ids or None}
        if len(self.stop_ids) == 1:
            tokens["eos_token_id"] = self.stop_ids[0]
        dtype = str(dtypes[EMBEDDING]).removeprefix("torch.")
        documents = {
            CONFIG: to_document(self.shape, self.architecture, dtype, self.context_length) | tokens,
            GENERATION: tokens,
        }
        if len(files) > 1:
            places = {their_name(name, self.architecture): file for file, names in files.items() for name in names}
            documents[INDEX] = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
        for name, text in {**texts, **self.tokenizer}.items():
            with writing(name) as stream:
                stream.write(text.encode())

    def _write_shard(self, source: TensorSource, dtypes: Mapping[str, torch.dtype], stream: Any) -> None:
        """The library's writer wants a path and all the tensors at once; this may be a stream to an object store."""
        names = sorted(dtypes, key=lambda name: -dtypes[name].itemsize)  # which keeps each one aligned
        codes, offset = {dtype: code for code, dtype in DTYPES.items()}, 0
        header: dict[str, Any] = {"__metadata__": {"format": "pt", _MARK: "1"}}
        for name in names:
            shape, dtype = source.shapes[name], dtypes[name]
            span = [offset, offset := offset + shape.numel() * dtype.itemsize]
            header[their_name(name, self.architecture)] = {
                "dtype": codes[dtype],
                "shape": list(shape),
                "data_offsets": span,
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        specs = self.shape.spec.tensors()
        for name in names:
            tensor = read_whole(source, name, dtypes[name])
            if head_dim := specs[name].head_dim:
                tensor = pair_halves(tensor, head_dim)
            stream.write(tensor.flatten().view(torch.uint8).numpy().data)


def _shards(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    names: list[str] = []
    for name, size in sizes.items():
        if names and sum(sizes[other] for other in names) + size > SHARD_BYTES:
            yield names
            names = []
        names.append(name)
    yield names


def foreign_contents(folder: Path, tokenizer_names: tuple[str, ...]) -> list[str]:
    """The entries of a folder that no export wrote."""
    entries = sorted(folder.iterdir())
    ours = {entry.name for entry in entries if entry.suffix == ".safetensors" and _is_marked(entry)}
    if ours:
        ours |= {CONFIG, GENERATION, INDEX, *tokenizer_names}
    return [entry.name for entry in entries if entry.name not in ours or not entry.is_file()]


def _is_marked(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as tensors:
            return _MARK in (tensors.metadata() or {})
    except (OSError, SafetensorError):
        return False
