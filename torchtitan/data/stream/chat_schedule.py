"""The order of a stream of conversations: each shuffle buffer is packed into whole samples."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import Answers, Fit, Tally, refusal
from torchtitan.data.chat.packing import pack
from torchtitan.data.stream.assignment import ShardAssigner
from torchtitan.data.stream.readers import BlockReport
from torchtitan.data.stream.schedule import Shuffle, StreamPosition, StreamSchedule
from torchtitan.data.stream.token_messages import Spans

PADDING = -1  # in place of a reader
JUDGED_AFTER = 10_000  # conversations


class _Packing(NamedTuple):
    """How much of the buffer was taken at one sample length. The next length packs what is left of it again."""

    sample_len: int
    samples_done: int = 0
    whole_turns: int = 1  # if 0, each long conversation has a sample to itself


class _Packed(NamedTuple):
    sample_len: int
    fit: Fit
    lengths: np.ndarray  # the tokens that each conversation gives its sample, which end with a whole answer
    places: np.ndarray  # in the buffer, of the conversations that earlier packings left
    sequences: list[np.ndarray]  # each has places in the buffer


class ChatSchedule(StreamSchedule):
    """Packs each shuffle buffer of conversations into samples.

    `position.token` counts the whole length of the buffer's conversations that have been taken, without padding.
    """

    def __init__(
        self, name: str, assigner: ShardAssigner, shuffle: Shuffle, start: StreamPosition, max_lost_fraction: float
    ) -> None:
        super().__init__(name, assigner, shuffle, start)
        self._limit = max_lost_fraction
        # By a conversation's reader, offset and length. Those with an empty turn have no length, and may share a key.
        self._reported: dict[tuple[int, int, int], list[list[tuple[int, int]]]] = {}
        self._answers: Answers | None = None  # of the buffer
        self._packed: _Packed | None = None
        self._lost_by_length = collections.Counter[int]()  # since the process began or the length changed

    def add(self, block: BlockReport) -> None:
        index, reader = block.reader[1], self._readers[block.reader[1]]
        offset, answers = reader.reported, iter(block.answers)
        used = self._entries_before_resume(index)
        for entry, length in enumerate(block.lengths):
            if length >= 0:
                own = next(answers)
                if entry >= used:
                    self._reported.setdefault((index, offset, length), []).append(own)
                offset += length
        super().add(block)

    def take(self, count: int, sample_len: int) -> list[Spans]:
        """Returns as many whole samples of the `count` tokens as the reported blocks decide, each with its padding."""
        all_spans = []
        while count and (self.position.token < self._size or self._next_buffer()):
            assert self._buffer is not None
            at = self.position
            if at.token and at.token >= self._size:  # a resume at the very end of a buffer
                continue
            packings = [_Packing(*each) for each in at.packings] if at.token else []
            if is_new := not packings or packings[-1].sample_len != sample_len:
                packings.append(_Packing(sample_len))
            if not (self._packed and self._packed.sample_len == sample_len):
                self._packed = self._pack(packings)
            _, fit, lengths, places, sequences = self._packed
            judged = self._judged(self._packed) if is_new else at.judged
            done = packings[-1].samples_done
            chosen = sequences[done : done + count // sample_len]
            all_spans += [_padded(self._buffer[each], lengths[each], sample_len) for each in chosen]
            # Only now is a conversation skipped for good, since a longer length might have come.
            is_last = done + len(chosen) >= len(sequences)
            gone = np.concatenate([*chosen, places[fit.lengths[places] == 0] if is_last else places[:0]])
            tally, token = fit.tally(gone), at.token + int(fit.whole[gone].sum())
            self.position = at._replace(
                token=self._size if is_last else min(token, self._size - 1),  # skipped ones may be left
                packings=[*packings[:-1], packings[-1]._replace(samples_done=done + len(chosen))],
                cut=at.cut + tally.cut,
                unanswered=at.unanswered + tally.skipped,
                lost=at.lost + tally.lost,
                judged=judged,
                refusal=self.position.refusal,
            )
            count -= len(chosen) * sample_len
        return all_spans

    def _next_buffer(self) -> bool:
        if not super()._next_buffer():
            return False
        assert self._buffer is not None
        if self._answers is None:  # it may have called itself, for a new epoch
            rows = []
            for place, (_, reader, offset, length, skipped, *_) in enumerate(self._buffer.tolist()):
                if not skipped:
                    waiting = self._reported[reader, offset, length]
                    rows += [(place, *answer) for answer in waiting.pop(0)]
                    if not waiting:
                        del self._reported[reader, offset, length]
            self._answers = Answers(*np.array(rows, np.int64).reshape(-1, 3).T)
        return True

    def _leave_buffer(self) -> None:
        super()._leave_buffer()
        self._answers = self._packed = None

    def _next_epoch(self) -> None:
        at = self.position
        if at.judged and not at.epoch and (at.before or at.judged_tally.lost):
            self._check(at.judged, at.before)
        super()._next_epoch()

    def _pack(self, packings: Sequence[_Packing]) -> _Packed:
        """Returns the last packing. Each packs what those before it have left."""
        assert self._buffer is not None and self._answers is not None
        whole, left = self._buffer["length"], self._buffer["skipped"] == 0
        for sample_len, done, whole_turns in packings:
            fit, places = Fit.of(whole, self._answers, sample_len), np.flatnonzero(left)
            lengths = np.where(whole <= sample_len, whole, fit.lengths)
            fit = fit if whole_turns else fit.at_whole_length()
            fitting = places[fit.lengths[places] > 0]
            sequences = [fitting[each] for each in pack(fit.lengths[fitting].tolist(), sample_len)]
            for each in sequences[:done]:
                left[each] = False
        return _Packed(sample_len, fit, lengths, places, sequences)

    def _judged(self, packed: _Packed) -> list[int]:
        """Adds a packing to the position's `judged` before any of it is trained on. A new length begins a new count."""
        assert self._answers is not None
        at, tally, tokens = self.position, packed.fit.tally(packed.places), int(packed.fit.whole[packed.places].sum())
        if at.judged and at.judged[0] == packed.sample_len:
            tokens, tally = tokens + at.judged[1], tally.plus(at.judged_tally)
        else:
            self._lost_by_length.clear()
        own = np.isin(self._answers.owners, packed.places)
        self._lost_by_length += Answers(*(column[own] for column in self._answers)).beyond(packed.sample_len)
        judged = [packed.sample_len, tokens, *tally]
        self._check(judged, at.epoch_tokens or None)
        return judged

    def _check(self, judged: Sequence[int], epoch_tokens: int | None) -> None:
        """Records a refusal if too much is lost. It is raised before the next step, so the job has one to save."""
        sample_len, tokens, *counts = judged
        tally, has_ended = Tally(*counts), epoch_tokens is not None and tokens >= epoch_tokens
        too_many = tally.lost_fraction > self._limit and (has_ended or tally.conversations >= JUDGED_AFTER)
        if (too_many or has_ended) and not tally.kept:
            raise refusal(self._name, tally, sample_len, self._lost_by_length, self._limit)
        reason = str(refusal(self._name, tally, sample_len, self._lost_by_length, self._limit)) if too_many else ""
        self.position = self.position._replace(refusal=reason)


def _padded(documents: np.ndarray, lengths: np.ndarray, sample_len: int) -> Spans:
    columns = (documents["reader"], PADDING), (documents["offset"], 0), (lengths, sample_len - lengths.sum())
    return Spans(*(np.append(*pair) for pair in columns))
