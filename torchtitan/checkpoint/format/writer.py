"""Writes a rank's shards as one file that PyTorch's Distributed Checkpoint can read, with a checksum for each block."""

import io
import itertools
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

from torchtitan.checkpoint.format.frames import frame_of
from torchtitan.checkpoint.format.index import (
    ALIGNMENT,
    FileContents,
    ShardFile,
    ShardIndex,
    ShardRecord,
    TensorType,
    WrittenFiles,
)
from torchtitan.checkpoint.format.manifest import Checksum, checksummed
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.storage.folders import Folder

BLOCK_BYTES = 2**20  # the least that a load can read and verify


class BlockChecksums:
    """Builds a file's table of checksums. With a `file`, it also writes each block while the CPU's cache holds it."""

    def __init__(self, file: io.RawIOBase | None = None) -> None:
        self._file = file
        self.table = bytearray()

    def add_record(self, pieces: Iterable[bytes | memoryview]) -> None:
        """Takes the bytes of one record with its padding. Each record begins a block."""
        # Unlike the one-shot call, a running digest lets the training thread run.
        digest, room = xxhash.xxh3_64(), BLOCK_BYTES
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                data, rest = rest[:room], rest[room:]
                if self._file:
                    self._file.write(data)
                digest.update(data)
                room -= len(data)
                if not room:
                    self.table += digest.digest()
                    digest, room = xxhash.xxh3_64(), BLOCK_BYTES
        if room < BLOCK_BYTES:
            self.table += digest.digest()

    def index(self, name: str, contents: FileContents, records: tuple[ShardRecord, ...]) -> ShardIndex:
        """Returns the index of the one file `name`, whose records have all been added."""
        entry = ShardFile(records, BLOCK_BYTES, xxhash.xxh3_128_hexdigest(self.table))
        return {contents: {name: entry}} if records else {}


def write_shards(folder: Folder, index: int, shards: TensorShards) -> WrittenFiles:
    """Writes `__<index>_0.distcp`. No other file may hold any of the same elements."""
    shards = {name: shard for name, shard in shards.items() if shard.values.numel()}
    if not shards:
        return WrittenFiles({}, {})
    checksums: dict[str, Checksum] = {}
    records = []
    with checksummed(folder, file_name(index), checksums) as file:
        blocks = BlockChecksums(file)
        for name, shard in shards.items():
            values = _on_host(shard.values)
            frame = frame_of(values.dtype, values.shape)
            blocks.add_record(itertools.chain(frame.around(values), [bytes(-frame.length % ALIGNMENT)]))
            record = ShardRecord.of(shard.box, len(frame.head), frame.length)
            records.append((name, type_of(shard.values.dtype, shard.shape), record))
        file.write(blocks.table)
    return WrittenFiles(blocks.index(file_name(index), *by_form(records)), checksums)


def _on_host(values: Tensor) -> Tensor:
    return values.detach().cpu().contiguous()


def file_name(index: int) -> str:
    return f"__{index}_0.distcp"


def type_of(dtype: torch.dtype, shape: torch.Size) -> TensorType:
    return TensorType(str(dtype).removeprefix("torch."), tuple(shape))


def by_form(records: Iterable[tuple[str, TensorType, ShardRecord]]) -> tuple[FileContents, tuple[ShardRecord, ...]]:
    """Numbers the distinct forms among a file's records. Returns the file's contents, and one record for each form."""
    forms: dict[tuple[TensorType, ShardRecord], int] = {}
    tensors = tuple((name, forms.setdefault((kind, record), len(forms))) for name, kind, record in records)
    return FileContents(tensors, tuple(kind for kind, _ in forms)), tuple(record for _, record in forms)
