"""The base classes of sources that read any sample by its index, and the source for a corpus of plain text."""

import bisect
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchtitan.config.keys import KEYS
from torchtitan.config.schema import Config
from torchtitan.data.indexed.epochs import CorpusOrder, LengthPhase, TokenOrder, resumed_epoch
from torchtitan.data.schedule import MixturePosition, SampleSchedule, consecutive_runs
from torchtitan.data.source import DocumentSteps, ReadRequest, Source, SourceMetrics, epochs_from
from torchtitan.data.tokens.corpus import Corpus, SampleBatch
from torchtitan.data.tokens.folder_reader import manifests_of
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError, count_of
from torchtitan.layout.timeline import StepPlan

# At the default of data.max_lost_fraction, a tail this short is only counted, so that a toy corpus needs no setting.
# The value decides, and not whether the key is set, since a run's saved configuration sets every key.
_TOLERATED_TAIL = 2047
_MOST_SPREAD_SAMPLES = 1000


class IndexedSource(Source):
    @abstractmethod
    def read_samples(self, samples: range, position: MixturePosition, mark_documents: bool) -> SampleBatch:
        """Returns those samples, with the length and the numbers that they have at `position`."""

    def read(self, request: ReadRequest) -> None:
        step, own = request.samples, request.own
        rows = np.flatnonzero(step.sources[own.start : own.stop] == self.index)
        for samples in consecutive_runs(step.indices[own.start + rows]):
            part = self.read_samples(samples, step.after, request.mark_documents)
            if len(samples) == len(own):  # this source has every row, so no copy is needed
                request.batch = part
            else:
                for whole, values in zip(request.batch, part, strict=True):
                    whole[rows[: len(samples)]] = values
            rows = rows[len(samples) :]


class CorpusSource(IndexedSource):
    corpus: Corpus

    def __init__(self, name: str, index: int, corpus: Corpus, sample_len: int, shuffle: bool) -> None:
        """`sample_len` is that of the first phase which reads the source."""
        super().__init__(name, index, corpus.fingerprint)
        self.corpus, self._first_sample_len, self._shuffle = corpus, sample_len, shuffle
        self._seed: int | None = None  # None reads the corpus in order

    @functools.cached_property
    def _empty_records(self) -> int:
        return sum(manifest.skipped for manifest in manifests_of(self.corpus))


