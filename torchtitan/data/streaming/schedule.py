"""The order of a stream's documents. Every rank computes it alike, from the lengths that the readers report.

A document's time is the number of tokens that its reader has given in this epoch, up to the document's middle, over
the reader's bytes. Merged by time, all readers get through their shards together, whatever the files' sizes. The merged
documents are cut into buffers, and each buffer is shuffled. Nothing depends on when a block is reported.

A long text file comes in pieces. Its first piece ends a buffer, and each later one is a buffer of its own, so the
document is unbroken and is never held whole.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.readers.records import FileCursor
from torchtitan.data.streaming.deal import Deal, Dealer, shuffled
from torchtitan.data.streaming.parcels import Spans
from torchtitan.data.streaming.readers import Block, Cursor, Target
from torchtitan.errors import InputError, RunError

# A buffer of long documents ends early, at this many tokens for each document that it may hold.
_TOKENS_PER_DOCUMENT, _LEAST_TOKENS = 2**12, 2**22
_DOCUMENT = np.dtype(
    [("time", "f8"), ("reader", "i4"), ("offset", "i8"), ("length", "i8"), ("skipped", "i8"), ("goes_on", "?")]
)
_OPTIONAL = ("packings", "cut", "unanswered", "lost", "judged", "refusal", "within")


class Shuffle(NamedTuple):
    seed: int | None
    size: int


class Position(NamedTuple):
    """It names where the present buffer began, so that the buffer is read again in place of being saved."""

    deal: Deal
    shuffle: Shuffle
    epoch: int = 0
    buffer: int = 0  # in this epoch
    before: int = 0  # the tokens of this epoch's earlier buffers
    token: int = 0  # in the buffer; 0 only before the stream's first sample
    readers: Sequence[tuple[Cursor, int]] = ()  # each one's block, and how many of its entries came before the buffer
    skipped: int = 0  # records with no text, to the end of the buffer
    epoch_tokens: int = 0  # once that is known
    time: float = 0.0  # of the buffer's last document
    # Of conversations: each window that the buffer was packed for, with the samples taken; and how many were too long.
    packings: Sequence[Sequence[int]] = ()
    cut: int = 0
    unanswered: int = 0  # conversations that were skipped, since no answer fits or a turn is empty
    lost: int = 0  # tokens that would have counted
    judged: Sequence[int] = ()  # the present window, the tokens that were packed for it, and their `Tally`
    refusal: str = ""  # why that is too much to lose
    within: Sequence[int] = ()  # the reader whose document the buffer continues, if it does

    def to_json(self) -> dict[str, Any]:
        readers = [[at.epoch, at.turn, list(at.file), at.tokens, entries] for at, entries in self.readers]
        fields = {name: value for name, value in self._asdict().items() if value or name not in _OPTIONAL}
        return fields | {"deal": list(self.deal), "shuffle": list(self.shuffle), "readers": readers}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        readers = [(Cursor(a, b, FileCursor(*file), c), entries) for a, b, file, c, entries in saved["readers"]]
        return cls(**saved)._replace(deal=Deal(*saved["deal"]), shuffle=Shuffle(*saved["shuffle"]), readers=readers)


@dataclass(slots=True)
class _Reader:
    tail: Cursor  # the start of its oldest block that is still needed
    used: int  # that block's entries that have gone into buffers
    head: Cursor  # the end of its newest block
    blocks: collections.deque[tuple[int, int, Cursor]] = field(default_factory=collections.deque)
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


class Schedule:
    def __init__(self, name: str, sizes: Sequence[int], deal: Deal, shuffle: Shuffle, saved: Position | None) -> None:
        self._name, self._shuffle = name, shuffle
        self.position = at = saved if saved and saved.token else Position(deal, shuffle)
        self.dealer = Dealer(sizes, deal, (at.epoch, at.deal))
        # Those of an earlier deal may outnumber this one's; they have no shards.
        starts = [
            *at.readers[: self.dealer.readers],
            *[(Cursor(at.epoch), 0)] * (self.dealer.readers - len(at.readers)),
        ]
        self._readers = [_Reader(cursor, used, cursor) for cursor, used in starts]
        self.starts = [cursor for cursor, _ in starts]
        self._arrived: dict[int, list[tuple[int, int, int, int, bool, list[int]]]] = collections.defaultdict(list)
        self._waiting = np.empty(0, _DOCUMENT)  # of this epoch, by time
        self._buffer: np.ndarray | None = None  # shuffled
        self._ends, self._size = np.empty(0, np.int64), 0  # of its documents and of the whole, in tokens
        self._goes_on = list(at.within)  # the reader whose document the next buffer continues, if it does
        self._passed_over: dict[int, list[range]] = {}  # by reader, the offsets of held-out tokens

    def add(self, block: Block) -> None:
        index, reader = block.reader[1], self._readers[block.reader[1]]
        used = reader.used if reader.head == self.starts[index] else 0  # a resume begins within a block
        arrival = (index, reader.head.tokens, reader.reported, used, block.goes_on, block.lengths)
        self._arrived[reader.head.epoch].append(arrival)
        start = reader.reported
        reader.reported += sum([length for length in block.lengths if length > 0])
        if block.passed_over:
            ranges = self._passed_over.setdefault(index, [])
            start = ranges.pop().start if ranges and ranges[-1].stop == start else start
            ranges.append(range(start, reader.reported))
        reader.blocks.append((len(block.lengths), reader.reported, block.end))
        reader.head = block.end

    def fail(self, reader: int, error: RunError) -> None:
        """It is raised only once the stream gets there, and so at the same step on any layout."""
        self._readers[reader].error = error

    def released(self, reader: int) -> int:
        """No later span begins before this offset."""
        return self._readers[reader].released

    def take(self, count: int, window: int = 0) -> list[Spans]:
        """The next `count` tokens, or as many of them as the reported blocks decide. Only packing needs `window`."""
        taken = []
        while count and (self.position.token < self._size or self._next_buffer()):
            assert self._buffer is not None
            start, stop = self.position.token, min(self.position.token + count, self._size)
            if stop <= start:
                continue
            low, high = self._ends.searchsorted([start, stop - 1], "right").tolist()
            documents, ends = self._buffer[low : high + 1], self._ends[low : high + 1]
            begins = ends - documents["length"]
            cut = np.maximum(begins, start)
            taken.append(Spans(documents["reader"], documents["offset"] + cut - begins, np.minimum(ends, stop) - cut))
            self.position, count = self.position._replace(token=stop), count - (stop - start)
        return taken

    def without_held_out(self, taken: list[Spans]) -> list[Spans]:
        """What `take` has just given, less the shards that are passed over. A packed sample gains padding instead."""
        if not self._passed_over:
            return taken
        kept = []
        for readers, offsets, lengths in taken:
            is_held_out, is_padding = np.zeros(len(readers), bool), readers < 0
            for index, ranges in self._passed_over.items():
                for each in ranges:
                    is_held_out |= (readers == index) & (each.start <= offsets) & (offsets < each.stop)
            if not (is_held_out | is_padding).all():
                padded = np.where(is_padding, lengths + lengths[is_held_out].sum(), lengths)
                kept.append(Spans(readers[~is_held_out], offsets[~is_held_out], padded[~is_held_out]))
        for index, ranges in self._passed_over.items():
            ranges[:] = [each for each in ranges if each.stop > self._readers[index].released]
        return kept

    def targets(self, count: int, readers: Iterable[int], stalled: bool) -> dict[int, Target]:
        """How far these readers should read for `count` more tokens. Unless the guess is good, it takes more rounds."""
        at = self.position
        more, done = count - (self._size - at.token), at.before + self._size
        if more <= 0:
            return {}
        self._merge()
        horizon, epoch, total = self._slowest()[0], at.epoch, at.epoch_tokens
        if horizon == math.inf:
            total = done + int(self._waiting["length"].sum())
        if total and done + more > total:
            further, rest = divmod(done + more, total)
            epoch += further
            weights = self.dealer.hands(epoch).weights
            time = (rest + self._size) / sum(weights)
        else:
            weights = self.dealer.hands(epoch).weights
            live = sum(w for w, reader in zip(weights, self._readers, strict=True) if reader.head.epoch == epoch)
            if not live:
                return {}
            time = at.time + (more + self._size) / live
            if stalled and not self._goes_on:
                ready = self._waiting[: self._waiting["time"].searchsorted(horizon)]
                time = max(time, horizon + (int(ready["length"].sum()) / 4 + 1) / live)
        wanted = {index: (epoch, math.ceil(time * weights[index]) + 1) for index in readers}
        for index in wanted.keys() & self._goes_on:  # it alone gives the next tokens
            if (head := self._readers[index].head).epoch == at.epoch:
                waiting = int(self._waiting["length"][self._waiting["reader"] == index].sum())
                wanted[index] = max(wanted[index], (at.epoch, head.tokens - waiting + more + self._size))
        return {i: to for i, to in wanted.items() if to > (self._readers[i].head.epoch, self._readers[i].head.tokens)}

    def _slowest(self) -> tuple[float, int]:
        """The horizon, before which all of this epoch's documents have been reported, and the reader that sets it."""
        epoch = self.position.epoch
        pairs = enumerate(zip(self._readers, self.dealer.hands(epoch).weights, strict=True))
        times = (
            (reader.head.tokens / weight, index) for index, (reader, weight) in pairs if reader.head.epoch == epoch
        )
        return min(times, default=(math.inf, 0))

    def _merge(self) -> None:
        if not (arrived := self._arrived.pop(self.position.epoch, None)):
            return
        *columns, lists = zip(*arrived, strict=True)
        counts = np.array([len(each) for each in lists])
        readers, earlier, offsets, used, goes_on = (np.repeat(column, counts) for column in columns)
        entries = np.array([entry for each in lists for entry in each], np.int64)
        lengths, firsts = entries.clip(min=0), np.repeat(counts.cumsum() - counts, counts)
        starts = lengths.cumsum() - lengths
        within = starts - starts[firsts]

        new = np.empty(len(entries), _DOCUMENT)
        weights = np.array(self.dealer.hands(self.position.epoch).weights, np.float64)
        new["time"] = (earlier + within + lengths / 2) / weights[readers]
        new["reader"], new["offset"], new["length"], new["skipped"] = (
            readers,
            offsets + within,
            lengths,
            lengths - entries,
        )
        new["goes_on"] = goes_on & (np.arange(len(new)) == firsts + np.repeat(counts, counts) - 1)
        waiting = np.concatenate([self._waiting, new[np.arange(len(new)) - firsts >= used]])
        self._waiting = waiting[np.lexsort((waiting["reader"], waiting["time"]))]

    def _next_buffer(self) -> bool:
        """False if that takes blocks which have not been reported."""
        if self._buffer is not None:
            self._leave_buffer()
        self._merge()
        if self._goes_on:
            return self._next_piece(*self._goes_on)
        horizon, slowest = self._slowest()
        if horizon == math.inf and not len(self._waiting):
            self._next_epoch()
            return self._next_buffer()

        at = self.position
        shuffle = at.shuffle if at.token else self._shuffle  # a resumed buffer must be the one that was begun
        ready = self._waiting[: shuffle.size]
        ready = ready[: ready["time"].searchsorted(horizon)]
        most = max(_LEAST_TOKENS, _TOKENS_PER_DOCUMENT * shuffle.size)
        count = min(shuffle.size, int(ready["length"].cumsum().searchsorted(most)) + 1) if len(ready) else 1
        if len(unfinished := np.flatnonzero(ready["goes_on"][:count])):
            count = int(unfinished[0]) + 1
        last = len(ready) < count
        if last and horizon < math.inf:
            if error := self._readers[slowest].error:
                raise error
            return False

        documents, self._waiting = ready[:count], self._waiting[count:]
        order = shuffled(len(documents) - bool(len(unfinished)), shuffle.seed, "buffer", at.epoch, at.buffer)
        self._begin_buffer(np.concatenate([documents[order], documents[len(order) :]]))
        self.position = self.position._replace(
            shuffle=shuffle,
            time=float(documents["time"][-1]),
            epoch_tokens=at.before + self._size if last else at.epoch_tokens,
        )
        return True

    def _next_piece(self, reader: int) -> bool:
        """It comes before its time, which so stays that of the document's first piece."""
        if not len(place := np.flatnonzero(self._waiting["reader"] == reader)[:1]):
            if error := self._readers[reader].error:
                raise error
            if self._readers[reader].head.epoch > self.position.epoch:
                raise RunError(f"A text file of {self._name} was cut short during the run. Restore it, and resume.")
            return False
        self._begin_buffer(self._waiting[place])
        self._waiting = np.delete(self._waiting, place)
        return True

    def _begin_buffer(self, documents: np.ndarray) -> None:
        self._buffer, self._ends, at = documents, documents["length"].cumsum(), self.position
        self._size = int(self._ends[-1])
        self.position = at._replace(
            readers=[(reader.tail, reader.used) for reader in self._readers],
            skipped=at.skipped + (0 if at.token else int(documents["skipped"].sum())),
            within=self._goes_on or (),
        )
        self._goes_on = [int(documents["reader"][-1])] if documents["goes_on"][-1] else []

    def _leave_buffer(self) -> None:
        assert self._buffer is not None
        for index, entries in enumerate(np.bincount(self._buffer["reader"]).tolist()):
            if entries:
                self._readers[index].use(entries)
        at = self.position
        self.position = at._replace(buffer=at.buffer + 1, before=at.before + self._size, token=0)
        self._buffer, self._size = None, 0

    def _next_epoch(self) -> None:
        at = self.position
        if not at.before:
            if at.epoch:
                raise RunError(f"{self._name} has no documents left: it was emptied during the run. Restore it.")
            raise InputError(f"{self._name} is empty: it has no documents. Give it some text.")
        for reader in self._readers:
            reader.begin(at.epoch + 1)
        deal = self.dealer.deal_of(at.epoch + 1)
        totals: dict[str, Any] = {"skipped": at.skipped, "epoch_tokens": at.before, "cut": at.cut}
        totals |= {"unanswered": at.unanswered, "lost": at.lost, "judged": at.judged, "refusal": at.refusal}
        self.position = Position(deal, self._shuffle, at.epoch + 1, **totals)
