"""Takes snapshots beside the next step, into two files in turn, so that the last whole one always stays.

In a job with audits, a third file keeps the last snapshot that has passed one.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch

from torchtitan.checkpoint.format.index import index_to_json
from torchtitan.checkpoint.format.manifest import SHARDS
from torchtitan.checkpoint.snapshots.file import SnapshotFile, SnapshotIndexer, description
from torchtitan.checkpoint.snapshots.folder import NodeFolder, Snapshot, in_mib
from torchtitan.checkpoint.snapshots.interval import SnapshotCost, SnapshotInterval
from torchtitan.checkpoint.snapshots.ring import Ring
from torchtitan.checkpoint.staging import StagingBuffer, StagingLayout, can_pin_files, map_memory
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.progress import advance
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.world import World
from torchtitan.storage.folders import PIECE_BYTES

GENERATIONS = 2


class _SnapshotFiles(NamedTuple):
    own: SnapshotFile
    buffer: StagingBuffer  # the memory of `own`, or a buffer on the way to it
    replica: SnapshotFile | None  # the file of the previous node's rank


class SnapshotWriter:
    """All ranks create their writers together, and take snapshots of the same steps."""

    def __init__(
        self,
        folder: NodeFolder,
        attempt: str,
        shards: TensorShards,
        world: World,
        restored: Snapshot | None,
        timeout: timedelta,
        audited: Snapshot | None = None,
    ) -> None:
        """`shards` are like those of every snapshot to come.

        `restored` stays until there is a newer one, and `audited` until a newer one has passed an audit.
        """
        self._folder, self._attempt, self._world, self.audited = folder, attempt, world, audited
        self._inherited = {each for each in (restored, audited) if each}
        self._newest: Snapshot | None = None
        self._held: dict[int, Snapshot] = {}  # by generation
        self._layout, self._channel = StagingLayout(shards), world.new_channel()
        self._indexer = SnapshotIndexer(self._layout)
        self._ring = Ring(world, timeout) if world.size > world.place.local_ranks else None
        self._replica_size = self._ring.shift_number(self._layout.size) if self._ring else 0
        self._stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        self._thread, self._generations = BackgroundThread("snapshot"), list[_SnapshotFiles]()
        # A GPU copies straight into the files if they can be pinned, and otherwise into one buffer on their way.
        self._copies_directly = self._stream is None or can_pin_files(folder.path)
        self._pending: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._count, self._blocked = 0, 0.0
        self._last_step, self._last_began = 0, 0.0
        self.interval = SnapshotInterval()

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def take(
        self, step: int, capture: Callable[[], tuple[TensorShards, Callable[[], State]]], audited: bool = False
    ) -> None:
        """Returns at once. The tensors must not change before `wait_for_copy` has returned."""
        self.wait()
        began = time.perf_counter()
        shards, state = capture()
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._world.device))
        step_seconds = (began - self._last_began) / (step - self._last_step)
        self._last_step, self._last_began = step, began
        # Until the step after a snapshot is over, it is not known how long that step has waited for the copy.
        blocked, self._blocked = self._blocked + time.perf_counter() - began, 0.0
        cost = SnapshotCost(blocked, 0.0, step_seconds)
        self._copied.clear()
        snapshot = Snapshot(step, self._attempt, self._world.size)
        self._pending = self._thread.submit(lambda: self._write(snapshot, shards, state, cost, audited))

    def wait_for_copy(self) -> None:
        began = time.perf_counter()
        self._copied.wait()
        # On a CPU the copy's own time is counted already. The first copy into a file has to create it too.
        if self._stream and self._count > GENERATIONS:
            self._blocked += time.perf_counter() - began

    def wait(self) -> None:
        """Waits until every rank has the last snapshot, or raises what made it fail."""
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        self.wait()
        for generation in self._generations:
            generation.buffer.close()
            for file in filter(None, (generation.own, generation.replica)):
                file.close()

    def _write(
        self, snapshot: Snapshot, shards: TensorShards, state: Callable[[], State], cost: SnapshotCost, audited: bool
    ) -> None:
        rank, generations = self._world.rank, len(self._generations)
        needed = in_mib((GENERATIONS + bool(self.audited)) * (self._layout.size + self._replica_size))
        with self._folder.needing_room(f"rank {rank}'s snapshots, of {needed},"):
            try:
                if self._stream:  # a new thread is on GPU 0, and would open a context there
                    torch.cuda.set_device(self._world.device)
                    torch.cuda.set_stream(self._stream)
                own, buffer, replica = self._next_generation(snapshot)
                began, worked = time.perf_counter(), time.thread_time()
                own.unseal()
                buffer.fill(shards)
                if self._stream:
                    self._stream.synchronize()
            finally:
                self._copied.set()
            if not self._copies_directly:
                for start in range(0, self._layout.size, PIECE_BYTES):
                    own.memory[start : start + PIECE_BYTES].copy_(buffer.memory[start : start + PIECE_BYTES])
                    advance()
            advance()
            table, index = self._indexer(own.memory, snapshot.file(rank))
            described = time.thread_time()
            files = {SHARDS: index_to_json(index), **(state().files() if rank == 0 else {})}
            tail = table + description(snapshot.file(rank), files)
            described = time.thread_time() - described
            own.seal(snapshot.file(rank), tail)
            if self._ring and replica:
                replica.unseal()
                self._ring.shift(own.memory, replica.memory)
                replica.seal(snapshot.file(self._ring.sender), self._ring.shift_bytes(tail))
        # On a CPU all of it takes a core from the step. gloo's thread, which is not timed, copies as much again.
        # On a GPU only the description counts, which holds the interpreter's lock, and on rank 0 has the tokenizer.
        worked = described if self._stream else (time.thread_time() - worked) * (2 if self._ring else 1)
        cost = self._channel.all_reduce(
            SnapshotCost(cost.taken + worked, time.perf_counter() - began, cost.step), SnapshotCost.worst
        )
        if len(self._generations) == generations:  # making a file costs more
            self.interval.add(cost)
        self._newest, self.audited = snapshot, snapshot if audited else self.audited
        for replaced in self._inherited - {self.audited}:
            self._inherited.remove(replaced)
            if self._world.place.local_rank == 0:
                self._folder.remove(replaced)

    def _next_generation(self, snapshot: Snapshot) -> _SnapshotFiles:
        free = (index for index, held in self._held.items() if held not in (self._newest, self.audited))
        if (index := next(free, len(self._generations))) == len(self._generations):
            self._generations.append(self._new_generation())
        self._held[index] = snapshot
        self._count += 1
        return self._generations[index]

    def _new_generation(self) -> _SnapshotFiles:
        own, on_gpu = SnapshotFile(self._folder.path, self._layout.size), self._stream is not None
        if self._copies_directly:
            buffer = StagingBuffer(self._layout, own.memory, pin=on_gpu)
        elif self._generations:
            buffer = self._generations[0].buffer
        else:
            buffer = StagingBuffer(self._layout, map_memory(self._layout.size), pin=True)
        return _SnapshotFiles(own, buffer, SnapshotFile(self._folder.path, self._replica_size) if self._ring else None)
