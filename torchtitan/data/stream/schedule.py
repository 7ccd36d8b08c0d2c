"""The order of a stream's documents. Every rank computes it alike, from the lengths that the readers report.

A document's *time* is its reader's progress: the tokens that the reader has given in this epoch, up to the document's
middle, divided by the reader's bytes. The *horizon* is the time up to which every reader has reported.

Merged by time, all readers get through their shards together, whatever the files' sizes. The merged documents are cut
into shuffle buffers. Nothing depends on when a block is reported.

`text_schedule.py` and `chat_schedule.py` turn the buffers into samples.
"""

import abc
import collections
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import Tally
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream.assignment import AssignmentKey, ShardAssigner, shuffled
from torchtitan.data.stream.readers import BlockReport, ReaderCursor, Target
from torchtitan.data.stream.token_messages import Spans
from torchtitan.errors import InputError, RunError

# A buffer of long documents ends early, at this many tokens for each document that it may hold.
_TOKENS_PER_DOCUMENT, _LEAST_TOKENS = 2**12, 2**22
_DOCUMENT = np.dtype(
    [
        ("time", "f8"),
        ("reader", "i4"),
        ("offset", "i8"),
        ("length", "i8"),
        ("skipped", "i8"),
        ("continues", "?"),
        ("is_file", "?"),  # whether it is all of its shard, or a chunk of a document that is
    ]
)
_OFFSET_BITS = 44  # a reader and an offset among its tokens make one number
_OPTIONAL = ("packings", "cut", "unanswered", "lost", "judged", "refusal", "solo", "apart")


class Shuffle(NamedTuple):
    seed: int | None
    size: int  # of a buffer, in documents


