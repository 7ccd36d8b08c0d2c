"""Says which file holds which part of each tensor, in a size that grows with tensors plus ranks, not their product.

A rank's file holds thousands of shards, but they have only a few forms, since the blocks of a model are alike. And most
ranks' files list the same tensors. So each list is stored once, and each file adds one record for each form.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.checkpoint.format.manifest import SHARDS, Checksum

ALIGNMENT = 64  # of each record in its file


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class ShardRecord(NamedTuple):
    """Describes one stored shard: its indices in the whole tensor, and its bytes."""

    starts: tuple[int, ...]
    stops: tuple[int, ...]
    header: int  # the bytes before its values
    length: int

    @classmethod
    def of(cls, box: Sequence[range], header: int, length: int) -> "ShardRecord":
        return cls(tuple(axis.start for axis in box), tuple(axis.stop for axis in box), header, length)

    @property
    def box(self) -> tuple[range, ...]:
        return tuple(map(range, self.starts, self.stops))


class FileContents(NamedTuple):
    """Lists the tensors in a file. The files of many ranks have the same list."""

    tensors: tuple[tuple[str, int], ...]  # in the order of their records, each with the number of its form
    types: tuple[TensorType, ...]  # by form


class ShardFile(NamedTuple):
    """A rank's file. Its records are followed by a table, with a checksum for each block of each record."""

    records: tuple[ShardRecord, ...]  # by form
    block_bytes: int
    table_checksum: str


ShardIndex = dict[FileContents, dict[str, ShardFile]]


@dataclass(frozen=True)
class WrittenFiles:
    """Describes the files that one rank has written, or several."""

    index: ShardIndex
    checksums: dict[str, Checksum]


def joined(written: Iterable[WrittenFiles]) -> WrittenFiles:
    whole = WrittenFiles({}, {})
    for each in written:
        whole.checksums.update(each.checksums)
        for contents, files in each.index.items():
            whole.index.setdefault(contents, {}).update(files)
    return whole


def padded(lengths: np.ndarray) -> np.ndarray:
    return -(-lengths // ALIGNMENT) * ALIGNMENT


def index_to_json(index: ShardIndex) -> bytes:
    groups = [{**contents._asdict(), "files": files} for contents, files in index.items()]
    return json.dumps(groups, separators=(",", ":")).encode()


def index_from_json(text: bytes) -> ShardIndex:
    index: ShardIndex = {}
    for group in json.loads(text):
        types = tuple(TensorType(dtype, tuple(shape)) for dtype, shape in group["types"])
        files = index[FileContents(tuple(map(tuple, group["tensors"])), types)] = {}
        for name, (records, *rest) in group["files"].items():
            if "/" in name:
                raise ValueError(f"{SHARDS} names the file {name!r}, which is not in the folder")
            forms = tuple(ShardRecord(tuple(starts), tuple(stops), *sizes) for starts, stops, *sizes in records)
            files[name] = ShardFile(forms, *rest)
    return index
