"""Which samples of which sources each step takes, through phases and past skipped steps. It reads no data.

An entry of `data.skip_steps` names the samples that its step has in the *unskipped* run, which is the same job with
nothing skipped. So the schedule follows that run too, and leaves its samples of those steps out of the real one.

A *token source* is a corpus of plain text. Its position counts in tokens, so each length numbers its samples anew.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from torchtitan.data.indexed.epochs import LengthPhase
from torchtitan.data.quotas import counts_after, next_sources, quotas_of
from torchtitan.layout.timeline import StepPlan, Timeline

_NO_END = 2**60  # a step that no job reaches


@dataclass(frozen=True)
class MixturePosition:
    """Where a mixture stands after a step. Each tuple has an entry for each source."""

    step: int
    sample_len: int
    quotas: tuple[int, ...]  # the weights as whole numbers
    samples_at_weights: tuple[int, ...]  # samples since the weights last changed, skipped ones included
    next_sample: tuple[int, ...]  # the index of the next sample
    tokens: tuple[int, ...]  # those trained on
    shifts: tuple[int, ...]  # in a token source, sample i begins at the offset i * sample_len + shift
    # Tokens left out so that, at a change of length, the samples line up with those of the unskipped run.
    realignment_tokens: tuple[int, ...]

    def offset(self, source: int) -> int:
        """Returns where a token source stands in its `TokenOrder`."""
        return self.next_sample[source] * self.sample_len + self.shifts[source]


class StepSamples(NamedTuple):
    """One step's samples. Each array has an entry for each slot."""

    sources: np.ndarray
    indices: np.ndarray  # within the source. They rise, and have gaps only where samples are skipped
    after: MixturePosition


class SkippedSamples(NamedTuple):
    """The samples of consecutive skipped steps within one phase."""

    steps: range
    sample_len: int
    indices: list[range]  # for each source
    shifts: tuple[int, ...]

    def offsets(self, source: int) -> range:
        own, shift = self.indices[source], self.shifts[source]
        return range(own.start * self.sample_len + shift, own.stop * self.sample_len + shift)


