"""Writes stored weights as a Hugging Face folder, with one tensor or one expert's matrix in memory at a time."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import xxhash

from torchtitan.checkpoint.interop.hf_config import CONFIG, GENERATION, INDEX, WEIGHTS
from torchtitan.checkpoint.interop.hf_files import DTYPES
from torchtitan.checkpoint.interop.hf_layout import assemble
from torchtitan.checkpoint.interop.hf_names import HFTensor, copied_tensors, empty_tensors, hf_tensors
from torchtitan.checkpoint.tensors import TensorSource, read_box, read_whole
from torchtitan.errors import InputError
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.specs.decoder import EMBEDDING, EXPERT_BIAS

SHARD_BYTES = 4 * 10**9
# Each file's header has the version of this layout, the id of the run, and a digest of each of the other files.
MARK, RUN_MARK, FILES_MARK = "torchtitan_export", "torchtitan_run", "torchtitan_files"

Writing = Callable[[str], AbstractContextManager[Any]]


class _Entry(NamedTuple):
    """One tensor of the folder."""

    theirs: HFTensor
    dtype: torch.dtype
    parts: Mapping[str, HFTensor]  # our tensors in it, with their places. With none, it is zeros.
    expert: int | None = None  # if it holds that expert alone

    @property
    def size(self) -> int:
        return math.prod(self.theirs.shape) * self.dtype.itemsize

    def chunks(self, source: TensorSource) -> Iterator[torch.Tensor]:
        """Yields its values in order, and stacked experts one at a time."""
        if not self.parts:
            yield torch.zeros(self.theirs.shape, dtype=self.dtype)
            return
        for expert in range(self.theirs.shape[0]) if self.theirs.stacked else [self.expert]:
            yield assemble(list(self.parts.values()), [self._read(source, name, expert) for name in self.parts])

    def read(self, source: TensorSource) -> torch.Tensor:
        return torch.stack(list(self.chunks(source))) if self.theirs.stacked else next(self.chunks(source))

    def _read(self, source: TensorSource, name: str, expert: int | None) -> torch.Tensor:
        if expert is None:
            return read_whole(source, name, self.dtype)
        return read_box(source, name, (range(expert, expert + 1), *map(range, source.shapes[name][1:])), self.dtype)[0]


@dataclass(frozen=True)
class Export:
    shape: DecoderShape
    architecture: Architecture
    dtype: torch.dtype | None  # None: each tensor's own
    config: Mapping[str, Any]  # `config.json`, but for the dtype
    generation: Mapping[str, Any]
    tokenizer: Mapping[str, str]  # its files, in Hugging Face's format

    def check(self, source: TensorSource) -> None:
        """Refuses routers with a bias that the architecture has no place for."""
        if self.architecture.expert_bias:
            return
        for name in self.shape.spec.buffers(EXPERT_BIAS):
            if name in source.shapes and read_whole(source, name).any():
                raise InputError(
                    f"This model cannot be written for Hugging Face: {name} is not zero, and the routers of a "
                    f"{self.architecture.class_name} have no bias. Only a model that trained with "
                    "model.moe.bias_update_rate = 0 has none."
                )

    def write(self, source: TensorSource, writing: Writing, run_id: str | None = None) -> None:
        """`writing` opens a new file of the folder by name."""
        self.check(source)
        shards = list(_shards(self._entries(source)))
        files = {f"model-{n:05}-of-{len(shards):05}.safetensors": entries for n, entries in enumerate(shards, 1)}
        dtype = str(self.dtype or source.dtypes[EMBEDDING]).removeprefix("torch.")
        documents = {CONFIG: {**self.config, "dtype": dtype, "torch_dtype": dtype}, GENERATION: self.generation}
        if len(files) > 1:
            places = {entry.theirs.name: file for file, entries in files.items() for entry in entries}
            total = sum(entry.size for entries in shards for entry in entries)
            documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": places}
        texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
        small = {name: text.encode() for name, text in {**texts, **self.tokenizer}.items()}
        metadata = export_marks(small, run_id)
        for file, entries in files.items():
            with writing(file if len(files) > 1 else WEIGHTS) as stream:
                _write_shard(source, entries, metadata, stream)
        for name, content in small.items():
            with writing(name) as stream:
                stream.write(content)

    def readers(self, source: TensorSource) -> dict[str, Callable[[], torch.Tensor]]:
        """Returns, for each tensor of the folder, a function that reads it in its stored dtype."""
        entries = replace(self, dtype=None)._entries(source)
        return {entry.theirs.name: functools.partial(entry.read, source) for entry in entries}

    def _entries(self, source: TensorSource) -> Iterator[_Entry]:
        spec, architecture = self.shape.spec, self.architecture
        params, biases = spec.tensors(), spec.buffers(EXPERT_BIAS)
        entries: dict[str, _Entry] = {}
        for name, places in hf_tensors(spec, architecture).items():
            if name in biases:  # rounding it would change the routing
                dtype = source.dtypes.get(name, torch.float32)
                entries[name] = _Entry(places[0], dtype, {name: places[0]} if name in source.shapes else {})
                continue
            for expert, theirs in enumerate(places):
                parts = {**(entries[theirs.name].parts if theirs.name in entries else {}), name: theirs}
                dtype = self.dtype or functools.reduce(torch.promote_types, (source.dtypes[part] for part in parts))
                entries[theirs.name] = _Entry(theirs, dtype, parts, expert if params[name].routed else None)
        yield from entries.values()
        for copy, name in copied_tensors(spec, architecture).items():
            theirs = HFTensor(copy, params[name].shape)
            yield _Entry(theirs, self.dtype or source.dtypes[name], {name: theirs})
        for theirs in empty_tensors(spec, architecture):
            yield _Entry(theirs, self.dtype or source.dtypes[EMBEDDING], {})


def export_marks(small_files: Mapping[str, bytes], run_id: str | None) -> dict[str, str]:
    """Returns the metadata of an export's files of tensors."""
    digests = json.dumps({name: xxhash.xxh3_64_hexdigest(content) for name, content in small_files.items()})
    return {"format": "pt", MARK: "1", FILES_MARK: digests, **({RUN_MARK: run_id} if run_id else {})}


def _write_shard(source: TensorSource, entries: list[_Entry], metadata: Mapping[str, str], stream: Any) -> None:
    """The library's writer wants a path and all the tensors at once; this may be a stream to an object store."""
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # which keeps each one aligned
    codes, offset = {dtype: code for code, dtype in DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": metadata}
    for entry in entries:
        span = [offset, offset + entry.size]
        offset += entry.size
        header[entry.theirs.name] = {"dtype": codes[entry.dtype], "shape": entry.theirs.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for entry in entries:
        for chunk in entry.chunks(source) if entry.size else ():
            stream.write(chunk.flatten().view(torch.uint8).numpy().data)


def _shards(entries: Iterator[_Entry]) -> Iterator[list[_Entry]]:
    shard: list[_Entry] = []
    size = 0
    for entry in entries:
        if shard and size + entry.size > SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(entry)
        size += entry.size
    yield shard
