"""Tells from outside whether a process is working, for work such as a compiler's that cannot report progress."""

import contextlib
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

# Pollers, loggers and the watchdog itself stay well under each of these.
_RUNNING_SHARE = 0.2  # of the samples
_CPU_SHARE = 0.05  # of one core
_BYTES_PER_SECOND = 2**16
_BLOCK_BYTES = 512


class _Usage(NamedTuple):
    own_cpu: float
    helpers_cpu: float
    bytes: int


class Activity:
    """Watches the thread `thread` and this process's helpers, from another thread, in windows of `window` seconds."""

    def __init__(self, window: float, busy_waits: bool, thread: int) -> None:
        """`busy_waits` says that a waiting thread keeps its core busy, as on a GPU, so that is no sign of work."""
        self._window = window
        self._own_cpu: Callable[[], float] = lambda: 0.0
        if not busy_waits:
            self._own_cpu = _cpu_clock_of(thread)
        self._positions: object = None
        self.reset()

    def reset(self) -> None:
        self._seconds = self._running = 0.0
        self._before: _Usage | None = None

    def sample(self, tick: float, positions: object) -> bool:
        """Returns True at the end of a window in which the process has worked. `positions` locate its threads."""
        self._seconds += tick
        if positions != self._positions:
            self._running += tick
        self._positions = positions
        # Listing the processes takes milliseconds, which a rank that keeps reporting progress never pays.
        if self._before is None and self._seconds > self._window / 2:
            self._before = self._usage()
        if self._before is None or self._seconds < self._window:
            return False
        own, helpers, io_bytes = (now - then for now, then in zip(self._usage(), self._before, strict=True))
        half, running = self._seconds / 2, self._running > _RUNNING_SHARE * self._seconds
        self.reset()
        return running or max(own, helpers) > _CPU_SHARE * half or io_bytes > _BYTES_PER_SECOND * half

    def _usage(self) -> _Usage:
        ended, own = resource.getrusage(resource.RUSAGE_CHILDREN), resource.getrusage(resource.RUSAGE_SELF)
        helpers = ended.ru_utime + ended.ru_stime
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                helpers += sum(child.cpu_times()[:4])  # with its own ended children's
        return _Usage(self._own_cpu(), helpers, (own.ru_inblock + own.ru_oublock) * _BLOCK_BYTES)


def _cpu_clock_of(thread: int) -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS
        return time.process_time
    clock = time.pthread_getcpuclockid(thread)
    return lambda: time.clock_gettime(clock)
