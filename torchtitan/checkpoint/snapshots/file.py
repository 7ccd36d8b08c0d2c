"""One rank's file of a snapshot: records and checksums as in a checkpoint's, and then what describes them.

The records lack the frames of `torch.save`, which only PyTorch's own loader needs. The file is mapped once, and
serves many snapshots in turn. It has a snapshot's name only while it holds all of that snapshot.
"""

import json
import struct
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash
from torch import Tensor

from torchtitan.checkpoint.format.index import ShardIndex, ShardRecord
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.format.writer import BlockChecksums, by_form, type_of
from torchtitan.checkpoint.staging import StagingLayout, map_memory
from torchtitan.progress import advance
from torchtitan.storage.folders import PIECE_BYTES

_END = struct.Struct("<Q16s")  # the description's length and checksum


class SnapshotFile:
    def __init__(self, folder: Path, size: int) -> None:
        descriptor, draft = tempfile.mkstemp(".draft", dir=folder)
        self._file, self._size = open(descriptor, "r+b"), size  # noqa: SIM115
        self._path = self._draft = Path(draft)
        # With no room left, a write fails. A store through the mapping would kill the process.
        for start in range(0, size + 1, PIECE_BYTES):
            self._file.write(bytes(min(PIECE_BYTES, size + 1 - start)))
            advance()
        self._file.flush()
        self.memory = map_memory(size, descriptor)

    def unseal(self) -> None:
        """Takes the snapshot's name from the file, before its records are overwritten."""
        self._path = self._path.rename(self._draft)

    def seal(self, name: str, tail: bytes | memoryview) -> None:
        """Appends the checksums and the description, and only then gives the file its name."""
        self._file.seek(self._size)
        self._file.write(tail)
        self._file.truncate()
        self._path = self._path.rename(self._draft.with_name(name))

    def close(self) -> None:
        self._file.close()


class SnapshotIndexer:
    """Computes the checksums and the index of a rank's file. Its records are the same in every snapshot."""

    def __init__(self, layout: StagingLayout) -> None:
        self._spans = [slice(place.offset, place.end) for place in layout.places.values()]
        self._contents, self._records = by_form(
            (name, type_of(place.dtype, place.shape), ShardRecord.of(place.box, 0, place.length))
            for name, place in layout.places.items()
        )

    def __call__(self, memory: Tensor, name: str) -> tuple[bytes, ShardIndex]:
        """Returns the table of checksums of those records, and their index if their file is given that name."""
        content, blocks = memory.numpy().data, BlockChecksums()
        for span in self._spans:
            blocks.add_record([content[span]])
        return bytes(blocks.table), blocks.index(name, self._contents, self._records)


def description(name: str, files: Mapping[str, bytes]) -> bytes:
    """Builds the end of the file that has that name. It holds small files, such as the index and the state."""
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