class TokenSource(CorpusSource):
    """A corpus of plain text, cut into disjoint sequences. An epoch leaves out only a tail too short for another."""

    counts_in_tokens = True

    def __init__(self, name: str, index: int, corpus: Corpus, sample_len: int, shuffle: bool) -> None:
        super().__init__(name, index, corpus, sample_len, shuffle)
        self._planned: CorpusOrder | None = None  # None if the schedule gives each length an order of its own
        self._omitted: dict[str, list[list[int]]] = {}  # by epoch, the ranges of tokens that it leaves out
        self._check_size(sample_len)

    @property
    def description(self) -> str:
        size, samples = self.corpus.size, self.corpus.size // self._first_sample_len
        said = dict.fromkeys(each.fim.settings.description for each in manifests_of(self.corpus) if each.fim)
        return ", ".join([f"{self.corpus.name}: {size:,} tokens, {count_of(samples, 'sample')} an epoch", *said])

    def _check_size(self, sample_len: int) -> None:
        if self.corpus.size < sample_len:
            raise InputError(
                f"{self.corpus.name} has {count_of(self.corpus.size, 'token')}, but one sample needs {sample_len}. "
                "Add text, or lower training.seq_len."
            )

    def check_lengths(self, phases: Sequence[StepPlan]) -> None:
        for phase in phases:
            if self.corpus.size <= phase.seq_len:
                raise InputError(
                    f"{self.name} has {self.corpus.size} tokens, but one sample of {phase.origin} needs "
                    f"{phase.seq_len + 1}. Add text, lower that seq_len, or give the source a weight of 0 there."
                )

    def check_lost_tokens(self, config: Config, schedule: SampleSchedule, end: MixturePosition) -> None:
        size, limit = self.corpus.size, config.data.max_lost_fraction
        allowed = limit * size
        if limit == KEYS["data.max_lost_fraction"].default:
            allowed = max(allowed, _TOLERATED_TAIL)
        if not (phases := schedule.offset_phases(self.index)):
            return
        tail = TokenOrder.planned(size, phases, self._shuffle, None).longest_tail(end.offset(self.index))
        if tail.tokens <= allowed:
            return
        seq_len = _fitting_seq_len(size, tail.sample_len - 1, allowed, has_one_length=len(phases) == 1)
        remedy = f"A seq_len of {seq_len:,} would do. Or raise" if seq_len else "Add text, or raise"
        raise InputError(
            f"{self.name} loses {tail.tokens:,} of its {size:,} tokens ({tail.tokens / size:.1%}) in an epoch, since "
            f"they fill no sample at a seq_len of {tail.sample_len - 1:,}, which is more than data.max_lost_fraction = "
            f"{limit:g}. {remedy} data.max_lost_fraction to train without those tokens."
        )

    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        self._seed = seed if self._shuffle else None
        self._planned = self._plan(saved, schedule.offset_phases(self.index), position.offset(self.index))
        self._omitted = saved.get("omitted", {})
        schedule.omit(self.index, self._omitted_offsets(position))

    def _omitted_offsets(self, position: MixturePosition) -> Iterator[range]:
        """Yields where the omitted tokens come in the order. A change of the recipe may move them, so none is saved."""
        order, start = self._order(position.sample_len), position.offset(self.index)
        for name, ranges in self._omitted.items():
            epoch, ahead = int(name), range(start, start + (int(name) + 1) * self.corpus.size)
            offset = start + bisect.bisect(ahead, float(epoch), key=lambda at: order.epochs(at + 1))
            if order.epochs(offset + 1) <= epoch + 1:
                for low, high in ranges:
                    yield from order.find(range(low, high), offset, self._seed, most=self.corpus.size)[1]

    def _plan(self, saved: Mapping[str, Any], phases: Sequence[LengthPhase] | None, offset: int) -> CorpusOrder | None:
        if phases is None:
            return None
        if not offset:
            phases = phases or [LengthPhase(self._first_sample_len, 0)]
            return TokenOrder.planned(self.corpus.size, phases, self._shuffle, None)
        epoch = saved.get("epoch") or self._epoch_of_one_length(offset, saved["window"])
        return TokenOrder.planned(self.corpus.size, phases, self._shuffle, resumed_epoch(epoch, offset))

    def _order(self, sample_len: int) -> CorpusOrder:
        return self._planned or TokenOrder.of_one_length(self.corpus.size, sample_len)

    def _epoch_of_one_length(self, offset: int, sample_len: int) -> dict[str, Any]:
        return TokenOrder.of_one_length(self.corpus.size, sample_len).state(offset)

    def state(self, position: MixturePosition) -> dict[str, Any]:
        epoch = self._order(position.sample_len).state(position.offset(self.index))
        state: dict[str, Any] = {} if self._is_implied(epoch, position) else {"epoch": epoch}
        if omitted := epochs_from(epoch["number"], self._omitted):
            state["omitted"] = omitted
        return state

    def _is_implied(self, epoch: Mapping[str, Any], position: MixturePosition) -> bool:
        """Whether the offset alone determines what the epoch has left, as it does with one length."""
        offset = position.offset(self.index)
        return not offset or epoch == self._epoch_of_one_length(offset, position.sample_len)

    def awaits_late_files(self, position: MixturePosition) -> bool:
        pools = self._order(position.sample_len).state(position.offset(self.index))["pools"]
        return sum(length * count for length, count in pools) < self.corpus.size

    def metrics(self, position: MixturePosition) -> SourceMetrics:
        order, offset = self._order(position.sample_len), position.offset(self.index)
        return SourceMetrics(
            epochs=order.epochs(offset),
            size=self.corpus.size,
            empty_records=self._empty_records,
            lost_tokens=order.lost(offset) + position.realignment_tokens[self.index],
        )

    def _spans(self, samples: range, position: MixturePosition) -> list[list[range]]:
        """Returns each sample's tokens in the corpus. One has several spans only if the recipe did not foresee it."""
        sample_len, shift = position.sample_len, position.shifts[self.index]
        self._check_size(sample_len)
        offsets = range(shift + samples.start * sample_len, shift + samples.stop * sample_len)
        rows, room = list[list[range]](), 0
        for span in self._order(sample_len).spans(offsets, self._seed):
            while span:
                if not room:
                    rows.append([])
                    room = sample_len
                rows[-1].append(span[:room])
                span, room = span[room:], room - len(rows[-1][-1])
        return rows

    def read_samples(self, samples: range, position: MixturePosition, mark_documents: bool) -> SampleBatch:
        rows = self._spans(samples, position)
        if all(len(spans) == 1 for spans in rows):
            return self.corpus.read([span.start for (span,) in rows], position.sample_len, mark_documents)
        batch = SampleBatch.blank(len(rows), position.sample_len)
        for row, spans in enumerate(rows):
            column = 0
            for span in spans:
                batch.put(row, column, self.corpus.read([span.start], len(span), mark_documents))
                if mark_documents and column:  # the text before it is unrelated
                    batch.opens[row, column] = True
                column += len(span)
        return batch

    def origins(self, sample: int, position: MixturePosition) -> list[Origin]:
        (spans,) = self._spans(range(sample, sample + 1), position)
        return [origin for span in spans for origin in self.corpus.origins(span.start, len(span))]

    def steps_of_documents(
        self, sample: int, schedule: SampleSchedule, position: MixturePosition
    ) -> list[DocumentSteps]:
        (spans,) = self._spans(range(sample, sample + 1), position)
        order, offset = self._order(position.sample_len), position.shifts[self.index] + sample * position.sample_len
        found = []
        for origin in dict.fromkeys(self.origins(sample, position)):
            count, parts = 0, list[range]()
            if tokens := self._tokens_of(origin, spans):
                count, parts = order.find(tokens, offset, self._seed, _MOST_SPREAD_SAMPLES)
            steps = {step for part in parts for step in schedule.steps_with(self.index, part, position.sample_len)}
            found.append(DocumentSteps(origin, count, sorted(steps)))
        return found

    def _tokens_of(self, document: Origin, spans: Sequence[range]) -> range:
        """Returns all of a document's tokens in the corpus, given spans of which one touches it."""

        def is_other(token: int) -> bool:
            return document not in self.corpus.origins(token, 1)

        starts = (at for span in spans for at in (span.start, *self.corpus.document_starts(span.start, span.stop)))
        inside = next((start for start in starts if not is_other(start)), None)
        if inside is None:  # the document is empty
            return range(0)
        before = bisect.bisect(range(inside)[::-1], False, key=is_other)
        after = bisect.bisect(range(inside, self.corpus.size), False, key=is_other)
        return range(inside - before, inside + after)


def _fitting_seq_len(size: int, too_long: int, allowed: float, has_one_length: bool) -> int | None:
    """Returns a shorter length whose tail has at most `allowed` tokens, or None if there is none.

    Powers of two come first, since they suit any layout. Among other lengths, a tail can be as long as `seq_len`.
    """
    powers = (2**power for power in reversed(range(too_long.bit_length())) if 2**power < too_long)
    for seq_len in itertools.chain(powers, range(too_long - 1, 0, -1)):
        if (size % (seq_len + 1) if has_one_length else seq_len) <= allowed:
            return seq_len
    return None
