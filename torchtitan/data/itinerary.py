"""Which samples of which sources each step takes, through phases and past skipped steps. It reads no data."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from torchtitan.data.mixture import drawn_after, next_sources, quotas_of
from torchtitan.layout.timeline import StepPlan, Timeline

_END_OF_TIME = 2**60


@dataclass(frozen=True)
class Position:
    """In a mixture, after a step. Each tuple has an entry for each source."""

    step: int
    window: int  # the tokens of a sample, with the last one's label
    quotas: tuple[int, ...]
    drawn: tuple[int, ...]  # samples since the weights last changed, with those passed over
    taken: tuple[int, ...]  # the index of the next sample
    tokens: tuple[int, ...]  # trained on


class Draw(NamedTuple):
    """One step's samples."""

    sources: np.ndarray
    indices: np.ndarray  # within the source. They rise, and have gaps only where samples are passed over
    after: Position


class _Gap(NamedTuple):
    """The samples of skipped steps of one phase."""

    window: int
    indices: list[range]  # for each source


class Itinerary:
    def __init__(self, timeline: Timeline, skipped: Sequence[range], windowed: Sequence[bool]) -> None:
        """`windowed` sources number their samples anew for each length; the others go on counting."""
        self.timeline, self._skipped, self._windowed = timeline, skipped, windowed
        self._quotas = {plan: tuple(quotas_of(plan.weights)) for plan in timeline.phases}
        first, zeros = timeline.phases[0], (0,) * len(windowed)
        self.beginning = Position(0, first.seq_len + 1, self._quotas[first], zeros, zeros, zeros)
        self.start_from(self.beginning)

    def start_from(self, unskipped: Position) -> None:
        """`unskipped` is where a run that skips nothing stands. It says which samples a later step's number means."""
        self._origin, self._gaps = unskipped, list[_Gap]()
        for span in self._skipped:
            unskipped = self._without_skipping(unskipped, span.start - 1)
            for plan, last in self.timeline.stretches(unskipped.step, span[-1]):
                before, unskipped = self.entering(unskipped, plan), self._without_skipping(unskipped, last)
                self._gaps.append(_Gap(before.window, list(map(range, before.taken, unskipped.taken))))

    def unskipped_at(self, step: int) -> Position:
        return self._without_skipping(self._origin, step)

    def unskipped_step(self, source: int, index: int, window: int) -> int | None:
        """The step at which a run that skips nothing takes that sample. None if its phase ends before it does."""
        position = self._origin
        for plan, last in self.timeline.stretches(position.step, _END_OF_TIME):
            position = self.entering(position, plan)
            # In a stream, skipping a shorter sample in its place would leave the rest of this one in.
            covers = position.window == window if self._windowed[source] else position.window >= window
            suits = plan.weights[source] and covers
            if suits and (needed := index + 1 - position.taken[source]) > 0:
                # A source stays within one sample of its share, which leaves few steps to search.
                a_step = Fraction(plan.global_batch_size * position.quotas[source], sum(position.quotas))
                steps = range(position.step + 1, min(last, position.step + math.ceil((needed + 2) / a_step)) + 1)
                if (at := bisect.bisect(steps, index, key=partial(self._taken, position, source))) < len(steps):
                    return steps[at]
            if last < _END_OF_TIME:
                position = self._without_skipping(position, last)
        return None

    def _taken(self, position: Position, source: int, step: int) -> int:
        return self._without_skipping(position, step).taken[source]

    def entering(self, position: Position, plan: StepPlan) -> Position:
        """With that phase's weights and length. A source that is split anew goes on after as many tokens."""
        quotas, window = self._quotas[plan], plan.seq_len + 1
        if quotas != position.quotas:
            position = replace(position, quotas=quotas, drawn=(0,) * len(quotas))
        if window != position.window:
            pairs = zip(position.taken, self._windowed, strict=True)
            taken = tuple(-(-index * position.window // window) if windowed else index for index, windowed in pairs)
            position = replace(position, window=window, taken=taken)
        return position

    def draw(self, position: Position) -> Draw:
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
                for gap in self._passed_over(source, range(first, first + len(slots)), position.window):
                    kept[slots[gap.start - first : gap.stop - first]] = False
            parts.append((sources[kept], indices[kept]))
            trained = np.bincount(sources[kept], minlength=len(counts))
            position, wanted = _moved(position, counts.tolist(), trained.tolist()), wanted - int(kept.sum())
        sources, indices = map(np.concatenate, zip(*parts, strict=True))
        return Draw(sources, indices, replace(position, step=position.step + 1))

    def after(self, position: Position, step: int) -> Position:
        """Where drawing up to `step` would end. Its cost does not grow with the steps."""
        for plan, last in self.timeline.stretches(position.step, step):
            position, wanted = self.entering(position, plan), (last - position.step) * plan.global_batch_size
            while wanted:
                counts = _counts(position, wanted)
                spans = (range(first, first + count) for first, count in zip(position.taken, counts, strict=True))
                trained = [
                    len(span) - sum(map(len, self._passed_over(source, span, position.window)))
                    for source, span in enumerate(spans)
                ]
                position, wanted = _moved(position, counts, trained), wanted - sum(trained)
            position = replace(position, step=last)
        return position

    def tokens_passed_over(self, source: int, indices: range) -> int:
        """Among these samples of a stream. Each counts with the length of the step that it was meant for."""
        spans = ((gap.indices[source], gap.window) for gap in self._gaps)
        return sum(len(range(max(own.start, indices.start), min(own.stop, indices.stop))) * n for own, n in spans)

    def _without_skipping(self, position: Position, step: int) -> Position:
        for plan, last in self.timeline.stretches(position.step, step):
            position = self.entering(position, plan)
            counts = _counts(position, (last - position.step) * plan.global_batch_size)
            position = replace(_moved(position, counts, counts), step=last)
        return position

    def _passed_over(self, source: int, indices: range, window: int) -> Iterator[range]:
        for gap in self._gaps:
            own = gap.indices[source]
            shared = range(max(own.start, indices.start), min(own.stop, indices.stop))
            if shared and (gap.window == window or not self._windowed[source]):
                yield shared


def _counts(position: Position, samples: int) -> list[int]:
    later = drawn_after(position.quotas, sum(position.drawn) + samples)
    return [after - before for after, before in zip(later, position.drawn, strict=True)]


def _moved(position: Position, counts: Sequence[int], trained: Sequence[int]) -> Position:
    def added(before: Sequence[int], more: Sequence[int], factor: int = 1) -> tuple[int, ...]:
        return tuple(old + new * factor for old, new in zip(before, more, strict=True))

    tokens = added(position.tokens, trained, position.window - 1)
    return replace(position, drawn=added(position.drawn, counts), taken=added(position.taken, counts), tokens=tokens)


def runs(indices: np.ndarray) -> list[range]:
    """Rising indices as ranges."""
    parts = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part)]
