"""Reads PyTorch's Distributed Checkpoint format by its `.metadata`: torchtitan's checkpoints, and ours of version 1.

Its own `load` is left out: it runs collectives on the training group, and every rank unpickles whatever it reads.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata

from torchtitan.checkpoint.format.manifest import METADATA
from torchtitan.checkpoint.tensors import Box, TensorShard, TensorShards, as_array, overlapping
from torchtitan.errors import InputError
from torchtitan.progress import advance
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import PIECE_BYTES, Folder

_Value = TypeVar("_Value")
_DCP = "torch.distributed.checkpoint"
_PLAIN_DATA = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePosixPath
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and loading runs no code")
        return super().find_class(module, name)


class _ProgressStream(io.BytesIO):
    """Reports progress as it is read, since a large job's metadata takes a minute to unpickle."""

    def read(self, size: int | None = -1, /) -> bytes:
        advance()
        return super().read(size)


class _StoredChunks(NamedTuple):
    boxes: np.ndarray  # [chunks, 2, dimensions]
    places: np.ndarray  # [chunks, 3]: the number of the file, the offset and the length


class DcpSource:
    """A DCP checkpoint. Its metadata is kept as compact arrays, so that one rank can open it and send it on."""

    def __init__(self, folder: Folder, prefix: str = "", metadata: bytes | None = None) -> None:
        """`prefix` is left out of the names that have it. `metadata` is that file, if it has been read already."""
        self._folder = folder
        self._files: list[str] = []
        self.entries: dict[str, _StoredChunks] = {}
        with reported_as(InputError, f"Cannot read {folder / METADATA}"):
            stored: Metadata = _MetadataUnpickler(_ProgressStream(metadata or folder.read(METADATA))).load()
            self._compact(stored)
            tensors = {
                name: entry
                for name, entry in stored.state_dict_metadata.items()
                if isinstance(entry, TensorStorageMetadata)
            }
        self._names = {name.removeprefix(prefix): name for name in tensors}
        self.shapes: Mapping[str, torch.Size] = {name: tensors[full].size for name, full in self._names.items()}
        self.dtypes = {name: tensors[full].properties.dtype for name, full in self._names.items()}

    def _compact(self, stored: Metadata) -> None:
        places: dict[str, dict[Any, Any]] = defaultdict(dict)
        for key, place in stored.storage_data.items():
            places[key.fqn][key.offset] = place
        files: dict[str, int] = {}
        alike: dict[tuple[Any, ...], np.ndarray] = {}
        for name, entry in stored.state_dict_metadata.items():
            chunks: list[ChunkStorageMetadata] = []
            found = list(places[name].values())
            if isinstance(entry, TensorStorageMetadata):
                chunks = [chunk for chunk in entry.chunks if chunk.offsets in places[name]]
                found = [places[name][chunk.offsets] for chunk in chunks]
            sharding = tuple((chunk.offsets, chunk.sizes) for chunk in chunks)
            if sharding not in alike:
                alike[sharding] = as_array(sharding).cumsum(axis=1) if sharding else as_array([])
            rows = [(files.setdefault(each.relative_path, len(files)), each.offset, each.length) for each in found]
            self.entries[name] = _StoredChunks(alike[sharding], np.array(rows, dtype=np.int64))
            advance()
        if outside := [name for name in files if "/" in name]:
            raise ValueError(f"it names the file {outside[0]!r}, which is not in the folder")
        self._files = list(files)

    def read(self, shards: TensorShards) -> None:
        plan: dict[int, list[tuple[int, int, Box, TensorShard]]] = defaultdict(list)
        for name, shard in shards.items():
            boxes, places = self.entries[self._names[name]]
            numbers, covered = overlapping(boxes, shard.box)
            if covered != shard.values.numel():
                raise InputError(f"{self._folder} holds only some of {name}.")
            for number in numbers:
                file, offset, length = places[number].tolist()
                plan[file].append((offset, length, tuple(map(range, *boxes[number].tolist())), shard))
        with reported_as(InputError, f"Cannot read the tensors in {self._folder}"):
            for file, wanted in plan.items():
                with self._folder.reading(self._files[file]) as stream:
                    for offset, length, box, shard in sorted(wanted, key=lambda each: each[0]):
                        values = _load(stream, offset, length)
                        if values.shape != tuple(map(len, box)):
                            raise ValueError(f"{self._files[file]} does not match {METADATA}")
                        shard.take(box, values.detach())

    def number(self, name: str) -> int:
        """Reads an entry that is one whole number, stored as a tensor or not."""
        return self.entry(name, int)

    def entry(self, name: str, convert: Callable[[Any], _Value]) -> _Value:
        """Reads an entry that is stored in one piece, and converts it."""
        with reported_as(InputError, f"Cannot read {name} in {self._folder}"):
            file, offset, length = self.entries[name].places[0].tolist()
            with self._folder.reading(self._files[file]) as stream:
                return convert(_load(stream, offset, length))


def _load(stream: IO[bytes], offset: int, length: int) -> Any:
    """Reads the record first, since `torch.load` would report a failed read as a malformed file."""
    record = io.BytesIO()
    stream.seek(offset)
    while piece := stream.read(min(PIECE_BYTES, length - record.tell())):
        record.write(piece)
        advance()
    record.seek(0)
    return torch.load(record, map_location="cpu", weights_only=True)
