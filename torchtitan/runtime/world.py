"""The ranks of a job, and the host-side channel on which they agree."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from torchtitan import progress
from torchtitan.config.schema import CommConfig
from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.runtime.attempt_record import report_to_launcher
from torchtitan.runtime.channel import NO_TIMEOUT, Channel
from torchtitan.runtime.device import choose_device
from torchtitan.runtime.environment import RankInfo, set_defaults
from torchtitan.runtime.exchange import Exchange
from torchtitan.runtime.gloo_group import GlooGroup
from torchtitan.runtime.machine import check_room_for_group, raise_descriptor_limit, thread_count
from torchtitan.runtime.network import using_interface
from torchtitan.runtime.rendezvous import meet_on_interface, store_from_environment

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class World:
    place: RankInfo
    device: torch.device
    # On the host, so that a decision between steps never waits for a GPU.
    control: Channel
    # All ranks call it together. A thread that talks to other ranks beside the training loop needs its own channel.
    new_channel: Callable[[], Channel]
    store: dist.Store

    @property
    def rank(self) -> int:
        return self.place.rank

    @property
    def size(self) -> int:
        return self.place.ranks

    def new_exchange(self, timeout: timedelta) -> Exchange:
        """All ranks call it together. `timeout` bounds the wait for them to connect."""
        store = dist.PrefixStore(f"exchange-{self.store.add(f'exchanges/{self.rank}', 1)}", self.store)
        return Exchange(self.rank, self.size, lambda line: GlooGroup(store, line, self.rank, timeout))

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        return self.control.all_gather(value)

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value."""
        return self.control.broadcast(value)

    def merge(self, mapping: Mapping[K, T]) -> dict[K, T]:
        """Returns the union of the ranks' mappings. What many ranks share travels once."""
        return self.control.all_reduce(dict(mapping), lambda parts: {k: v for each in parts for k, v in each.items()})

    def agree(self, value: Hashable) -> bool:
        """Whether all ranks have the same value."""
        return len(self.merge({value: None})) == 1

    def sum(self, numbers: Sequence[int]) -> list[int]:
        return self.control.all_reduce([*map(int, numbers)], lambda rows: [*map(sum, zip(*rows, strict=True))])

    def barrier(self) -> None:
        self.control.all_reduce(None, lambda _: None)

    @contextlib.contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """Raises on every rank what the block raised on any. The block must hold no collective."""
        failure = None
        try:
            yield
        except RunError as error:
            failure = error
        if failure := self.control.all_reduce(failure, lambda errors: next(filter(None, errors), None)):
            raise failure

    def open_in_turn(self, open_data: Callable[[], T]) -> T:
        """One rank of each node goes first, so that the one which tokenises is the one which logs.

        The others wait on the control channel, for as long as the watchdog sees that one advance.
        """
        for leaders_turn in (True, False):
            with progress.task("opening the data"), self.raise_on_all_ranks():
                if (self.place.local_rank == 0) == leaders_turn:
                    opened = open_data()
        return opened


@contextlib.contextmanager
def join_world(device_name: str, comm: CommConfig, store: dist.Store | None = None) -> Iterator[World]:
    """Joins the ranks that the launcher started; with no launcher, this process is the only rank."""
    place = RankInfo.from_environment()
    set_defaults()
    raise_descriptor_limit()
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", str(comm.trace_buf_size))  # NCCL reads it when it starts
    device = choose_device(device_name, place)
    torch.set_num_threads(thread_count(place.local_ranks))
    seconds = comm.init_timeout_seconds
    timeout = timedelta(seconds=seconds)
    if device.type == "cpu":
        check_room_for_group(place.ranks)
    with contextlib.ExitStack() as stack:
        try:
            if store is None:
                store = dist.HashStore() if place.ranks == 1 else store_from_environment(place, seconds)
            attempt, interface = meet_on_interface(store, place, seconds)
            stack.enter_context(using_interface(interface))
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=attempt, rank=place.rank, world_size=place.ranks, timeout=timeout)
            new_channel = functools.partial(_connect_channel, attempt, place, timeout)
            world = World(place, device, new_channel(), new_channel, attempt)
        except (RuntimeError, OSError) as error:
            raise RunError(f"rank {place.rank} could not join the others: {str(error).splitlines()[0]}") from None
        yield world
        # Not after a failure: other ranks may be inside a collective, and this would wait for them.
        with _exit_after(seconds, f"rank {place.rank} is stuck in phase shutdown, with its work done."):
            world.barrier()
            dist.destroy_process_group()


def single_process_world() -> World:
    """Makes a world of this process alone, with no process group, for work such as opening a checkpoint."""
    store = dist.HashStore()
    new_channel = functools.partial(_connect_channel, store, RankInfo(), NO_TIMEOUT)
    return World(RankInfo(), torch.device("cpu"), new_channel(), new_channel, store)


def _connect_channel(store: dist.Store, place: RankInfo, timeout: timedelta) -> Channel:
    own = dist.PrefixStore(f"channel-{store.add(f'channels/{place.rank}', 1)}", store)
    return Channel(place.rank, place.ranks, lambda members: GlooGroup(own, members, place.rank, timeout))


@contextlib.contextmanager
def _exit_after(seconds: int, message: str) -> Iterator[None]:
    """Ends the process if the block takes too long. It is for a call that cannot be interrupted, after the watchdog."""

    def give_up() -> None:
        if not report_to_launcher(RunError(message)):
            logger.error(message)
        os._exit(RunError.status)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
