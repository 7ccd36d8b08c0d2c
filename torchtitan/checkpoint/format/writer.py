"""Writes a rank's shards as one file that PyTorch's Distributed Checkpoint can read, with a checksum for each block."""

from collections.abc import Iterable
from typing import Any

import xxhash
from torch import Tensor

from torchtitan.checkpoint.format.frames import frame_of
from torchtitan.checkpoint.format.index import ALIGNMENT, Contents, Record, ShardFile, TensorType, Written
from torchtitan.checkpoint.format.manifest import Checksum, summed
from torchtitan.checkpoint.tensors import TensorShard, TensorShards
from torchtitan.storage.folders import Folder

BLOCK_BYTES = 2**20  # the least that a load can read and verify


class RecordWriter:
    """Appends records to a file, and keeps the checksum of each block."""

    def __init__(self, file: Any) -> None:
        self._file, self._digest, self._room = file, xxhash.xxh3_64(), BLOCK_BYTES
        self.table = bytearray()

    def append(self, part: TensorShard) -> Record:
        values = _on_host(part.values)
        frame = frame_of(values.dtype, values.shape)
        for piece in frame.around(values):
            self._emit(memoryview(piece))
        self._emit(memoryview(bytes(-frame.length % ALIGNMENT)))
        if self._room < BLOCK_BYTES:
            self._end_block()
        starts, stops = tuple(axis.start for axis in part.box), tuple(axis.stop for axis in part.box)
        return Record(starts, stops, len(frame.head), frame.length)

    def _emit(self, data: memoryview) -> None:
        while data:
            piece, data = data[: self._room], data[self._room :]
            self._file.write(piece)
            self._digest.update(piece)
            self._room -= len(piece)
            if not self._room:
                self._end_block()

    def _end_block(self) -> None:
        self.table += self._digest.digest()
        self._digest.reset()
        self._room = BLOCK_BYTES


def _on_host(values: Tensor) -> Tensor:
    return values.detach().cpu().contiguous()


def write_parts(folder: Folder, index: int, parts: TensorShards) -> Written:
    """Writes `__<index>_0.distcp`. No other file may hold any of the same elements."""
    parts = {name: part for name, part in parts.items() if part.values.numel()}
    if not parts:
        return Written({}, {})
    checksums: dict[str, Checksum] = {}
    with summed(folder, file_name(index), checksums) as file:
        writer = RecordWriter(file)
        shards = [(name, type_of(part), writer.append(part)) for name, part in parts.items()]
        file.write(writer.table)
    contents, records = by_form(shards)
    entry = ShardFile(records, BLOCK_BYTES, xxhash.xxh3_128_hexdigest(writer.table))
    return Written({contents: {file_name(index): entry}}, checksums)


def file_name(index: int) -> str:
    return f"__{index}_0.distcp"


def type_of(part: TensorShard) -> TensorType:
    return TensorType(str(part.values.dtype).removeprefix("torch."), tuple(part.shape))


def by_form(shards: Iterable[tuple[str, TensorType, Record]]) -> tuple[Contents, tuple[Record, ...]]:
    forms: dict[tuple[TensorType, Record], int] = {}
    tensors = tuple((name, forms.setdefault((kind, record), len(forms))) for name, kind, record in shards)
    return Contents(tensors, tuple(kind for kind, _ in forms)), tuple(record for _, record in forms)
