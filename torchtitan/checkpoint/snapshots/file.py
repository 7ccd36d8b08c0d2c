"""One rank's file of a snapshot: records and checksums as in a checkpoint's, and then what describes them.

The records lack the frames of `torch.save`, which only PyTorch's own loader needs. The file is mapped once, and
serves many snapshots in turn. It has a snapshot's name only while it holds all of that snapshot.
"""

import json
import mmap
import struct
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from torchtitan.checkpoint.format.index import ALIGNMENT, Index, Record, ShardFile
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.format.writer import BLOCK_BYTES, by_form, type_of
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.progress import advance
from torchtitan.storage.folders import PIECE_BYTES

_END = struct.Struct("<Q16s")  # the description's length and checksum


class Slot:
    def __init__(self, folder: Path, size: int) -> None:
        descriptor, draft = tempfile.mkstemp(".draft", dir=folder)
        self._file, self._size = open(descriptor, "r+b"), size  # noqa: SIM115
        self._path = self._draft = Path(draft)
        # With no room left, a write fails. A store through the mapping would kill the process.
        for start in range(0, size + 1, PIECE_BYTES):
            self._file.write(bytes(min(PIECE_BYTES, size + 1 - start)))
            advance()
        self._file.flush()
        self.records = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)[:size]

    def unseal(self) -> None:
        self._path = self._path.rename(self._draft)

    def seal(self, name: str, tail: bytes | memoryview) -> None:
        self._file.seek(self._size)
        self._file.write(tail)
        self._file.truncate()
        self._path = self._path.rename(self._draft.with_name(name))

    def close(self) -> None:
        self._file.close()


class Records:
    """Where each of a rank's parts goes. That is the same in every snapshot."""

    def __init__(self, parts: TensorShards) -> None:
        self._places: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self._blocks: list[slice] = []
        self.size, shards = 0, []
        for name, part in parts.items():
            if length := part.values.nbytes:
                start, self.size = self.size, self.size + length + -length % ALIGNMENT
                self._places[name] = slice(start, start + length), part.values.dtype, part.values.shape
                edges = range(start, self.size, BLOCK_BYTES)
                self._blocks += [slice(edge, min(edge + BLOCK_BYTES, self.size)) for edge in edges]
                starts, stops = tuple(axis.start for axis in part.box), tuple(axis.stop for axis in part.box)
                shards.append((name, type_of(part), Record(starts, stops, 0, length)))
        self._contents, self._forms = by_form(shards)

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        return {name: memory[span].view(dtype).view(shape) for name, (span, dtype, shape) in self._places.items()}

    def summed(self, slot: Slot, name: str) -> tuple[bytes, Index]:
        """The table of checksums, and the index of the file if it is given that name."""
        memory, digest, table = slot.records.numpy().data, xxhash.xxh3_64(), bytearray()
        for block in self._blocks:
            digest.update(memory[block])  # unlike the one-shot call, it lets the training thread run
            table += digest.digest()
            digest.reset()
        entry = ShardFile(self._forms, BLOCK_BYTES, xxhash.xxh3_128_hexdigest(table))
        return bytes(table), {self._contents: {name: entry}} if table else {}


def description(name: str, files: Mapping[str, bytes]) -> bytes:
    """The end of the file that has that name. It holds small files, such as the index and the state."""
    head = json.dumps([name, {file: len(content) for file, content in files.items()}]).encode()
    whole = b"".join([head, b"\n", *files.values()])
    return whole + _END.pack(len(whole), xxhash.xxh3_128_digest(whole))


def read_description(name: str, last_bytes: Callable[[int], bytes]) -> dict[str, bytes]:
    length, checksum = _END.unpack(last_bytes(_END.size))
    whole = last_bytes(length + _END.size)[:length]
    if xxhash.xxh3_128_digest(whole) != checksum:
        raise Damaged(f"{name} does not match its checksum")
    head, _, rest = whole.partition(b"\n")
    (written_as, lengths), files = json.loads(head), {}
    if written_as != name:
        raise Damaged(f"{name} was written as {written_as}")
    for file, length in lengths.items():
        files[file], rest = rest[:length], rest[length:]
    return files
