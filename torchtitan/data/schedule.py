"""Which samples of which sources each step takes, through phases and past skipped steps. It reads no data."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from torchtitan.data.indexed.epochs import LengthPhase
from torchtitan.data.quotas import drawn_after, next_sources, quotas_of
from torchtitan.layout.timeline import StepPlan, Timeline

_END_OF_TIME = 2**60


@dataclass(frozen=True)
class MixturePosition:
    """In a mixture, after a step. Each tuple has an entry for each source."""

    step: int
    window: int  # the tokens of a sample, with the last one's label
    quotas: tuple[int, ...]
    drawn: tuple[int, ...]  # samples since the weights last changed, with those passed over
    taken: tuple[int, ...]  # the index of the next sample
    tokens: tuple[int, ...]  # trained on
    shifts: tuple[int, ...]  # in a windowed source, sample i begins at the offset i * window + shift
    passed: tuple[int, ...]  # tokens of no skipped step that a run which skips some left out at a change of length

    def offset(self, source: int) -> int:
        """Returns where a windowed source stands in its `TokenOrder`."""
        return self.taken[source] * self.window + self.shifts[source]


class StepSamples(NamedTuple):
    """One step's samples."""

    sources: np.ndarray
    indices: np.ndarray  # within the source. They rise, and have gaps only where samples are passed over
    after: MixturePosition


class _Gap(NamedTuple):
    """The samples of skipped steps of one phase."""

    window: int
    indices: list[range]  # for each source
    shifts: tuple[int, ...]

    def offsets(self, source: int) -> range:
        own, shift = self.indices[source], self.shifts[source]
        return range(own.start * self.window + shift, own.stop * self.window + shift)


