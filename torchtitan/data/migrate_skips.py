"""Finds the data that `data.skip_steps` meant in the order of an earlier release, so that today's order omits it.

An entry is the number of a step, and a migration may give that step other samples. Where it does, the source's entry
gains `omitted`, which names the very tokens, conversations or records, and `resolved_steps`, for which the schedule
then skips no sample of that source. A step that `data.skip_steps` names a second time is skipped in today's order too.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchtitan.config.schema import DataloaderConfig
from torchtitan.data.indexed.epochs import TokenOrder
from torchtitan.data.schedule import MixturePosition, SampleSchedule, SkippedSamples
from torchtitan.data.source import Source
from torchtitan.data.stream.loader import StreamLoader, StreamRead, StreamSkip, alone
from torchtitan.data.stream.source import StreamSource
from torchtitan.data.tokens.corpus import SampleBatch
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.layout.timeline import StepPlan
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer


class LegacySchedule(SampleSchedule):
    """Gives each length an order of its own, as versions 1 to 3 did. No job trains in it."""

    @classmethod
    def replacing(cls, schedule: SampleSchedule, sources: Sequence[Source]) -> "LegacySchedule":
        return cls(schedule.timeline, schedule.skipped_steps, [source.corpus is not None for source in sources])

    def _enter(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        return self._in_phase(position, plan)

    def _in_phase(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        return replace(super()._in_phase(position, plan), shifts=self.beginning.shifts)

    def _count_realignment(self, before: MixturePosition, after: MixturePosition) -> MixturePosition:
        return after

    def _indices_of(self, skipped: SkippedSamples, source: int, position: MixturePosition) -> range:
        is_other_order = self._counts_in_tokens[source] and skipped.sample_len != position.sample_len
        return range(0) if is_other_order else super()._indices_of(skipped, source, position)

    def offset_phases(self, source: int) -> None:
        return None

    def index_phases(self, source: int, position: MixturePosition) -> None:
        return None

    def steps_with(self, source: int, offsets: range, sample_len: int) -> list[int]:
        step = self.unskipped_step(source, offsets.start // sample_len, sample_len)
        return [step] if step else []


def without_repeated_steps(resolved: Mapping[int, set[int]], entries: Sequence[int | str]) -> dict[int, set[int]]:
    """Returns each source's resolved steps that the entries name only once, and tells the user of them."""
    if not resolved:
        return {}
    counts = collections.Counter(step for entry in entries for step in skipped_steps([entry])[0])
    once = {source: {step for step in steps if counts[step] == 1} for source, steps in resolved.items()}
    if spans := skipped_steps(set[int]().union(*once.values())):
        logger.info(
            f"In data.skip_steps, an earlier release's order decides the data of {', '.join(map(as_entry, spans))}. "
            "To skip what such a step has in today's order too, add its number a second time."
        )
    return once


def epochs_of(samples: range, count: int) -> Iterator[tuple[int, range]]:
    """Yields each epoch of `count` samples that has some of those, with its own."""
    for epoch in range(samples.start // count, -(-samples.stop // count)):
        yield epoch, range(max(samples.start, epoch * count), min(samples.stop, (epoch + 1) * count))


def skipped_tokens(
    skips: Sequence[SkippedSamples], source: int, size: int, seed: int | None
) -> dict[str, list[list[int]]]:
    """Returns, by epoch, the ranges of a corpus of `size` tokens that those steps had."""
    found = collections.defaultdict[int, list[range]](list)
    for skip in skips:
        order, sample_len = TokenOrder.of_one_length(size, skip.sample_len), skip.sample_len
        for epoch, samples in epochs_of(skip.indices[source], max(1, size // sample_len)):
            found[epoch] += order.spans(range(samples.start * sample_len, samples.stop * sample_len), seed)
    return {str(epoch): _merged(ranges) for epoch, ranges in found.items()}


def _merged(ranges: Sequence[range]) -> list[list[int]]:
    merged: list[list[int]] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if merged and each.start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], each.stop)
        else:
            merged.append([each.start, each.stop])
    return merged


def skipped_records(
    stream: StreamSource, tokenizer: Tokenizer, schedule: LegacySchedule, position: MixturePosition
) -> Iterator[tuple[SkippedSamples, dict[tuple[int, int], set[int]]]]:
    """Reads a stream from `position` through its last skipped step. Yields each skip's records, by epoch and shard."""
    index, shard_of = stream.index, {name: shard for shard, name in enumerate(stream.text.names)}
    loader = StreamLoader({index: stream}, tokenizer, DataloaderConfig(), alone(), traced=True)
    skips, at = [skip for skip in schedule.skipped if skip.indices[index]], position.next_sample[index]
    for _, last in schedule.timeline.stretches(position.step, skips[-1].steps[-1]):
        position = schedule.after(position, last)
        for skip in skips:
            own = skip.indices[index]
            if not (samples := range(max(at, own.start), min(position.next_sample[index], own.stop))):
                continue
            _skip(loader, index, samples.start - at, position.sample_len)
            at, records = samples.stop, collections.defaultdict[tuple[int, int], set[int]](set)
            for _ in samples:
                before, row = (
                    stream.schedule.position.epoch,
                    SampleBatch.blank(1, position.sample_len if stream.chat else skip.sample_len),
                )
                step = loader.read({index: [StreamRead(np.arange(1))]}, row, False)
                after = step.positions[index].epoch
                for epoch in range(after if stream.chat else before, after + 1):  # only plain text spans two
                    for file, record in step.origins[0]:
                        assert record is not None
                        records[epoch, shard_of[file]].add(record)
            yield skip, records
        if at < skips[-1].indices[index].stop:
            _skip(loader, index, position.next_sample[index] - at, position.sample_len)
            at = position.next_sample[index]


def _skip(loader: StreamLoader, index: int, samples: int, sample_len: int) -> None:
    loader.read({index: [StreamSkip(samples, sample_len)]}, SampleBatch.blank(0, sample_len), False)


def records_to_json(records: Mapping[tuple[int, int], set[int]]) -> dict[str, Any]:
    """Returns the `omitted` of a stream's position."""
    by_epoch = collections.defaultdict[str, list[Any]](list)
    for (epoch, shard), own in sorted(records.items()):
        by_epoch[str(epoch)].append([shard, sorted(own)])
    return dict(by_epoch)
