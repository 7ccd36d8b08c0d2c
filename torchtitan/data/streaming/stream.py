"""The lanes of a stream that one rank reads, in this process or in loader workers. Sample n is from lane n mod L."""

import collections
import dataclasses
import errno
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.utils.data

from torchtitan.config.data import Dataloader
from torchtitan.data.readers.records import FileCursor
from torchtitan.data.streaming.lanes import LanePosition, Lanes, LaneSample
from torchtitan.data.tokens.cache import digest_of
from torchtitan.errors import RunError
from torchtitan.runtime.launch import die_with_parent
from torchtitan.runtime.log import logger
from torchtitan.runtime.signals import STOP_SIGNALS, stop_signals_blocked


class _Rounds(torch.utils.data.IterableDataset):
    """One sample from each of a worker's lanes at a time. Each carries its position, so what is read ahead is not
    counted, and the saved state depends neither on the ranks nor on the workers."""

    def __init__(self, lanes: Lanes, positions: dict[int, LanePosition]) -> None:
        self._lanes, self._positions = lanes, positions

    def __iter__(self) -> Iterator[dict[int, LaneSample] | RunError]:
        worker = torch.utils.data.get_worker_info()
        own = list(self._positions)[worker.id :: worker.num_workers] if worker else self._positions
        readers = {lane: self._lanes.read(lane, self._positions[lane]) for lane in own}
        try:
            while True:
                yield {lane: next(reader) for lane, reader in readers.items()}
        except RunError as error:
            yield error  # raised in a worker, it would arrive with a traceback in its message


def _begin_worker(index: int) -> None:
    die_with_parent()
    gc.enable()  # it was forked from a loop that schedules its own collections
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_end_when_the_rank_says, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _end_when_the_rank_says() -> None:
    """A scheduler signals every process of a job. A worker that died of that would fail its rank's last save."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _as_it_is(item: Any) -> Any:
    return item


class Stream:
    def __init__(self, name: str, lanes: Lanes, settings: Dataloader, rank: int, ranks: int) -> None:
        self._name, self._settings, self._rank, self._ranks = name, settings, rank, ranks
        self.fingerprint = digest_of("stream", lanes.text.identity, lanes.tokenizer.fingerprint)
        self._lanes = lanes
        self.restore([LanePosition()] * lanes.count)

    @property
    def description(self) -> str:
        return f"{self._name}: a stream (shards: {len(self._lanes.text.sizes):,}, lanes: {self._lanes.count:,})"

    @property
    def parts(self) -> int:
        """The rounds that all lanes together finish in an epoch."""
        return self._lanes.parts

    def restore(self, saved: list[Any]) -> None:
        """Every lane's position, as JSON gives it back. Their number stays that of the first run."""
        self._lanes = dataclasses.replace(self._lanes, count=len(saved))
        own = np.flatnonzero(self.owners(range(len(saved))) == self._rank).tolist()
        # After the samples that were trained on. The caller moves them on, since only it knows which those are.
        self.positions = {
            lane: LanePosition(saved[lane][0], FileCursor(*saved[lane][1]), *saved[lane][2:]) for lane in own
        }
        self._ready: dict[int, collections.deque[LaneSample]] = {lane: collections.deque() for lane in own}
        self._rounds: Iterator[Any] | None = None

    def owners(self, samples: range) -> np.ndarray:
        """The rank that reads each lane."""
        return np.arange(samples.start, samples.stop) % self._lanes.count * self._ranks // self._lanes.count

    def start(self) -> None:
        """On the main thread: workers are forked, and end with the thread that forked them."""
        if self._rounds is not None or not self.positions:
            return
        if workers := min(self._settings.num_workers, len(self.positions)):
            self._rounds = self._with_workers(workers)
        if self._rounds is None:
            self._rounds = self._load(workers=0)

    def _with_workers(self, workers: int) -> Iterator[Any] | None:
        """None if the system has no room for loader workers. The samples are the same without them."""
        others, hook = set(multiprocessing.active_children()), sys.unraisablehook
        try:
            return self._load(workers)
        except OSError as error:
            where = " in /dev/shm" * (error.errno == errno.ENOSPC)  # their queues' locks are there
            _warn_once(f"warning: cannot start loader workers: {error.strerror}{where}. The rank reads by itself.")
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
                worker.join()
            sys.unraisablehook = lambda _: None  # the half-built loader fails again as it is freed, with the error
        finally:
            sys.unraisablehook = hook
        return None

    def _load(self, workers: int) -> Iterator[Any]:
        from torchdata.stateful_dataloader import StatefulDataLoader

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")  # torchdata 0.11 makes a deprecated call
            loader = StatefulDataLoader(
                _Rounds(self._lanes, dict(self.positions)),
                batch_size=None,
                collate_fn=_as_it_is,
                num_workers=workers,
                worker_init_fn=_begin_worker,
                prefetch_factor=self._settings.prefetch_factor if workers else None,
                multiprocessing_context="fork" if workers else None,  # a plugin's functions may not pickle
                generator=torch.Generator(),  # or it would draw from the one that dropout uses
            )
        with stop_signals_blocked():  # before the fork, at which some libraries start threads
            return iter(loader)

    def take(self, sample: int) -> tuple[int, LaneSample]:
        """This rank's samples, in order, each with its lane."""
        assert self._rounds is not None
        lane = sample % self._lanes.count
        while not self._ready[lane]:
            if isinstance(found := next(self._rounds), RunError):
                raise found
            for source, item in found.items():
                self._ready[source].append(item)
        return lane, self._ready[lane].popleft()
