"""The ranks of a job, and the host-side channel on which they agree."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan.config.schema import Comm
from torchtitan.errors import RunError
from torchtitan.runtime.device import choose_device
from torchtitan.runtime.environment import set_defaults
from torchtitan.runtime.network import choose_interface
from torchtitan.runtime.place import Place, thread_count

T = TypeVar("T")

# For waits that are long by nature, such as on one rank that tokenises. A rank that dies still ends them at once.
PATIENT = timedelta(days=7)
_NAMED = 16  # of the ranks that are missing


@dataclass(frozen=True)
class World:
    place: Place
    device: torch.device
    # Always gloo, so that a decision between steps never waits for a GPU.
    control: dist.ProcessGroup

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def size(self) -> int:
        return self.place.ranks

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return gather(value, self.control)

    def sum(self, numbers: Sequence[int]) -> list[int]:
        totals = torch.tensor(numbers, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.control)
        return totals.tolist()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises on every rank what the block raised on any. The block must hold no collective."""
        failure = None
        try:
            yield
        except RunError as error:
            failure = error
        if self.sum([failure is not None])[0]:
            raise next(error for error in self.gather(failure) if error is not None)


def gather(value: T, group: dist.ProcessGroup) -> list[T]:
    values: list[Any] = [value] * group.size()
    if group.size() > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def host_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=PATIENT)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _call_roll(store: dist.Store, place: Place, timeout: timedelta) -> None:
    """Waits for all ranks. PyTorch's own wait would not say which are missing."""
    # Numbered, since a process may join twice over one store.
    roll = dist.PrefixStore(f"roll-{store.add(f'rolls/{place.rank}', 1)}", store)
    roll.set(str(place.rank), "")
    if roll.add("count", 1) == place.ranks:
        roll.set("all", "")
    try:
        roll.wait(["all"], timeout)
    except RuntimeError:
        if absent := list(itertools.islice((n for n in range(place.ranks) if not roll.check([str(n)])), _NAMED)):
            raise RunError(
                f"rank {', '.join(map(str, absent))} did not join within comm.init_timeout_seconds = "
                f"{timeout.total_seconds():.0f}. Check that it has started, and can reach the first host."
            ) from None


@contextlib.contextmanager
def join_world(device_name: str, comm: Comm, store: dist.Store | None = None) -> Iterator[World]:
    """Joins the ranks that the launcher started; with no launcher, this process is the only rank."""
    place = Place.from_environment()
    set_defaults()
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(comm.trace_buf_size))  # NCCL reads it when it starts
    if place.ranks > place.local_ranks:
        choose_interface()
    device = choose_device(device_name, place)
    torch.set_num_threads(thread_count(place.local_ranks))
    timeout = timedelta(seconds=comm.init_timeout_seconds)
    if store is None and place.ranks == 1:
        store = dist.HashStore()
    elif store is None:
        shared, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart, and would hand out the addresses of the dead ranks.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    backend = "nccl" if device.type == "cuda" else "gloo"
    _call_roll(store, place, timeout)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.ranks, timeout=timeout)
    world = World(place, device, host_group())
    yield world
    world.sum([0])  # with no timeout to speak of: rank 0 may still be uploading its metrics
    # Not after a failure: other ranks may be inside a collective, and this would wait for them.
    dist.barrier(group=None, device_ids=[device.index] if device.type == "cuda" else None)
    dist.destroy_process_group()