class StreamPosition(NamedTuple):
    """A stream's position. It holds the start of the shuffle buffer, so a resume refills the buffer and saves none."""

    assignment_key: AssignmentKey
    shuffle: Shuffle
    epoch: int = 0
    buffer: int = 0  # the buffer's number in this epoch
    before: int = 0  # the tokens given in this epoch, other than the buffer's
    token: int = 0  # the tokens given of the buffer; 0 if none is begun
    readers: Sequence[tuple[ReaderCursor, int]] = ()  # each one's block, and its entries that came before the buffer
    skipped: int = 0  # records with no text, to the end of the buffer
    epoch_tokens: int = 0  # the size of an epoch, or 0 until that is known
    time: float = 0.0  # of the buffer's last document

    # Only `ChatSchedule` sets these.
    packings: Sequence[Sequence[int]] = ()  # of the buffer; each is a `_Packing`
    cut: int = 0  # conversations that lost their last turns
    unanswered: int = 0  # conversations that were skipped, since no answer fits or a turn is empty
    lost: int = 0  # tokens that would have counted
    judged: Sequence[int] = ()  # the present sample length, the tokens that were packed for it, and their tally
    refusal: str = ""  # the error that stops the job, if too many tokens are lost

    # Only `TextSchedule` sets these.
    solo: Sequence[Sequence[int]] = ()  # of each solo reader: its number, and the first two fields of its `_Solo`
    apart: Sequence[int] = ()  # the readers that were solo when the buffer began, and that it therefore leaves out

    @property
    def judged_tally(self) -> Tally:
        return Tally(*self.judged[2:])

    def to_json(self) -> dict[str, Any]:
        """Returns it as JSON values. Checkpoints call the assignment key "deal", and lack optional fields at 0."""
        readers = [[at.epoch, at.shards_done, list(at.file), at.tokens, entries] for at, entries in self.readers]
        fields = {name: value for name, value in self._asdict().items() if value or name not in _OPTIONAL}
        key = fields.pop("assignment_key")
        return {
            "deal": list(key if key.shards else key[:2]),
            **fields,
            "shuffle": list(self.shuffle),
            "readers": readers,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "StreamPosition":
        readers = [
            (ReaderCursor(epoch, shards_done, FileCursor(*file), tokens), entries)
            for epoch, shards_done, file, tokens, entries in saved["readers"]
        ]
        fields: dict[str, Any] = saved | {"shuffle": Shuffle(*saved["shuffle"]), "readers": readers}
        return cls(AssignmentKey(*fields.pop("deal")), **fields)


class _Arrival(NamedTuple):
    """A reported block whose documents have yet to be merged by time."""

    reader: int
    epoch_offset: int  # the reader's tokens before it, in its epoch
    offset: int  # the reader's tokens before it, since this schedule began
    used: int  # its entries that came before the position that was resumed
    continues: bool
    is_file: bool
    lengths: list[int]


@dataclass(slots=True)
class _ReaderQueue:
    """The blocks that one reader has reported, and that the schedule still needs."""

    tail: ReaderCursor  # the start of the oldest block
    used: int  # that block's entries that have gone into buffers
    head: ReaderCursor  # the end of the newest block
    # Of each block: its number of entries, the reader's tokens at its end, and the cursor there.
    blocks: collections.deque[tuple[int, int, ReaderCursor]] = field(default_factory=collections.deque)
    reported: int = 0  # tokens, up to the head
    released: int = 0  # tokens, up to the tail
    error: RunError | None = None

    def use(self, entries: int) -> None:
        self.used += entries
        while self.used and self.blocks and self.used >= self.blocks[0][0]:
            self._release()

    def begin(self, epoch: int) -> None:
        while self.tail.epoch < epoch:
            self._release()

    def _release(self) -> None:
        entries, self.released, self.tail = self.blocks.popleft()
        self.used -= entries


class StreamSchedule(abc.ABC):
    """Merges the readers' documents into shuffle buffers, and says how far each reader should read."""

    def __init__(self, name: str, assigner: ShardAssigner, shuffle: Shuffle, start: StreamPosition) -> None:
        self._name, self.assigner, self._shuffle, self.position = name, assigner, shuffle, start
        # A saved position may have more readers than there are now. Those have no shards.
        starts = [*start.readers[: assigner.readers]]
        starts += [(ReaderCursor(start.epoch), 0)] * (assigner.readers - len(starts))
        self._readers = [_ReaderQueue(cursor, used, cursor) for cursor, used in starts]
        self.starts = [cursor for cursor, _ in starts]
        self._arrived: dict[int, list[_Arrival]] = collections.defaultdict(list)
        self._waiting = np.empty(0, _DOCUMENT)  # of this epoch, by time
        self._buffer: np.ndarray | None = None  # shuffled
        self._ends, self._size = np.empty(0, np.int64), 0  # of its documents and of the whole, in tokens
        self._times = 0.0, 0.0  # of its earliest and latest documents
        self._excluded: dict[int, list[range]] = {}  # by reader, the offsets of the tokens that are left out, in order

    def add(self, block: BlockReport) -> None:
        index, reader = block.reader[1], self._readers[block.reader[1]]
        used = self._entries_before_resume(index)
        is_file = len(block.lengths) == 1 and (block.continues or block.end.file == FileCursor())
        arrival = _Arrival(index, reader.head.tokens, reader.reported, used, block.continues, is_file, block.lengths)
        self._arrived[reader.head.epoch].append(arrival)
        start = reader.reported
        reader.reported += sum([length for length in block.lengths if length > 0])
        for low, high in block.excluded:
            ranges = self._excluded.setdefault(index, [])
            first = ranges.pop().start if ranges and ranges[-1].stop == start + low else start + low
            ranges.append(range(first, start + high))
        reader.blocks.append((len(block.lengths), reader.reported, block.end))
        reader.head = block.end

    def _entries_before_resume(self, index: int) -> int:
        """Returns how many entries of a reader's next block were given before a resume, which began within it."""
        reader = self._readers[index]
        return reader.used if reader.head == self.starts[index] else 0

    def fail(self, reader: int, error: RunError) -> None:
        """Keeps a reader's error until the stream gets there, so that it is raised at the same step on any layout."""
        self._readers[reader].error = error

    def released(self, reader: int) -> int:
        """Returns the offset before which that reader's tokens are no longer needed."""
        return self._readers[reader].released

    @abc.abstractmethod
    def take(self, count: int, sample_len: int) -> list[Spans]:
        """Returns the next `count` tokens, which end a sample, or as many as the reported blocks decide."""

    def without_excluded(self, all_spans: list[Spans]) -> list[Spans]:
        """Returns what `take` has just given, without the excluded tokens. A packed sample gains padding instead."""
        if not self._excluded:
            return all_spans
        edges = [
            (index << _OFFSET_BITS) + edge
            for index, ranges in sorted(self._excluded.items())
            for each in ranges
            for edge in (each.start, each.stop)
        ]
        kept, sorted_edges = [], np.array(edges, np.int64)
        for readers, offsets, lengths in all_spans:
            places, is_padding = (readers.astype(np.int64) << _OFFSET_BITS) + offsets, readers < 0
            is_excluded = sorted_edges.searchsorted(places, "right") % 2 == 1
            if not (is_excluded | is_padding).all():
                padded = np.where(is_padding, lengths + lengths[is_excluded].sum(), lengths)
                kept.append(Spans(readers[~is_excluded], offsets[~is_excluded], padded[~is_excluded]))
        for index, ranges in self._excluded.items():
            ranges[:] = [each for each in ranges if each.stop > self._readers[index].released]
        return kept

    def targets(self, count: int, readers: Iterable[int], stalled: bool) -> dict[int, Target]:
        """Estimates how far these readers must read for `count` more tokens. Too low a guess costs another round."""
        self._merge()
        wanted = self._next_epoch_targets(count, readers) or self._targets(count, readers, stalled)
        return {i: to for i, to in wanted.items() if to > (self._readers[i].head.epoch, self._readers[i].head.tokens)}

    def _next_epoch_targets(self, count: int, readers: Iterable[int]) -> dict[int, Target]:
        """Returns targets in a later epoch, if this one is known to have fewer than `count` tokens left."""
        at = self.position
        total = at.epoch_tokens
        if all(reader.head.epoch > at.epoch for reader in self._readers):
            total = at.before + self._size + self._unbuffered()
        if not total or at.before + at.token + count <= total:
            return {}
        if self._is_whole_epoch():
            further, rest = divmod(at.before + at.token + count, total)
        else:
            further, rest = 1, at.before + at.token + count - total
        weights = self.assigner.assignment(at.epoch + further).weights
        time = (rest + self._size) / sum(weights)
        return {index: (at.epoch + further, math.ceil(time * weights[index]) + 1) for index in readers}

    def _targets(self, count: int, readers: Iterable[int], stalled: bool) -> dict[int, Target]:
        """Returns the targets for `count` more tokens from this epoch's buffers."""
        at, weights = self.position, self.assigner.assignment(self.position.epoch).weights
        more, live = count - (self._size - at.token), self._live_weight()
        if more <= 0 or not live:
            return {}
        time = at.time + (more + self._size) / live
        if stalled and (horizon := self._slowest()[0]) < math.inf:
            ready = self._waiting["length"][self._ready(horizon)]
            time = max(time, horizon + (int(ready.sum()) / 4 + 1) / live)
        return {index: (at.epoch, math.ceil(time * weights[index]) + 1) for index in readers}

    def _is_whole_epoch(self) -> bool:
        """Whether this epoch has every record of every shard, so that its tokens tell the size of the next."""
        return self.position.epoch not in self.assigner.consumed and not self.position.assignment_key.shards

    def _unbuffered(self) -> int:
        """Returns this epoch's tokens that have been reported, and have neither been given nor gone into a buffer."""
        return int(self._waiting["length"].sum())

    def _apart(self) -> Collection[int]:
        """Returns the readers that have no part in the present buffer, or in the next one if none is begun."""
        return ()

    def _live(self) -> list[tuple[int, int]]:
        """Returns each reader that may yet report documents for this epoch's buffers, with its weight."""
        epoch, apart = self.position.epoch, self._apart()
        weights = enumerate(self.assigner.assignment(epoch).weights)
        return [(i, weight) for i, weight in weights if self._readers[i].head.epoch == epoch and i not in apart]

    def _live_weight(self) -> int:
        return sum(weight for _, weight in self._live())

    def _slowest(self) -> tuple[float, int]:
        """Returns the horizon, the time before which all documents have been reported, and the reader that sets it."""
        times = ((self._readers[index].head.tokens / weight, index) for index, weight in self._live())
        return min(times, default=(math.inf, 0))

    def _ready(self, horizon: float, most: int | None = None) -> np.ndarray:
        """Returns the places among the waiting documents of the first ones that buffers take before the horizon."""
        apart = self._apart()
        waiting = self._waiting if apart else self._waiting[:most]
        readers = waiting["reader"][: waiting["time"].searchsorted(horizon)]
        return np.flatnonzero(~np.isin(readers, [*apart]))[:most] if apart else np.arange(len(readers))

    def _merge(self) -> None:
        """Sorts the documents of the newly reported blocks into those that wait for a buffer."""
        if not (arrived := self._arrived.pop(self.position.epoch, None)):
            return
        *columns, lists = zip(*arrived, strict=True)
        counts = np.array([len(each) for each in lists])
        readers, earlier, offsets, used, continues, is_file = (np.repeat(column, counts) for column in columns)
        entries = np.array([entry for each in lists for entry in each], np.int64)
        lengths, firsts = entries.clip(min=0), np.repeat(counts.cumsum() - counts, counts)
        starts = lengths.cumsum() - lengths
        within = starts - starts[firsts]

        new = np.empty(len(entries), _DOCUMENT)
        weights = np.array(self.assigner.assignment(self.position.epoch).weights, np.float64)
        new["time"] = (earlier + within + lengths / 2) / weights[readers]
        new["reader"], new["offset"], new["length"] = readers, offsets + within, lengths
        new["skipped"] = lengths - entries  # a negative entry counts records with no text
        new["continues"], new["is_file"] = continues, is_file  # a chunk is alone in its block
        waiting = np.concatenate([self._waiting, new[np.arange(len(new)) - firsts >= used]])
        self._waiting = waiting[np.lexsort((waiting["reader"], waiting["time"]))]

    def _next_buffer(self) -> bool:
        """Begins the next buffer. Returns False if it needs more blocks, or if a long text file has to come first."""
        if self._buffer is not None:
            self._leave_buffer()
        self._merge()
        (horizon, slowest), apart = self._slowest(), self._apart()
        if horizon == math.inf and not len(self._waiting) and not apart:
            self._next_epoch()
            return self._next_buffer()

        at = self.position
        shuffle = at.shuffle if at.token else self._shuffle  # a resumed buffer must be the one that was begun
        places = self._ready(horizon, shuffle.size)
        ready = self._waiting[places] if apart else self._waiting[: len(places)]
        most = max(_LEAST_TOKENS, _TOKENS_PER_DOCUMENT * shuffle.size)
        count = min(shuffle.size, int(ready["length"].cumsum().searchsorted(most)) + 1) if len(ready) else 1
        if len(unfinished := np.flatnonzero(ready["continues"][:count])):
            count = int(unfinished[0])
        last = len(ready) < count
        if last and horizon < math.inf:
            if error := self._readers[slowest].error:
                raise error
            return False
        if not len(documents := ready[:count]):
            return False

        self._waiting = np.delete(self._waiting, places[:count]) if apart else self._waiting[count:]
        self._buffer = documents[shuffled(len(documents), shuffle.seed, "buffer", at.epoch, at.buffer)]
        self._ends, self._times = self._buffer["length"].cumsum(), tuple(documents["time"][[0, -1]].tolist())
        self._size = int(self._ends[-1])
        self.position = at._replace(
            shuffle=shuffle,
            readers=self._cursors(),
            skipped=at.skipped + (0 if at.token else int(documents["skipped"].sum())),
            epoch_tokens=at.before + self._size if last and not apart and self._is_whole_epoch() else at.epoch_tokens,
            time=self._times[1],
            apart=sorted(apart) or (),
        )
        return True

    def _cursors(self) -> list[tuple[ReaderCursor, int]]:
        return [(reader.tail, reader.used) for reader in self._readers]

    def _leave_buffer(self) -> None:
        assert self._buffer is not None
        for index, entries in enumerate(np.bincount(self._buffer["reader"]).tolist()):
            if entries:
                self._readers[index].use(entries)
        at = self.position
        self.position = at._replace(buffer=at.buffer + 1, before=at.before + self._size, token=0, apart=())
        self._buffer, self._size = None, 0

    def _next_epoch(self) -> None:
        at = self.position
        if not at.before and self._is_whole_epoch():
            if at.epoch:
                raise RunError(f"{self._name} has no documents left: it was emptied during the run. Restore it.")
            raise InputError(f"{self._name} is empty: it has no documents. Give it some text.")
        for reader in self._readers:
            reader.begin(at.epoch + 1)
        self.position = StreamPosition(
            self.assigner.key_of(at.epoch + 1),
            self._shuffle,
            epoch=at.epoch + 1,
            skipped=at.skipped,
            epoch_tokens=at.before if self._is_whole_epoch() else 0,
            cut=at.cut,
            unanswered=at.unanswered,
            lost=at.lost,
            judged=at.judged,
            refusal=at.refusal,
        )
