"""Adds collectives and compute to the stand-in driver's trace of streams and events, and reads the trace."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from scripts.rehearsal import compat
from scripts.rehearsal.gpu import LIBRARY
from scripts.rehearsal.record import Collective
from scripts.rehearsal.timeline import Entry, Exposed, Kind, exposed_collectives


class Streams:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL(LIBRARY)
        self._driver.trace.argtypes = [ctypes.c_int64] * 3
        self.collectives: list[Collective] = []
        self._unawaited: dict[dist.Work, int] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        switch = ctypes.c_int.in_dll(self._driver, "tracing")
        switch.value = 1
        try:
            with compat.before_waits(self._wait):
                yield
        finally:
            switch.value = 0

    def note(self, kind: Kind, subject: int = 0) -> None:
        self._driver.trace(kind, torch.cuda.current_stream().cuda_stream, subject)

    def launch(self, collective: Collective, run: Callable[[], Any], is_async: bool) -> Any:
        """NCCL runs a collective on the current stream, or if it is asynchronous on one of its own.

        Such a stream, and the event on it, have a negative number here, which no address has.
        """
        number = len(self.collectives)
        self.collectives.append(collective)
        if not is_async:
            self.note(Kind.COLLECTIVE, number)
            return run()
        own = ~number
        self.note(Kind.RECORD, own)
        for kind, subject in ((Kind.WAIT, own), (Kind.COLLECTIVE, number), (Kind.RECORD, own)):
            self._driver.trace(kind, own, subject)
        result = run()
        self._unawaited[compat.work_of(result)] = number
        return result

    def _wait(self, work: dist.Work) -> None:
        if (number := self._unawaited.pop(work, None)) is not None:
            self.note(Kind.WAIT, ~number)

    def exposed(self) -> list[tuple[Collective, Exposed]]:
        """Lists the exposed collectives. One awaited out of Python's sight, as a functional one is, counts too."""
        length = ctypes.c_size_t.in_dll(self._driver, "trace_length").value
        rows = ctypes.POINTER(ctypes.c_int64 * 3).in_dll(self._driver, "trace_entries")
        found = exposed_collectives(Entry(*rows[index]) for index in range(length))
        unseen = set(self._unawaited.values()) - {each.collective for each in found}
        found += [Exposed(number, 0, False, False) for number in sorted(unseen)]
        return [(self.collectives[each.collective], each) for each in found]
