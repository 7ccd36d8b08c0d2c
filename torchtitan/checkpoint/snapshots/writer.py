"""Takes snapshots beside the next step, into two slots in turn, so that the last whole one always stays."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.format.index import SHARDS, index_to_json
from torchtitan.checkpoint.snapshots.file import Records, Slot, description
from torchtitan.checkpoint.snapshots.folder import NodeFolder, Snapshot, in_mib
from torchtitan.checkpoint.snapshots.pace import Cost, Pace
from torchtitan.checkpoint.snapshots.pinning import anonymous_memory, can_pin_files, pin, unpin
from torchtitan.checkpoint.snapshots.ring import Ring
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.progress import advance
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.world import World
from torchtitan.storage.folders import PIECE_BYTES

GENERATIONS = 2


class _Generation(NamedTuple):
    own: Slot
    views: dict[str, Tensor]  # where the parts are copied to
    copy: Slot | None  # of the previous node's rank


class SnapshotWriter:
    """All ranks make it together, and take the same steps."""

    def __init__(
        self,
        folder: NodeFolder,
        attempt: str,
        parts: TensorShards,
        world: World,
        restored: Snapshot | None,
        timeout: timedelta,
    ) -> None:
        """`parts` are like those of every snapshot to come. `restored` stays until there is a newer one."""
        self._folder, self._attempt, self._world, self._restored = folder, attempt, world, restored
        self._records, self._channel = Records(parts), world.new_channel()
        self._ring = Ring(world, timeout) if world.size > world.place.local_ranks else None
        self._copy_size = self._ring.shift_number(self._records.size) if self._ring else 0
        self._stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None
        self._thread, self._generations = BackgroundThread("snapshot"), list[_Generation]()
        # A GPU copies straight into the files if they can be pinned, and otherwise into one buffer on their way.
        is_staged = self._stream is not None and not can_pin_files(folder.path)
        self._staging = anonymous_memory(self._records.size) if is_staged else None
        self._pinned: list[Tensor] = []
        self._pending: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._count, self._blocked, self._last = 0, 0.0, (0, 0.0)
        self.pace = Pace()

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def take(self, step: int, capture: Callable[[], tuple[TensorShards, Callable[[], State]]]) -> None:
        """Returns at once. The tensors must not change before `wait_for_copy` has returned."""
        self.wait()
        began = time.perf_counter()
        parts, state = capture()
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._world.device))
        (last_step, last_began), self._last = self._last, (step, began)
        # Until the step after a snapshot is over, it is not known how long that step has waited for the copy.
        blocked, self._blocked = self._blocked + time.perf_counter() - began, 0.0
        cost = Cost(blocked, 0.0, (began - last_began) / (step - last_step))
        self._copied.clear()
        snapshot = Snapshot(step, self._attempt, self._world.size)
        self._pending = self._thread.submit(lambda: self._write(snapshot, parts, state, cost))

    def wait_for_copy(self) -> None:
        began = time.perf_counter()
        self._copied.wait()
        # On a CPU the copy's own time is counted already. The first copy into a slot has to make it too.
        if self._stream and self._count > GENERATIONS:
            self._blocked += time.perf_counter() - began

    def wait(self) -> None:
        """Until every rank has the last snapshot. Raises what made it fail."""
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        self.wait()
        for memory in self._pinned:
            unpin(memory)
        for generation in self._generations:
            for slot in filter(None, (generation.own, generation.copy)):
                slot.close()

    def _write(self, snapshot: Snapshot, parts: TensorShards, state: Callable[[], State], cost: Cost) -> None:
        rank, is_measured = self._world.rank, self._count >= GENERATIONS
        needed = in_mib(GENERATIONS * (self._records.size + self._copy_size))
        with self._folder.needing_room(f"rank {rank}'s snapshots, of {needed},"):
            try:
                if self._stream:  # a new thread is on GPU 0, and would open a context there
                    torch.cuda.set_device(self._world.device)
                    torch.cuda.set_stream(self._stream)
                own, views, copy = self._next_generation()
                began, worked = time.perf_counter(), time.thread_time()
                own.unseal()
                for name, view in views.items():
                    view.copy_(parts[name].values, non_blocking=True)
                if self._stream:
                    self._stream.synchronize()
            finally:
                self._copied.set()
            if self._staging is not None:
                for start in range(0, self._records.size, PIECE_BYTES):
                    own.records[start : start + PIECE_BYTES].copy_(self._staging[start : start + PIECE_BYTES])
                    advance()
            advance()
            table, index = self._records.summed(own, snapshot.file(rank))
            described = time.thread_time()
            files = {SHARDS: index_to_json(index), **(state().files() if rank == 0 else {})}
            tail = table + description(snapshot.file(rank), files)
            described = time.thread_time() - described
            own.seal(snapshot.file(rank), tail)
            if self._ring and copy:
                copy.unseal()
                self._ring.shift(own.records, copy.records)
                copy.seal(snapshot.file(self._ring.sender), self._ring.shift_bytes(tail))
        # On a CPU all of it takes a core from the step. gloo's thread, which is not timed, copies as much again.
        # On a GPU only the description counts, which holds the interpreter's lock, and on rank 0 has the tokenizer.
        worked = described if self._stream else (time.thread_time() - worked) * (2 if self._ring else 1)
        cost = self._channel.reduce(Cost(cost.taken + worked, time.perf_counter() - began, cost.step), Cost.worst)
        if is_measured:
            self.pace.add(cost)
        if self._restored and self._world.place.local_rank == 0:
            self._folder.remove(self._restored)
        self._restored = None

    def _next_generation(self) -> _Generation:
        if self._count < GENERATIONS:
            own = Slot(self._folder.path, self._records.size)
            target = own.records if self._staging is None else self._staging
            if self._stream and not any(target is memory for memory in self._pinned):
                pin(target)
                self._pinned.append(target)
            copy = Slot(self._folder.path, self._copy_size) if self._ring else None
            self._generations.append(_Generation(own, self._records.views(target), copy))
        self._count += 1
        return self._generations[(self._count - 1) % GENERATIONS]
