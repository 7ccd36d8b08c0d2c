"""Loader workers that outlive a stop signal to the job, and that the job can do without."""

import errno
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch.utils.data

from torchtitan.data.stream.readers import PoolReply, ReaderCursor, ReaderId, ReaderPool, StreamInput, Target
from torchtitan.log import logger
from torchtitan.runtime.processes import STOP_SIGNALS, die_with_parent, stop_signals_blocked
from torchtitan.tokenizer.base import Tokenizer

T = TypeVar("T")


class _WorkerDataset(torch.utils.data.IterableDataset):
    """Each worker answers each request with one reply."""

    def __init__(self, readers: Sequence[ReaderPool]) -> None:
        self._readers = readers
        self.requests = [multiprocessing.get_context("fork").SimpleQueue() for _ in readers]

    def __iter__(self) -> Iterator[PoolReply]:
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        return map(self._readers[worker.id].serve, iter(self.requests[worker.id].get, None))


class WorkerPool:
    """Does the work of a `ReaderPool` in loader workers, each of which has some of the readers."""

    def __init__(
        self,
        streams: Mapping[int, StreamInput],
        tokenizer: Tokenizer,
        cursors: Mapping[ReaderId, ReaderCursor],
        count: int,
    ) -> None:
        self._worker_of = {reader: index % count for index, reader in enumerate(cursors)}
        parts = [dict(list(cursors.items())[index::count]) for index in range(count)]
        self._dataset = _WorkerDataset([ReaderPool(streams, tokenizer, part, count) for part in parts])
        self._replies: Iterator[Any] = start_workers(self._dataset, count)

    def serve(self, targets: Mapping[ReaderId, Target]) -> PoolReply:
        for index, requests in enumerate(self._dataset.requests):
            requests.put({reader: to for reader, to in targets.items() if self._worker_of[reader] == index})
        replies = [next(self._replies) for _ in self._dataset.requests]
        return PoolReply(
            [result for reply in replies for result in reply.results], any(reply.busy for reply in replies)
        )

    def close(self) -> None:
        for requests in self._dataset.requests:
            requests.put(None)


def start_workers(dataset: torch.utils.data.IterableDataset, workers: int) -> Iterator[Any]:
    """Starts the workers, and returns an iterator over the items of each in turn."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*set_vital")  # torchdata 0.11 makes a deprecated call
        loader = StatefulDataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=_begin_worker,
            prefetch_factor=1,
            multiprocessing_context="fork",  # a plugin's functions may not pickle
            generator=torch.Generator(),  # or it would draw from the one that dropout uses
        )
    before = signal.getsignal(signal.SIGCHLD)
    with stop_signals_blocked():  # before the fork, at which some libraries start threads
        items = iter(loader)
    # PyTorch's handler would raise a worker's death inside a collective. Reading finds it too, and the job then saves.
    if signal.getsignal(signal.SIGCHLD) != before:
        signal.signal(signal.SIGCHLD, before)
    return items


def try_workers(start: Callable[[], T]) -> T | None:
    """Calls `start`, or returns None if the system has no room for workers. The samples are the same without them."""
    others, hook = set(multiprocessing.active_children()), sys.unraisablehook
    try:
        return start()
    except OSError as error:
        where = " in /dev/shm" if error.errno == errno.ENOSPC else ""  # their queues' locks are there
        _warn_once(f"warning: cannot start loader workers: {error.strerror}{where}. The rank reads by itself.")
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
            worker.join()
        sys.unraisablehook = lambda _: None  # the half-built loader fails again as it is freed, with the error
    finally:
        sys.unraisablehook = hook
    return None


def _begin_worker(index: int) -> None:
    die_with_parent()
    gc.enable()  # it was forked from a loop that schedules its own collections
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_exit_on_signal_from_rank, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_on_signal_from_rank() -> None:
    """A scheduler signals every process of a job. A worker that died of that would fail its rank's last save."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _unchanged(item: Any) -> Any:
    return item
