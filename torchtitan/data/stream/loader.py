"""Fills a step's samples from the job's streams. Each reader runs on one rank, and every rank follows each schedule.

All ranks call `read` together, on a thread beside the step. They tell each other of new blocks until the schedules
decide the step, and then send its tokens. No rank waits long for its own readers in one round, so that any rank can
end the rounds of all.
"""

import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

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
from torchtitan.data.stream.token_messages import (
    STARTS_DOCUMENT,
    MessageBuilder,
    SampleParts,
    Spans,
    cut_at_samples,
    unpack_message,
)
from torchtitan.data.tokens.corpus import SampleBatch
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import RunError
from torchtitan.runtime.exchange import Exchange
from torchtitan.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from torchtitan.data.stream.source import StreamSource
    from torchtitan.runtime.world import World

_ROUND_SECONDS = 0.25
_STEPS_AHEAD = 2
_SKIPPED_AT_ONCE = 2**22  # tokens


class StreamSkip(NamedTuple):
    """Asks a stream to skip its next samples."""

    samples: int
    sample_len: int  # that of the step which they were meant for


class StreamRead(NamedTuple):
    """Asks a stream for its next samples."""

    slots: np.ndarray  # their indices in the step


StreamRequest = StreamSkip | StreamRead


class Peers(NamedTuple):
    exchange: Exchange
    replicas: Sequence[Sequence[int]]  # for each data-parallel rank, the ranks that train on its samples


class StreamStep(NamedTuple):
    positions: dict[int, StreamPosition]  # after the step, of the streams that moved
    origins: dict[int, list[Origin]]  # by slot, if they are traced


def alone() -> Peers:
    """Returns the peers of a rank that is the only one."""
    return Peers(Exchange(0, 1, connect=NotImplemented), [[0]])


def connect_peers(world: "World", data_parallel_rank: int, timeout: timedelta) -> Peers:
    """Connects all ranks, which call it together, since any may read the tokens that another trains on."""
    shares = world.all_gather(data_parallel_rank)
    replicas: list[list[int]] = [[] for _ in range(max(shares) + 1)]
    for rank, share in enumerate(shares):
        replicas[share].append(rank)
    return Peers(world.new_exchange(timeout), replicas)


