"""Opens a snapshot as a checkpoint. Each file is read from this node if it is here, and else from one that has it."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan.checkpoint.format.index import ShardIndex, WrittenFiles, index_from_json, joined
from torchtitan.checkpoint.format.manifest import SHARDS, Damaged
from torchtitan.checkpoint.format.reader import ShardSource
from torchtitan.checkpoint.open import OpenedCheckpoint
from torchtitan.checkpoint.snapshots.file import read_description
from torchtitan.checkpoint.snapshots.folder import Address, CompleteSnapshot, NodeFolder
from torchtitan.checkpoint.snapshots.server import PeerFile
from torchtitan.checkpoint.state import State
from torchtitan.errors import RunError
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.storage.folders import ReadInto

_CONNECT_SECONDS = 30


class _NodeFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(offset)
        self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class _SnapshotReader:
    folder: NodeFolder
    held: CompleteSnapshot
    holders: dict[str, Address]

    def __str__(self) -> str:
        return f"the snapshot of step {self.held.snapshot.step}"

    def __truediv__(self, name: str) -> str:
        return name

    def is_on_local_disk(self) -> bool:
        return False

    def _open(self, name: str) -> contextlib.closing[_NodeFile | PeerFile]:
        if (path := self.folder.path / name).exists():
            return contextlib.closing(_NodeFile(path))
        return contextlib.closing(PeerFile(self.holders[name], self.folder.key.read_bytes(), name, _CONNECT_SECONDS))

    @contextlib.contextmanager
    def ranges(self, name: str) -> Iterator[ReadInto]:
        with self._open(name) as file:

            def read_into(offset: int, buffer: memoryview) -> None:
                if offset + len(buffer) > file.size:
                    raise Damaged(f"{name} is cut short")
                file.read_into(offset, buffer)

            yield read_into

    def describe(self, name: str) -> dict[str, bytes]:
        with reported_as(RunError, f"Cannot read {name}"), self._open(name) as file:

            def last_bytes(count: int) -> bytes:
                if count > file.size:
                    raise Damaged(f"{name} is cut short")
                file.read_into(file.size - count, memoryview(content := bytearray(count)))
                return bytes(content)

            return read_description(name, last_bytes)


def share_key(folder: NodeFolder, world: World) -> None:
    """Gives every node the job's key. It goes from rank to rank, since anybody can read the rendezvous store."""
    own = folder.key.read_bytes() if folder.key.exists() else None
    key = world.control.all_reduce(own, lambda keys: next(filter(None, keys), None))
    key = key or world.broadcast(secrets.token_bytes(32))
    with world.raise_on_all_ranks(), folder.needing_room("the job's key"):
        if world.place.local_rank == 0 and own != key:
            write_atomically(folder.key, key, mode=0o600)


def open_snapshot(folder: NodeFolder, held: CompleteSnapshot, world: World) -> tuple[OpenedCheckpoint, ShardIndex]:
    """Opens it on all ranks. Each reads the descriptions of its share of the files, which are mostly on its node."""
    names = [held.snapshot.file(rank) for rank in range(held.snapshot.ranks)]
    files = _SnapshotReader(folder, held, dict(zip(names, held.holders, strict=True)))
    with world.raise_on_all_ranks():
        own = [files.describe(name) for name in names[world.rank :: world.size]]
    index = world.control.all_reduce(_joined([index_from_json(each[SHARDS]) for each in own]), _joined)
    state = world.broadcast(State.from_files(own[0]) if world.rank == 0 else None)
    assert state is not None
    return OpenedCheckpoint(str(files), state, ShardSource(files, index)), index


def _joined(indices: Sequence[ShardIndex]) -> ShardIndex:
    return joined(WrittenFiles(index, {}) for index in indices).index