class SampleSchedule:
    def __init__(
        self, timeline: Timeline, skipped: Sequence[range], windowed: Sequence[bool], reshuffles: bool = False
    ) -> None:
        """`windowed` sources number their samples anew for each length; the others go on counting.

        With `reshuffles`, each length has an order of its own, as in the positions of versions 1 to 3.
        """
        self.timeline, self._skipped, self._windowed, self.reshuffles = timeline, skipped, windowed, reshuffles
        self._quotas = {plan: tuple(quotas_of(plan.weights)) for plan in timeline.phases}
        first, zeros = timeline.phases[0], (0,) * len(windowed)
        self.beginning = MixturePosition(0, first.seq_len + 1, self._quotas[first], zeros, zeros, zeros, zeros, zeros)
        self.start_from(self.beginning)

    def start_from(self, unskipped: MixturePosition) -> None:
        """`unskipped` is where a run that skips nothing stands. It says which samples a later step's number means."""
        self._origin, self._gaps = unskipped, list[_Gap]()
        self._entries: dict[
            int, MixturePosition
        ] = {}  # where it stands as each new length begins, by the phase's first step
        for plan in self.changes_after(unskipped):
            unskipped = self._entering(self._without_skipping(unskipped, plan.first_step - 1), plan)
            self._entries[plan.first_step] = unskipped
        unskipped = self._origin
        for span in self._skipped:
            unskipped = self._without_skipping(unskipped, span.start - 1)
            for plan, last in self.timeline.stretches(unskipped.step, span[-1]):
                before, unskipped = self._entering(unskipped, plan), self._without_skipping(unskipped, last)
                self._gaps.append(_Gap(before.window, list(map(range, before.taken, unskipped.taken)), before.shifts))

    def changes_after(self, position: MixturePosition) -> list[StepPlan]:
        """Returns the later phases that begin another length. A resume may make the present phase one of them."""
        plans = [plan for plan, _ in self.timeline.stretches(position.step, _END_OF_TIME)]
        windows = [position.window, *(plan.seq_len + 1 for plan in plans)]
        return [plan for plan, (old, new) in zip(plans, itertools.pairwise(windows), strict=True) if old != new]

    def stretches(self, source: int) -> list[LengthPhase]:
        """Returns a windowed source's offsets in a run that skips nothing, up to its last phase with a weight."""
        plans = [plan for plan, _ in self.timeline.stretches(self._origin.step, _END_OF_TIME) if plan.weights[source]]
        if not plans:
            return []
        entries = (entry for first, entry in self._entries.items() if first <= plans[-1].first_step)
        return [LengthPhase(each.window, each.offset(source)) for each in (self._origin, *entries)]

    def entries_after(self, position: MixturePosition) -> list[MixturePosition]:
        """Returns where this run stands as each later length begins."""
        entries = []
        for plan in self.changes_after(position):
            entries.append(position := self.entering(self.after(position, plan.first_step - 1), plan))
        return entries

    def unskipped_at(self, step: int) -> MixturePosition:
        return self._without_skipping(self._origin, step)

    def unskipped_step(self, source: int, index: int, window: int) -> int | None:
        """The step at which a run that skips nothing takes that sample. None if its phase ends before it does."""
        position = self._origin
        for plan, last in self.timeline.stretches(position.step, _END_OF_TIME):
            position = self._entering(position, plan)
            # In a stream, skipping a shorter sample in its place would leave the rest of this one in.
            covers = position.window == window if self._windowed[source] else position.window >= window
            suits = plan.weights[source] and covers
            if suits and (needed := index + 1 - position.taken[source]) > 0:
                # A source stays within one sample of its share, which leaves few steps to search.
                a_step = Fraction(plan.global_batch_size * position.quotas[source], sum(position.quotas))
                least, most = max(1, math.floor((needed - 3) / a_step)), math.ceil((needed + 2) / a_step)
                steps = range(position.step + least, min(last, position.step + most) + 1)
                if (at := bisect.bisect(steps, index, key=partial(self._taken, position, source))) < len(steps):
                    return steps[at]
            if last < _END_OF_TIME:
                position = self._without_skipping(position, last)
        return None

    def unskipped_steps(self, source: int, offsets: range) -> list[int]:
        """Returns the steps at which a run that skips nothing takes those tokens of a windowed source."""
        steps, entries = [], [self._origin, *self._entries.values()]
        for entry, later in itertools.zip_longest(entries, entries[1:]):
            stop = min(offsets.stop, later.offset(source)) if later else offsets.stop
            for index in _samples_with(range(max(offsets.start, entry.offset(source)), stop), entry, source):
                steps.append(self.unskipped_step(source, index, entry.window))
        return [step for step in steps if step]

    def _taken(self, position: MixturePosition, source: int, step: int) -> int:
        return self._without_skipping(position, step).taken[source]

    def entering(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        """With that phase's weights and length. Its samples are those of a run that skips nothing."""
        entered = self._entering(position, plan)
        if entered.window == position.window or self.reshuffles:
            return entered
        unskipped, taken = self._entries[plan.first_step], list(entered.taken)
        for source in itertools.compress(itertools.count(), self._windowed):
            ahead = entered.offset(source) - unskipped.offset(source)
            taken[source] = unskipped.taken[source] + max(0, -(-ahead // entered.window))
        return self._with_passed(entered, replace(entered, taken=tuple(taken), shifts=unskipped.shifts))

    def _with_passed(self, before: MixturePosition, after: MixturePosition) -> MixturePosition:
        """Counts the tokens between two positions of one length that are neither trained on nor skipped."""
        if self.reshuffles:
            return after
        passed = list(after.passed)
        for source in itertools.compress(itertools.count(), self._windowed):
            start, stop = before.offset(source), after.offset(source)
            trained = (after.tokens[source] - before.tokens[source]) // (after.window - 1) * after.window
            if left_out := stop - start - trained:
                skipped = (gap.offsets(source) for gap in self._gaps)
                passed[source] += left_out - sum(len(_shared(own, range(start, stop))) for own in skipped)
        return replace(after, passed=tuple(passed))

    def _entering(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        """A source that is split anew goes on from the same offset."""
        quotas, window = self._quotas[plan], plan.seq_len + 1
        if quotas != position.quotas:
            position = replace(position, quotas=quotas, drawn=(0,) * len(quotas))
        if window == position.window:
            return position
        taken, shifts = list(position.taken), [0] * len(quotas)
        for source in itertools.compress(itertools.count(), self._windowed):
            taken[source], shift = numbered(position.offset(source), window)
            shifts[source] = 0 if self.reshuffles else shift
        return replace(position, window=window, taken=tuple(taken), shifts=tuple(shifts))

    def draw(self, position: MixturePosition) -> StepSamples:
        """The step after `position`."""
        plan = self.timeline.at(position.step + 1)
        position, wanted, parts = self.entering(position, plan), plan.global_batch_size, []
        while wanted:
            sources = next_sources(position.quotas, position.drawn, wanted)
            counts = np.bincount(sources, minlength=len(position.quotas))
            indices, kept = np.empty_like(sources), np.ones(wanted, bool)
            for source in np.flatnonzero(counts).tolist():
                slots, first = np.flatnonzero(sources == source), position.taken[source]
                indices[slots] = np.arange(first, first + len(slots))
                for gap in self._passed_over(source, range(first, first + len(slots)), position):
                    kept[slots[gap.start - first : gap.stop - first]] = False
            parts.append((sources[kept], indices[kept]))
            trained = np.bincount(sources[kept], minlength=len(counts))
            position = self._with_passed(position, _moved(position, counts.tolist(), trained.tolist()))
            wanted -= int(kept.sum())
        sources, indices = map(np.concatenate, zip(*parts, strict=True))
        return StepSamples(sources, indices, replace(position, step=position.step + 1))

    def after(self, position: MixturePosition, step: int) -> MixturePosition:
        """Where drawing up to `step` would end. Its cost does not grow with the steps."""
        for plan, last in self.timeline.stretches(position.step, step):
            position, wanted = self.entering(position, plan), (last - position.step) * plan.global_batch_size
            while wanted:
                counts = _counts(position, wanted)
                spans = (range(first, first + count) for first, count in zip(position.taken, counts, strict=True))
                trained = [
                    len(span) - sum(map(len, self._passed_over(source, span, position)))
                    for source, span in enumerate(spans)
                ]
                position = self._with_passed(position, _moved(position, counts, trained))
                wanted -= sum(trained)
            position = replace(position, step=last)
        return position

    def by_length(self, source: int, indices: range, window: int) -> Iterator[tuple[range, int]]:
        """Yields runs of a stream's samples with their length, which for a skipped step's is that of the step."""
        for gap in self._gaps:
            if shared := _shared(gap.indices[source], indices):
                if before := range(indices.start, shared.start):
                    yield before, window
                yield shared, gap.window
                indices = range(shared.stop, indices.stop)
        if indices:
            yield indices, window

    def _without_skipping(self, position: MixturePosition, step: int) -> MixturePosition:
        for plan, last in self.timeline.stretches(position.step, step):
            position = self._entering(position, plan)
            counts = _counts(position, (last - position.step) * plan.global_batch_size)
            position = replace(_moved(position, counts, counts), step=last)
        return position

    def _passed_over(self, source: int, indices: range, position: MixturePosition) -> Iterator[range]:
        """Yields those of the samples that hold a token of a skipped step, each once."""
        for gap in self._gaps:
            own = gap.indices[source]
            if self._windowed[source]:
                if self.reshuffles and gap.window != position.window:
                    continue
                own = _samples_with(gap.offsets(source), position, source)
            if shared := _shared(own, indices):
                yield shared
                indices = range(shared.stop, indices.stop)


def numbered(offset: int, window: int) -> tuple[int, int]:
    """Returns the index of the sample that begins at that offset, and its shift."""
    index = -(-offset // window)
    return index, offset - index * window


def _shared(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _samples_with(offsets: range, position: MixturePosition, source: int) -> range:
    shift, window = position.shifts[source], position.window
    return range((offsets.start - shift) // window, -((shift - offsets.stop) // window)) if offsets else range(0)


def _counts(position: MixturePosition, samples: int) -> list[int]:
    later = drawn_after(position.quotas, sum(position.drawn) + samples)
    return [after - before for after, before in zip(later, position.drawn, strict=True)]


def _moved(position: MixturePosition, counts: Sequence[int], trained: Sequence[int]) -> MixturePosition:
    def added(before: Sequence[int], more: Sequence[int], factor: int = 1) -> tuple[int, ...]:
        return tuple(old + new * factor for old, new in zip(before, more, strict=True))

    tokens = added(position.tokens, trained, position.window - 1)
    return replace(position, drawn=added(position.drawn, counts), taken=added(position.taken, counts), tokens=tokens)


def consecutive_runs(indices: np.ndarray) -> list[range]:
    """Rising indices as ranges."""
    parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]