class StreamLoader:
    """Runs this rank's readers of all streams, and exchanges their tokens with the other ranks at each step."""

    def __init__(
        self,
        streams: Mapping[int, "StreamSource"],
        tokenizer: Tokenizer,
        settings: DataloaderConfig,
        peers: Peers,
        traced: bool = False,
    ) -> None:
        """Starts this rank's readers, and must run on the main thread.

        `streams` are keyed by their index among the sources. With `traced`, which needs a lone rank, `read` also
        returns the file and record of each document.
        """
        self._exchange, self._replicas = peers
        self._streams = streams
        self._steps_ahead, self._traced = settings.prefetch_factor or _STEPS_AHEAD, traced
        rank, ranks = self._exchange.rank, self._exchange.size
        self._own_readers, cursors = dict[int, list[int]](), dict[ReaderId, ReaderCursor]()
        for index, stream in self._streams.items():
            count = stream.schedule.assigner.readers
            rank_of_reader = [(reader * ranks // count + index) % ranks for reader in range(count)]
            self._own_readers[index] = [reader for reader in range(count) if rank_of_reader[reader] == rank]
            cursors |= {(index, reader): stream.schedule.starts[reader] for reader in self._own_readers[index]}
        inputs = {
            index: StreamInput(stream.text, stream.schedule.assigner, stream.chat, stream.omitted)
            for index, stream in self._streams.items()
        }
        self._prefetcher = Prefetcher(inputs, tokenizer, cursors, settings.num_workers, traced)
        weakref.finalize(self, self._prefetcher.close).atexit = False
        self._reason: Exception | None = None
        self._reading = False

    @property
    def waits_for_others(self) -> bool:
        return self._reading and not self._prefetcher.busy

    def give_up(self, reason: Exception) -> None:
        """Makes `read` raise that on every rank, unless the step is decided already. Any thread may call it."""
        self._reason = reason

    def read(
        self,
        requests: Mapping[int, Sequence[StreamRequest]],
        batch: SampleBatch,
        documents: bool,
        starts: Sequence[int] = (0,),
    ) -> StreamStep:
        """Fills the rows of this rank's `batch` that come from streams. `starts` has each replica's first slot."""
        self._reading = True
        try:
            sample_len = batch.tokens.shape[1]
            builder, origins = MessageBuilder(starts, sample_len), dict[int, list[Origin]]()
            counts = {
                index: sample_len * sum(len(request.slots) for request in each if isinstance(request, StreamRead))
                for index, each in requests.items()
            }
            for index in requests:
                self._streams[index].check_refusal(sample_len)
            self._prefetch(counts)  # so that the ranks work on all streams at once
            failure = None
            for index, each in requests.items():
                for request in each:
                    if isinstance(request, StreamSkip):
                        self._skip(index, request, sample_len)
                    else:
                        spans = self._take(index, len(request.slots) * sample_len, sample_len)
                        is_own = np.isin(spans.readers, self._own_readers[index])
                        parts = cut_at_samples(spans, is_own, request.slots, sample_len)
                        failure = failure or self._pack(index, parts, builder, origins)
                self._release(index)
            positions = {index: self._streams[index].schedule.position for index in requests}
            self._prefetch({index: count * self._steps_ahead for index, count in counts.items()})
            self._deliver(builder, failure, batch, documents)
            return StreamStep(positions, origins)
        finally:
            self._reading = False

    def _take(self, index: int, count: int, sample_len: int) -> Spans:
        """Returns a stream's next `count` tokens, once the ranks have shared enough blocks to decide them."""
        schedule, all_spans = self._streams[index].schedule, list[Spans]()
        while True:
            given = schedule.take(count, sample_len)
            all_spans += (more := schedule.without_excluded(given))
            if not (count := count - sum(int(spans.lengths.sum()) for spans in more)):
                return Spans(*map(np.concatenate, zip(*all_spans, strict=True)))
            if given and more is not given:  # some were excluded, and the schedule may have others
                continue
            self._prefetch({index: count}, stalled=True)
            for item in self._share_reports(self._prefetcher.collect(_ROUND_SECONDS)):
                if isinstance(item, BlockReport):
                    self._streams[item.reader[0]].add(item)
                elif isinstance(item, ReadFailure):
                    self._streams[item.reader[0]].schedule.fail(item.reader[1], item.error)

    def _skip(self, index: int, request: StreamSkip, sample_len: int) -> None:
        if not self._streams[index].chat:  # a packed sample is whole or not there, so it has the present length
            sample_len = request.sample_len
        count = request.samples * sample_len
        at_once = -(-_SKIPPED_AT_ONCE // sample_len) * sample_len
        for done in range(0, count, at_once):
            self._take(index, min(at_once, count - done), sample_len)
            self._release(index)

    def _share_reports(self, reports: list[Any]) -> list[Any]:
        """Returns the new reports of all ranks, or raises the error with which one of them has given up."""
        reports = self._exchange.gather([*reports, *filter(None, [self._reason, self._prefetcher.error])])
        if reason := next((item for item in reports if isinstance(item, Exception)), None):
            raise reason
        return reports

    def _prefetch(self, counts: Mapping[int, int], stalled: bool = False) -> None:
        targets: dict[ReaderId, Target] = {}
        for index, count in counts.items():
            if own := self._own_readers[index]:
                wanted = self._streams[index].schedule.targets(count, own, stalled)
                targets |= {(index, reader): target for reader, target in wanted.items()}
        self._prefetcher.request(targets)

    def _release(self, index: int) -> None:
        for reader in self._own_readers[index]:
            self._prefetcher.release((index, reader), self._streams[index].schedule.released(reader))

    def _pack(
        self, index: int, parts: SampleParts, builder: MessageBuilder, origins: dict[int, list[Origin]]
    ) -> RunError | None:
        """Adds the parts' tokens to the messages. An error is returned, since the other ranks must hear of it."""
        held: dict[int, bytes] = {}
        for reader, offset, length, slot, column, joins in zip(*(column.tolist() for column in parts), strict=True):
            block = self._prefetcher.block_at((index, reader), offset)
            if block.key not in held:
                try:
                    held[block.key] = self._prefetcher.tokens(block)
                except RunError as error:
                    return error
            at = 4 * (offset - block.start)
            marked = held[block.key][at : at + 4 * length]
            if joins and not marked[0] & STARTS_DOCUMENT:  # a resumed document must not attend to the last one
                marked = bytes([marked[0] | STARTS_DOCUMENT]) + marked[1:]
            builder.add(slot, column, marked)
            if self._traced:
                shard, record = block.origin_at(offset)
                origins.setdefault(slot, []).append(Origin(self._streams[index].text.names[shard], record))
        return None

    def _deliver(self, builder: MessageBuilder, failure: RunError | None, batch: SampleBatch, documents: bool) -> None:
        messages: list[Any] = [(self._replicas[rank], message) for rank, message in builder.messages().items()]
        for item in self._exchange.route([(range(self._exchange.size), failure)] if failure else messages):
            if isinstance(item, RunError):
                raise item
            unpack_message(item, batch, documents)
