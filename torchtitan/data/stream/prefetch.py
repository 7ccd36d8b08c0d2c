"""Runs a rank's readers ahead of need, on a thread or in loader workers, and keeps their tokens until they are sent."""

import bisect
import collections
import itertools
import operator
import threading
from collections.abc import Mapping
from typing import NamedTuple

from torchtitan.data.stream.readers import (
    BlockReport,
    ReaderCursor,
    ReaderId,
    ReaderPool,
    ReadFailure,
    StreamInput,
    Target,
    TokenBlock,
    as_run_error,
)
from torchtitan.data.stream.spill_buffer import SpillBuffer
from torchtitan.errors import RunError
from torchtitan.runtime.background import BackgroundThread
from torchtitan.tokenizer.base import Tokenizer


class HeldBlock(NamedTuple):
    start: int  # among the reader's tokens
    stop: int
    key: int  # in the spill buffer
    origin: TokenBlock | None  # the block without its tokens, if samples are traced

    def origin_at(self, offset: int) -> tuple[int, int]:
        """Returns the shard and record of the document that has this token."""
        assert self.origin is not None
        ends = list(itertools.accumulate(length for length in self.origin.block.lengths if length >= 0))
        return self.origin.shard, self.origin.records[bisect.bisect_right(ends, offset - self.start)]


class Prefetcher:
    """Reads towards each reader's target in the background, and holds the tokens until they are released."""

    def __init__(
        self,
        streams: Mapping[int, StreamInput],
        tokenizer: Tokenizer,
        cursors: Mapping[ReaderId, ReaderCursor],
        workers: int,
        traced: bool,
    ) -> None:
        """Call it on the main thread: workers are forked, and end with the thread that forked them."""
        pool = None
        if workers := min(workers, len(cursors)):
            from torchtitan.data.stream.workers import WorkerPool, try_workers  # which imports torch

            pool = try_workers(lambda: WorkerPool(streams, tokenizer, cursors, workers))
        self._readers = pool or ReaderPool(streams, tokenizer, cursors)
        self._thread, self._changed, self._spill = BackgroundThread("readers"), threading.Condition(), SpillBuffer()
        self._held = {reader: collections.deque[HeldBlock]() for reader in cursors}
        self._totals = dict.fromkeys(cursors, 0)
        self._targets: dict[ReaderId, Target] = {}
        self._reports: list[BlockReport | ReadFailure] = []
        self._traced, self._closed = traced, False
        self.busy = False
        self.error: RunError | None = None  # of the workers or the spill buffer, and so of no one reader

    def request(self, targets: Mapping[ReaderId, Target]) -> None:
        with self._changed:
            for reader, target in targets.items():
                self._targets[reader] = max(target, self._targets.get(reader, target))
            if targets and not (self.busy or self.error):
                self.busy = True
                self._thread.submit(self._work)

    def collect(self, timeout: float) -> list[BlockReport | ReadFailure]:
        """Returns what was read since the last call. If that is nothing, it waits for work that is under way."""
        with self._changed:
            self._changed.wait_for(lambda: self._reports or not self.busy, timeout)
            reports, self._reports = self._reports, []
            return reports

    def block_at(self, reader: ReaderId, offset: int) -> HeldBlock:
        """Returns the block that has this token, and so all of its document or chunk."""
        with self._changed:
            held = self._held[reader]
            return held[bisect.bisect_right(held, offset, key=operator.attrgetter("stop"))]

    def tokens(self, block: HeldBlock) -> bytes:
        return self._spill.get(block.key)

    def release(self, reader: ReaderId, before: int) -> None:
        with self._changed:
            held = self._held[reader]
            while held and held[0].stop <= before:
                self._spill.drop(held.popleft().key)

    def close(self) -> None:
        self._closed = True
        self._thread.submit(self._readers.close)
        self._thread.submit(self._spill.close)

    def _work(self) -> None:
        """Fetches one reply and then submits itself again, so that the process can end between two."""
        if self._closed:
            return
        with self._changed:
            targets, self._targets = self._targets, {}
        try:
            reply = self._readers.serve(targets)
            with self._changed:
                self._reports += [each if isinstance(each, ReadFailure) else self._hold(each) for each in reply.results]
        except Exception as error:
            self.error = as_run_error(error, "the streams")
        with self._changed:
            self.busy = not self.error and (reply.busy or bool(self._targets))
            if self.busy:
                self._thread.submit(self._work)
            self._changed.notify_all()

    def _hold(self, result: TokenBlock) -> BlockReport:
        reader = result.block.reader
        start = self._totals[reader]
        stop = self._totals[reader] = start + len(result.marked) // 4
        origin = result._replace(marked=b"") if self._traced else None
        self._held[reader].append(HeldBlock(start, stop, self._spill.put(result.marked), origin))
        return result.block
