"""The order of a stream of plain text, in which the readers of long text files take turns with the shuffle buffers.

A reader goes solo when its next document is a long text file: it leaves the buffers, and gives whole samples of its
own. It stays solo for as long as its shards are text files, so that where one ends in a sample, the next one begins.
Each sample goes to whoever is furthest behind in time, be that a solo reader or the buffers. So a document is suspended
only at the end of a sample.

When a solo reader or the buffers run out within a sample, no document may be left to begin. The sample then goes on
with one that was suspended, after the EOS and marked as a new document. That happens about once for each reader in an
epoch, and no token is lost or repeated by it. Avoiding it would take padding, or the files' token counts in advance.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from torchtitan.data.stream.assignment import ShardAssigner
from torchtitan.data.stream.readers import Target
from torchtitan.data.stream.schedule import Shuffle, StreamPosition, StreamSchedule
from torchtitan.data.stream.token_messages import Spans
from torchtitan.errors import RunError

_BUFFERS = -1  # in place of a solo reader


@dataclass(slots=True)
class _Solo:
    token: int = 0  # in the reader's oldest block, which has one chunk or one short file
    continues: bool = True  # whether the file has more after the last block that was begun
    block: range | None = None  # its offsets, once it has been reported and begun


class TextSchedule(StreamSchedule):
    """Cuts the shuffle buffers and the long text files of a stream into samples.

    Its state changes only as tokens are taken, so a wait for blocks changes no choice.
    """

    def __init__(self, name: str, assigner: ShardAssigner, shuffle: Shuffle, start: StreamPosition) -> None:
        super().__init__(name, assigner, shuffle, start)
        self._solo = {reader: _Solo(token, bool(continues)) for reader, token, continues in self.position.solo}
        self._turns = {reader: self._turn_of(reader) for reader in self._solo}
        self._current_reader = _BUFFERS  # of the present sample
        self._buffers_ended = False  # until a solo reader comes back to them
        self._sample_len = 0

    def take(self, count: int, sample_len: int) -> list[Spans]:
        all_spans, self._sample_len = list[Spans](), sample_len
        solo_spans: list[tuple[int, int, int]] = []  # as plain numbers, since a step may have thousands
        # Excluded tokens leave room in their sample, which the caller tells by the next count.
        while count and not (self._excluded and (all_spans or solo_spans)):
            if not count % sample_len:
                self._current_reader = self._furthest_behind()
            room = (count % sample_len or sample_len) if self._solo else count
            if (giver := self._current_reader) == _BUFFERS:
                all_spans += self._flush_spans(solo_spans)
                if (given := self._from_buffers(room)) is None:
                    break
                all_spans += given
                count -= sum(int(spans.lengths.sum()) for spans in given)
            elif (offsets := self._from_solo(room)) is None:
                break
            elif offsets:
                solo_spans.append((giver, offsets.start, len(offsets)))
                count -= len(offsets)
        all_spans += self._flush_spans(solo_spans)
        solo = [(reader, each.token, int(each.continues)) for reader, each in sorted(self._solo.items())]
        self.position = self.position._replace(readers=self._cursors(), solo=solo or ())
        return all_spans

    def _flush_spans(self, solo_spans: list[tuple[int, int, int]]) -> list[Spans]:
        """Adds those spans to the position and returns them as arrays. The list is left empty."""
        if not solo_spans:
            return []
        spans = Spans(*np.array(solo_spans).T)
        solo_spans.clear()
        self.position = self.position._replace(before=self.position.before + int(spans.lengths.sum()))
        return [spans]

    def _furthest_behind(self) -> int:
        """Returns the solo reader that gives the next sample, or `_BUFFERS`."""
        at = self.position
        if not self._solo or (at.token and self._buffer is None):  # a resume first reads its buffer again
            return _BUFFERS
        time, reader = min(self._turns.values())
        if self._buffers_ended:
            return reader
        first, last = self._times
        reached = first + (last - first) * at.token / self._size if at.token < self._size else at.time
        return _BUFFERS if reached <= time else reader

    def _turn_of(self, reader: int) -> tuple[float, int]:
        return self._given(reader) / self.assigner.assignment(self.position.epoch).weights[reader], reader

    def _given(self, reader: int) -> int:
        """Returns a solo reader's tokens in this epoch so far."""
        return self._readers[reader].tail.tokens + self._solo[reader].token

    def _from_buffers(self, most: int) -> list[Spans] | None:
        """Takes up to `most` tokens from the buffers, or perhaps none yet. Returns None if it needs more blocks."""
        if self.position.token >= self._size:
            is_resumed = self._buffer is None and self.position.token > 0
            if not self._next_buffer():
                return [] if self._hand_over() else None
            if not self._size:  # it has only records with no text
                self._leave_buffer()
            if is_resumed or not self._size:
                return []
        assert self._buffer is not None
        start, stop = self.position.token, min(self.position.token + most, self._size)
        low, high = self._ends.searchsorted([start, stop - 1], "right").tolist()
        documents, ends = self._buffer[low : high + 1], self._ends[low : high + 1]
        begins = ends - documents["length"]
        cut = np.maximum(begins, start)
        self.position = self.position._replace(token=stop)
        return [Spans(documents["reader"], documents["offset"] + cut - begins, np.minimum(ends, stop) - cut)]

    def _hand_over(self) -> bool:
        """Gives the sample to a solo reader if a long file is next or the buffers have ended. False means to wait."""
        horizon = self._slowest()[0]
        following = self._waiting[self._ready(horizon, 1)]
        if following["continues"].any():
            self._current_reader = reader = int(following["reader"][0])
            self._solo[reader] = _Solo()
            self._turns[reader] = self._turn_of(reader)
        elif horizon < math.inf:
            return False
        elif self._solo:
            self._buffers_ended, self._current_reader = True, min(self._turns.values())[1]
        self.position = self.position._replace(token=0, apart=())  # a resumed buffer is gone if its files changed
        return True

    def _from_solo(self, most: int) -> range | None:
        """Returns the offsets of up to `most` tokens of the present solo reader, or None if it needs more blocks."""
        index, solo = self._current_reader, self._solo[self._current_reader]
        if solo.block is None and not self._begin_block(index):
            return None
        if solo.block is None:
            del self._solo[index], self._turns[index]
            self._current_reader, self._buffers_ended = _BUFFERS, False
            return range(0)
        own = solo.block[solo.token : solo.token + most]
        solo.token += len(own)
        if solo.token >= len(solo.block):
            solo.token, solo.block = 0, None
            self._readers[index].use(1)
        self._turns[index] = self._turn_of(index)
        return own

    def _begin_block(self, index: int) -> bool:
        """Begins a solo reader's next block, if that is of a text file. Returns False if it has not been reported."""
        self._merge()
        solo, reader = self._solo[index], self._readers[index]
        if not len(place := np.flatnonzero(self._waiting["reader"] == index)[:1]):
            if reader.head.epoch == self.position.epoch:
                if reader.error:
                    raise reader.error
                return False
            if solo.continues:
                raise RunError(f"A text file of {self._name} was cut short during the run. Restore it, and resume.")
            return True
        ((_, _, offset, length, skipped, continues, is_file),) = self._waiting[place].tolist()
        if is_file:
            solo.block, solo.continues = range(offset, offset + length), continues
            self._waiting = np.delete(self._waiting, place)
            self.position = self.position._replace(skipped=self.position.skipped + skipped)
        return True

    def _apart(self) -> Collection[int]:
        return self.position.apart if self.position.token else self._solo.keys()

    def _unbuffered(self) -> int:
        """Adds the rest of each solo reader's block. A resumed one still waits whole, so its given part comes off."""
        return super()._unbuffered() + sum(len(solo.block or ()) - solo.token for solo in self._solo.values())

    def _targets(self, count: int, readers: Iterable[int], stalled: bool) -> dict[int, Target]:
        """Adds a target for each solo reader: its share of the tokens, and one sample that it may give early."""
        if not self._solo:
            return super()._targets(count, readers, stalled)
        epoch, weights = self.position.epoch, self.assigner.assignment(self.position.epoch).weights
        buffered = self._live_weight()
        share = count / (buffered + sum(weights[index] for index in self._solo))
        stalled = stalled and self._current_reader == _BUFFERS
        wanted = super()._targets(math.ceil(share * buffered), readers, stalled)
        for index in self._solo.keys() & readers:
            wanted[index] = epoch, self._given(index) + math.ceil(share * weights[index]) + self._sample_len
        return wanted