class SampleSchedule:
    """Computes the samples of any step from a position. `skipped` has those that `data.skip_steps` leaves out."""

    def __init__(self, timeline: Timeline, skipped_steps: Sequence[range], counts_in_tokens: Sequence[bool]) -> None:
        """`counts_in_tokens` says which sources are token sources."""
        self.timeline, self.skipped_steps, self._counts_in_tokens = timeline, skipped_steps, counts_in_tokens
        self._token_sources = [source for source, flag in enumerate(counts_in_tokens) if flag]
        self._quotas = {plan: tuple(quotas_of(plan.weights)) for plan in timeline.phases}
        first, zeros = timeline.phases[0], (0,) * len(counts_in_tokens)
        self.beginning = MixturePosition(
            step=0,
            sample_len=first.seq_len + 1,
            quotas=self._quotas[first],
            samples_at_weights=zeros,
            next_sample=zeros,
            tokens=zeros,
            shifts=zeros,
            realignment_tokens=zeros,
        )
        self.start_from(self.beginning)

    def start_from(self, unskipped: MixturePosition, resolved: Mapping[int, Collection[int]] = {}) -> None:
        """Takes the unskipped run's position, which decides the samples that each later step's number means.

        `resolved` has, by source, the skipped steps whose data that source omits by itself, wherever that now comes.
        """
        self.omitted: dict[int, list[range]] = {}
        self._origin, self.skipped = unskipped, list[SkippedSamples]()
        self._real_changes = functools.lru_cache(1)(self._follow_changes)  # each source asks for the same
        # The unskipped run's position as each new length begins, by the phase's first step.
        self._unskipped_changes: dict[int, MixturePosition] = {}
        for plan in self.length_changes(unskipped):
            unskipped = self._in_phase(self._without_skipping(unskipped, plan.first_step - 1), plan)
            self._unskipped_changes[plan.first_step] = unskipped
        unskipped = self._origin
        for span in _split_by(self.skipped_steps, resolved.values()):
            unskipped = self._without_skipping(unskipped, span.start - 1)
            for plan, last in self.timeline.stretches(unskipped.step, span[-1]):
                before, unskipped = self._in_phase(unskipped, plan), self._without_skipping(unskipped, last)
                indices = list(map(range, before.next_sample, unskipped.next_sample))
                for source in (source for source, steps in resolved.items() if last in steps):
                    indices[source] = range(0)
                steps = range(before.step + 1, last + 1)
                self.skipped.append(SkippedSamples(steps, before.sample_len, indices, before.shifts))

    def omit(self, source: int, offsets: Iterable[range]) -> None:
        """Also skips the samples of a token source that hold any of those offsets, which do not overlap."""
        if ranges := sorted(offsets, key=lambda each: each.start):
            self.omitted[source] = ranges

    def _omitted_within(self, source: int, offsets: range) -> list[range]:
        ranges = self.omitted.get(source, [])
        first = bisect.bisect(ranges, offsets.start, key=lambda each: each.stop)
        return ranges[first : bisect.bisect_left(ranges, offsets.stop, key=lambda each: each.start)]

    # The steps of the real run.

    def next_step(self, position: MixturePosition) -> StepSamples:
        """Returns the samples of the step after `position`."""
        plan = self.timeline.at(position.step + 1)
        position, wanted, parts = self._enter(position, plan), plan.global_batch_size, []
        while wanted:
            sources = next_sources(position.quotas, position.samples_at_weights, wanted)
            counts = np.bincount(sources, minlength=len(position.quotas))
            indices, kept = np.empty_like(sources), np.ones(wanted, bool)
            for source in np.flatnonzero(counts).tolist():
                slots, first = np.flatnonzero(sources == source), position.next_sample[source]
                indices[slots] = np.arange(first, first + len(slots))
                for skipped in self._skipped_among(source, range(first, first + len(slots)), position):
                    kept[slots[skipped.start - first : skipped.stop - first]] = False
            parts.append((sources[kept], indices[kept]))
            trained = np.bincount(sources[kept], minlength=len(counts))
            position = self._count_realignment(position, _moved(position, counts.tolist(), trained.tolist()))
            wanted -= int(kept.sum())
        sources, indices = map(np.concatenate, zip(*parts, strict=True))
        return StepSamples(sources, indices, replace(position, step=position.step + 1))

    def after(self, position: MixturePosition, step: int) -> MixturePosition:
        """Returns the position after `step`, at a cost that does not grow with the steps."""
        for plan, last in self.timeline.stretches(position.step, step):
            position, wanted = self._enter(position, plan), (last - position.step) * plan.global_batch_size
            while wanted:
                counts, trained = _counts(position, wanted), []
                for source, (first, count) in enumerate(zip(position.next_sample, counts, strict=True)):
                    skipped = self._skipped_among(source, range(first, first + count), position)
                    trained.append(count - sum(map(len, skipped)))
                position = self._count_realignment(position, _moved(position, counts, trained))
                wanted -= sum(trained)
            position = replace(position, step=last)
        return position

    def _enter(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        """Returns the position in that phase. At a new length, it moves on to a sample of the unskipped run."""
        entered = self._in_phase(position, plan)
        if entered.sample_len == position.sample_len:
            return entered
        unskipped, next_sample = self._unskipped_changes[plan.first_step], list(entered.next_sample)
        for source in self._token_sources:
            ahead = entered.offset(source) - unskipped.offset(source)
            next_sample[source] = unskipped.next_sample[source] + max(0, -(-ahead // entered.sample_len))
        return self._count_realignment(
            entered, replace(entered, next_sample=tuple(next_sample), shifts=unskipped.shifts)
        )

    def _in_phase(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        """Returns the position with that phase's weights and length. A token source keeps its offset."""
        quotas, sample_len = self._quotas[plan], plan.seq_len + 1
        if quotas != position.quotas:
            position = replace(position, quotas=quotas, samples_at_weights=(0,) * len(quotas))
        if sample_len == position.sample_len:
            return position
        next_sample, shifts = list(position.next_sample), [0] * len(quotas)
        for source in self._token_sources:
            next_sample[source], shifts[source] = index_and_shift(position.offset(source), sample_len)
        return replace(position, sample_len=sample_len, next_sample=tuple(next_sample), shifts=tuple(shifts))

    def _count_realignment(self, before: MixturePosition, after: MixturePosition) -> MixturePosition:
        """Counts the tokens between two positions of one length that are neither trained on nor skipped."""
        realigned = list(after.realignment_tokens)
        for source in self._token_sources:
            offsets = range(before.offset(source), after.offset(source))
            trained = (after.tokens[source] - before.tokens[source]) // (after.sample_len - 1) * after.sample_len
            if left_out := offsets.stop - offsets.start - trained:
                skipped = [*(each.offsets(source) for each in self.skipped), *self._omitted_within(source, offsets)]
                realigned[source] += max(0, left_out - sum(len(_overlap(each, offsets)) for each in skipped))
        return replace(after, realignment_tokens=tuple(realigned))

    def _skipped_among(self, source: int, indices: range, position: MixturePosition) -> Iterator[range]:
        """Yields those of the samples that hold a token of a skipped step, each once."""
        sample_len, shift = position.sample_len, position.shifts[source]
        offsets = range(indices.start * sample_len + shift, indices.stop * sample_len + shift)
        omitted = (_samples_with(each, position, source) for each in self._omitted_within(source, offsets))
        of_steps = filter(None, (self._indices_of(skipped, source, position) for skipped in self.skipped))
        for samples in heapq.merge(of_steps, omitted, key=lambda each: each.start):
            if shared := _overlap(samples, indices):
                yield shared
                indices = range(shared.stop, indices.stop)

    def _indices_of(self, skipped: SkippedSamples, source: int, position: MixturePosition) -> range:
        if self._counts_in_tokens[source]:
            return _samples_with(skipped.offsets(source), position, source)
        return skipped.indices[source]

    def by_length(self, source: int, indices: range, sample_len: int) -> Iterator[tuple[range, int]]:
        """Yields runs of a stream's samples with their length, which for a skipped step's is that of the step."""
        for skipped in self.skipped:
            if shared := _overlap(skipped.indices[source], indices):
                if before := range(indices.start, shared.start):
                    yield before, sample_len
                yield shared, skipped.sample_len
                indices = range(shared.stop, indices.stop)
        if indices:
            yield indices, sample_len

    # The lengths ahead, by which a source plans its epochs.

    def length_changes(self, position: MixturePosition) -> list[StepPlan]:
        """Returns the later phases that begin another length. A resume may make the present phase one of them."""
        plans = [plan for plan, _ in self.timeline.stretches(position.step, _NO_END)]
        batch = [position.sample_len, *(plan.seq_len + 1 for plan in plans)]
        return [plan for plan, (old, new) in zip(plans, itertools.pairwise(batch), strict=True) if old != new]

    def phases_reading(self, source: int, last_step: int = _NO_END) -> list[StepPlan]:
        """Returns the phases that give the source a weight, from where the schedule starts up to `last_step`."""
        return [plan for plan, _ in self.timeline.stretches(self._origin.step, last_step) if plan.weights[source]]

    def offset_phases(self, source: int) -> list[LengthPhase] | None:
        """Returns the offset at which each length begins for a token source, up to the last phase that reads it.

        They are those of the unskipped run. None means that each length has an order of its own.
        """
        if not (plans := self.phases_reading(source)):
            return []
        changes = (change for first, change in self._unskipped_changes.items() if first <= plans[-1].first_step)
        return [LengthPhase(each.sample_len, each.offset(source)) for each in (self._origin, *changes)]

    def index_phases(self, source: int, position: MixturePosition) -> list[LengthPhase] | None:
        """Returns the sample at which each length begins from `position` on, or None as `offset_phases` does."""
        return [
            LengthPhase(each.sample_len, each.next_sample[source]) for each in (position, *self._real_changes(position))
        ]

    def _follow_changes(self, position: MixturePosition) -> list[MixturePosition]:
        """Returns where the real run stands as each later length begins."""
        changes = []
        for plan in self.length_changes(position):
            position = self._enter(self.after(position, plan.first_step - 1), plan)
            changes.append(position)
        return changes

    # The unskipped run, in whose steps `data.skip_steps` and `data show` count.

    def unskipped_at(self, step: int) -> MixturePosition:
        return self._without_skipping(self._origin, step)

    def unskipped_step(self, source: int, index: int, sample_len: int) -> int | None:
        """Returns the step at which the unskipped run takes that sample, or None if its phase ends before it does."""
        position = self._origin
        for plan, last in self.timeline.stretches(position.step, _NO_END):
            position = self._in_phase(position, plan)
            # In a stream, skipping a shorter sample in its place would leave the rest of this one in.
            covers = (
                position.sample_len == sample_len
                if self._counts_in_tokens[source]
                else position.sample_len >= sample_len
            )
            if plan.weights[source] and covers and (needed := index + 1 - position.next_sample[source]) > 0:
                # A source stays within one sample of its share, which leaves few steps to search.
                a_step = Fraction(plan.global_batch_size * position.quotas[source], sum(position.quotas))
                least, most = max(1, math.floor((needed - 3) / a_step)), math.ceil((needed + 2) / a_step)
                steps = range(position.step + least, min(last, position.step + most) + 1)
                found = bisect.bisect(steps, index, key=functools.partial(self._next_sample_at, position, source))
                if found < len(steps):
                    return steps[found]
            if last < _NO_END:
                position = self._without_skipping(position, last)
        return None

    def steps_with(self, source: int, offsets: range, sample_len: int) -> list[int]:
        """Returns the unskipped run's steps that take those tokens, which were found from a sample of `sample_len`."""
        steps, changes = [], [self._origin, *self._unskipped_changes.values()]
        for change, later in itertools.zip_longest(changes, changes[1:]):
            stop = min(offsets.stop, later.offset(source)) if later else offsets.stop
            for index in _samples_with(range(max(offsets.start, change.offset(source)), stop), change, source):
                steps.append(self.unskipped_step(source, index, change.sample_len))
        return [step for step in steps if step]

    def _next_sample_at(self, position: MixturePosition, source: int, step: int) -> int:
        return self._without_skipping(position, step).next_sample[source]

    def _without_skipping(self, position: MixturePosition, step: int) -> MixturePosition:
        for plan, last in self.timeline.stretches(position.step, step):
            position = self._in_phase(position, plan)
            counts = _counts(position, (last - position.step) * plan.global_batch_size)
            position = replace(_moved(position, counts, counts), step=last)
        return position


def index_and_shift(offset: int, sample_len: int) -> tuple[int, int]:
    """Returns the index of the sample that begins at that offset, and the shift that makes it begin there."""
    index = -(-offset // sample_len)
    return index, offset - index * sample_len


def consecutive_runs(indices: np.ndarray) -> list[range]:
    """Splits rising indices into ranges."""
    parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]


def _split_by(spans: Sequence[range], sets: Collection[Collection[int]]) -> Sequence[range]:
    """Splits the spans so that each lies wholly within or without each of the sets."""
    if not sets:
        return spans
    groups = (group for span in spans for _, group in itertools.groupby(span, lambda at: [at in each for each in sets]))
    return [range(steps[0], steps[-1] + 1) for steps in map(list, groups)]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _samples_with(offsets: range, position: MixturePosition, source: int) -> range:
    """Returns the samples of a token source that hold any of those offsets, as `position` numbers them."""
    shift, sample_len = position.shifts[source], position.sample_len
    return (
        range((offsets.start - shift) // sample_len, -((shift - offsets.stop) // sample_len)) if offsets else range(0)
    )


def _counts(position: MixturePosition, samples: int) -> list[int]:
    """Returns how many of the next `samples` samples each source gives."""
    later = counts_after(position.quotas, sum(position.samples_at_weights) + samples)
    return [after - before for after, before in zip(later, position.samples_at_weights, strict=True)]


def _moved(position: MixturePosition, counts: Sequence[int], trained: Sequence[int]) -> MixturePosition:
    """Returns the position after each source has given `counts` samples, of which `trained` were not skipped."""

    def added(before: Sequence[int], more: Sequence[int], factor: int = 1) -> tuple[int, ...]:
        return tuple(old + new * factor for old, new in zip(before, more, strict=True))

    tokens = added(position.tokens, trained, position.sample_len - 1)
    return replace(
        position,
        samples_at_weights=added(position.samples_at_weights, counts),
        next_sample=added(position.next_sample, counts),
        tokens=tokens,
    )
