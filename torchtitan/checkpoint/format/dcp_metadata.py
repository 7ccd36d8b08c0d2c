"""Writes the `.metadata` by which `torch.distributed.checkpoint.load` finds each shard. Our own loads do not need it.

It is a pickle with two objects for every shard: 2.8 million of them for 405B on 512 ranks, which would take `pickle`
gigabytes and most of a minute. So the instructions that will make those objects are written directly, from arrays.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata

from torchtitan.checkpoint.format.index import FileContents, ShardFile, ShardIndex, ShardRecord, padded

_PROTOCOL = 3  # the last that has no frames and names each slot of its memo, so that pickles can be joined
_DCP = b"torch.distributed.checkpoint"
# Slots of the memo. A pickled name or size uses the first few for itself.
_KEY_CLASS, _PLACE_CLASS, _NAME, _FIRST_FREE = 253, 254, 255, 256

# One item of `Metadata.storage_data`: `MetadataIndex(name, starts): _StorageInfo(file, offset, length)`.
_LONG = pickle.LONG1 + bytes([8])
_ITEM: list[bytes | tuple[str, str]] = [
    pickle.BINGET + bytes([_KEY_CLASS]) + pickle.BINGET + bytes([_NAME]) + pickle.LONG_BINGET,
    ("starts", "<u4"),
    pickle.TUPLE2 + pickle.REDUCE + pickle.BINGET + bytes([_PLACE_CLASS]) + pickle.LONG_BINGET,
    ("file", "<u4"),
    _LONG,
    ("offset", "<i8"),
    _LONG,
    ("length", "<i8"),
    pickle.TUPLE3 + pickle.REDUCE,
]


def metadata_pieces(index: ShardIndex) -> Iterator[bytes]:
    """Yields the pickle of `Metadata(entries, None, storage_data)`."""
    yield pickle.PROTO + bytes([_PROTOCOL]) + _global(b"metadata", b"Metadata")
    yield _pushed(_entries(index)) + pickle.NONE + pickle.EMPTY_DICT
    yield _global(b"metadata", b"MetadataIndex") + _memoized(_KEY_CLASS)
    yield _global(b"filesystem", b"_StorageInfo") + _memoized(_PLACE_CLASS)
    for contents, files in index.items():
        yield from _storage_data(contents, files)
    yield pickle.TUPLE3 + pickle.REDUCE + pickle.STOP


def _entries(index: ShardIndex) -> dict[str, TensorStorageMetadata]:
    """Tensors that are sharded alike share one list of chunks, which is then pickled once."""
    places: dict[str, tuple[tuple[int, int], ...]] = {}
    for group, contents in enumerate(index):
        for name, form in contents.tensors:
            places[name] = (*places.get(name, ()), (group, form))
    groups, entries = list(index.items()), {}
    for key in set(places.values()):
        chunks = [_chunk(file.records[form]) for group, form in key for file in groups[group][1].values()]
        group, form = key[0]
        dtype, shape = groups[group][0].types[form]
        entries[key] = TensorProperties(getattr(torch, dtype)), torch.Size(shape), chunks
    return {name: TensorStorageMetadata(*entries[key]) for name, key in places.items()}


def _chunk(record: ShardRecord) -> ChunkStorageMetadata:
    sizes = [stop - start for start, stop in zip(record.starts, record.stops, strict=True)]
    return ChunkStorageMetadata(torch.Size(record.starts), torch.Size(sizes))


def _storage_data(contents: FileContents, files: dict[str, ShardFile]) -> Iterator[bytes]:
    """Yields, for each tensor, its items in all these files at once."""
    starts = dict.fromkeys(record.starts for file in files.values() for record in file.records)
    slots: dict[Any, int] = {value: slot for slot, value in enumerate([*files, *starts], _FIRST_FREE)}
    for value, slot in slots.items():
        yield _pushed(value if isinstance(value, str) else torch.Size(value)) + _memoized(slot)

    start_slots = np.array([[slots[record.starts] for record in file.records] for file in files.values()])
    lengths = np.array([[record.length for record in file.records] for file in files.values()], dtype=np.int64)
    items = _blank_items(len(files))
    items["file"] = [slots[name] for name in files]
    for name, form in contents.tensors:
        items["starts"], items["length"] = start_slots[:, form], lengths[:, form]
        yield _pushed(name) + _memoized(_NAME) + pickle.MARK + items.tobytes() + pickle.SETITEMS
        items["offset"] += padded(lengths[:, form])


def _blank_items(count: int) -> np.ndarray:
    fields = [(f"fixed{n}", f"S{len(each)}") if isinstance(each, bytes) else each for n, each in enumerate(_ITEM)]
    blank = tuple(each if isinstance(each, bytes) else 0 for each in _ITEM)
    return np.array([blank] * count, dtype=fields)


def _pushed(value: Any) -> bytes:
    """Returns the instructions that put the value on the unpickler's stack."""
    return pickle.dumps(value, _PROTOCOL)[2:-1]


def _global(module: bytes, name: bytes) -> bytes:
    return b"%s%s.%s\n%s\n" % (pickle.GLOBAL, _DCP, module, name)


def _memoized(slot: int) -> bytes:
    """Moves the top of the stack to that slot of the memo."""
    return pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP
