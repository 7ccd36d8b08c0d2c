"""Fills a step's samples from the job's streams. Each reader runs on one rank, and every rank follows each schedule.

All ranks call `read` together, on a thread beside the step. They tell each other of new blocks until the schedules
decide the step, and then send its tokens. No rank waits long for its own readers in one round, so that any rank can
end the rounds of all.
"""

import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from torchtitan.config.schema import DataloaderConfig
from torchtitan.data.stream.prefetch import Prefetcher
from torchtitan.data.stream.readers import (
    BlockReport,
    ReaderCursor,
    ReaderId,
    ReadFailure,
    StreamInput,
    Target,
)
from torchtitan.data.stream.schedule import StreamPosition
from torchtitan.data.stream.stream import Stream
from torchtitan.data.stream.token_messages import MessageBuilder, SampleParts, Spans, cut_at_samples, unpack_message
from torchtitan.data.tokens.corpus import Windows
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import RunError
from torchtitan.runtime.channel import GlooGroup
from torchtitan.runtime.exchange import Exchange
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer

_ROUND_SECONDS = 0.25
_STEPS_AHEAD = 2
_PASSED_AT_ONCE = 2**22  # tokens


class SkipThenRead(NamedTuple):
    """A stream passes over some samples, and then gives the next ones."""

    passed: range
    passed_tokens: int  # they all have one length, that of the step that they were meant for
    slots: np.ndarray  # in the step


class Peers(NamedTuple):
    exchange: Exchange
    replicas: Sequence[Sequence[int]]  # for each data-parallel rank, the ranks that train on its samples


class StreamStep(NamedTuple):
    positions: dict[int, StreamPosition]  # after the step, of the streams that moved
    origins: dict[int, list[Origin]]  # by slot, if they are traced


def alone() -> Peers:
    return Peers(Exchange(0, 1, connect=NotImplemented), [[0]])


def connect_peers(world: World, data_parallel_rank: int, timeout: timedelta) -> Peers:
    """Connects all ranks, which call it together, since any may read the tokens that another trains on."""
    shares = world.gather(data_parallel_rank)
    replicas: list[list[int]] = [[] for _ in range(max(shares) + 1)]
    for rank, share in enumerate(shares):
        replicas[share].append(rank)
    store = dist.PrefixStore(f"exchange-{world.store.add(f'exchanges/{world.rank}', 1)}", world.store)
    return Peers(Exchange(world.rank, world.size, lambda line: GlooGroup(store, line, world.rank, timeout)), replicas)


class StreamLoader:
    def __init__(
        self,
        streams: Mapping[int, Stream],
        tokenizer: Tokenizer,
        settings: DataloaderConfig,
        peers: Peers,
        traced: bool = False,
    ) -> None:
        """On the main thread. `streams` are by their place among the sources. Only a lone rank can trace samples."""
        self._exchange, self._replicas = peers
        self._streams = streams
        self._steps_ahead, self._traced = settings.prefetch_factor or _STEPS_AHEAD, traced
        rank, ranks = self._exchange.rank, self._exchange.size
        self._own, cursors = dict[int, list[int]](), dict[ReaderId, ReaderCursor]()
        for index, stream in self._streams.items():
            count = stream.schedule.assigner.readers
            self._own[index] = [reader for reader in range(count) if (reader * ranks // count + index) % ranks == rank]
            cursors |= {(index, reader): stream.schedule.starts[reader] for reader in self._own[index]}
        dealt = {
            index: StreamInput(stream.text, stream.schedule.assigner, stream.chat)
            for index, stream in self._streams.items()
        }
        self._producer = Prefetcher(dealt, tokenizer, cursors, settings.num_workers, traced)
        weakref.finalize(self, self._producer.close).atexit = False
        self._reason: Exception | None = None
        self._reading = False

    @property
    def waits_for_others(self) -> bool:
        return self._reading and not self._producer.busy

    def give_up(self, reason: Exception) -> None:
        """From any thread. Unless the step is decided already, `read` raises that on every rank."""
        self._reason = reason

    def read(self, legs: Mapping[int, Sequence[SkipThenRead]], windows: Windows, documents: bool) -> StreamStep:
        """Fills those of this rank's `windows` that come from streams."""
        self._reading = True
        try:
            packer, origins = MessageBuilder(*windows.tokens.shape), dict[int, list[Origin]]()
            window = windows.tokens.shape[1]
            counts = {index: sum(len(leg.slots) for leg in each) * window for index, each in legs.items()}
            for index in legs:
                self._streams[index].check_losses(window)
            self._request(counts)  # so that the ranks work on all streams at once
            failure = None
            for index, each in legs.items():
                for leg in each:
                    if self._streams[index].chat:  # a packed sample is whole or not there, so it has the present length
                        self._pass_over(index, len(leg.passed) * window, window)
                    elif leg.passed_tokens:
                        self._pass_over(index, leg.passed_tokens, leg.passed_tokens // max(1, len(leg.passed)))
                    if len(leg.slots):
                        spans = self._take(index, len(leg.slots) * window, window)
                        parts = cut_at_samples(spans, np.isin(spans.readers, self._own[index]), leg.slots, window)
                        failure = failure or self._pack(index, parts, packer, origins)
                self._release(index)
            positions = {index: self._streams[index].schedule.position for index in legs}
            self._request({index: count * self._steps_ahead for index, count in counts.items()})
            self._deliver(packer, failure, windows, documents)
            return StreamStep(positions, origins)
        finally:
            self._reading = False

    def _take(self, index: int, count: int, window: int) -> Spans:
        schedule, taken = self._streams[index].schedule, list[Spans]()
        while True:
            given = schedule.take(count, window)
            taken += (more := schedule.without_held_out(given))
            if not (count := count - sum(int(spans.lengths.sum()) for spans in more)):
                return Spans(*map(np.concatenate, zip(*taken, strict=True)))
            if given and more is not given:  # some were passed over, and the schedule may have others
                continue
            self._request({index: count}, stalled=True)
            for item in self._round(self._producer.collect(_ROUND_SECONDS)):
                if isinstance(item, BlockReport):
                    self._streams[item.reader[0]].add(item)
                elif isinstance(item, ReadFailure):
                    self._streams[item.reader[0]].schedule.fail(item.reader[1], item.error)

    def _pass_over(self, index: int, count: int, window: int) -> None:
        at_once = -(-_PASSED_AT_ONCE // window) * window
        for done in range(0, count, at_once):
            self._take(index, min(at_once, count - done), window)
            self._release(index)

    def _round(self, news: list[Any]) -> list[Any]:
        news = self._exchange.gather([*news, *filter(None, [self._reason, self._producer.error])])
        if reason := next((item for item in news if isinstance(item, Exception)), None):
            raise reason
        return news

    def _request(self, counts: Mapping[int, int], stalled: bool = False) -> None:
        targets: dict[ReaderId, Target] = {}
        for index, count in counts.items():
            if own := self._own[index]:
                wanted = self._streams[index].schedule.targets(count, own, stalled)
                targets |= {(index, reader): target for reader, target in wanted.items()}
        self._producer.request(targets)

    def _release(self, index: int) -> None:
        for reader in self._own[index]:
            self._producer.release((index, reader), self._streams[index].schedule.released(reader))

    def _pack(
        self, index: int, parts: SampleParts, packer: MessageBuilder, origins: dict[int, list[Origin]]
    ) -> RunError | None:
        """An error is returned, since the other ranks have yet to hear of it."""
        held: dict[int, bytes] = {}
        for reader, offset, length, slot, column, joins in zip(*(column.tolist() for column in parts), strict=True):
            block = self._producer.block_at((index, reader), offset)
            if block.key not in held:
                try:
                    held[block.key] = self._producer.tokens(block)
                except RunError as error:
                    return error
            at = 4 * (offset - block.start)
            marked = held[block.key][at : at + 4 * length]
            if joins and not marked[0] & 1:  # it resumes a document, which must not attend to the one that ended
                marked = bytes([marked[0] | 1]) + marked[1:]
            packer.add(slot, column, marked)
            if self._traced:
                shard, record = block.origin_at(offset)
                origins.setdefault(slot, []).append(Origin(self._streams[index].text.names[shard], record))
        return None

    def _deliver(self, packer: MessageBuilder, failure: RunError | None, windows: Windows, documents: bool) -> None:
        parcels: list[Any] = [(self._replicas[rank], parcel) for rank, parcel in packer.parcels().items()]
        for item in self._exchange.route([(range(self._exchange.size), failure)] if failure else parcels):
            if isinstance(item, RunError):
                raise item
            unpack_message(item, windows, documents)
