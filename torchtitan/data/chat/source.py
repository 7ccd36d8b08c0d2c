"""A corpus of tokenised conversations as a source."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.config.schema import Config
from torchtitan.data.chat.packing import Packing, PackingWithout, Remainder
from torchtitan.data.indexed.epochs import LengthPhase
from torchtitan.data.indexed.shuffle import sequences_for
from torchtitan.data.indexed.source import CorpusSource
from torchtitan.data.schedule import MixturePosition, SampleSchedule
from torchtitan.data.source import SourceMetrics, epochs_from
from torchtitan.data.tokens.corpus import Corpus, SampleBatch
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import count_of
from torchtitan.layout.timeline import StepPlan
from torchtitan.log import logger
from torchtitan.runtime.keyed_seeds import derive_seed


class PackingRule(NamedTuple):
    """How an epoch is packed. A checkpoint records that of the epoch under way, and later ones have the defaults."""

    whole_turns: bool = True  # as in `Packing`
    size: int | None = None  # if set, the epoch has only so many of the corpus's first tokens


_DEFAULT_RULE = PackingRule()


class EpochPart(NamedTuple):
    """The samples of one epoch at one length."""

    first: int  # the index of its first sample
    epoch: int
    packing: Packing
    seed: int | None
    earlier: tuple[tuple[int, int], ...] = ()  # each of the epoch's earlier lengths, and the samples taken at it
    done: float = 0.0  # the share of the epoch that those and its omitted conversations make

    def epochs(self, index: int) -> float:
        """Returns the epochs that are complete before the sample with that index."""
        if not (self.earlier or self.done):
            return (self.epoch * self.packing.count + index - self.first) / self.packing.count
        return self.epoch + 1 - (1 - self.done) * (1 - (index - self.first) / max(1, self.packing.count))

    def rest(self, samples_done: int, sample_len: int, kind: type[Remainder] = Remainder) -> "EpochPart":
        """Returns what the epoch has left after `samples_done` samples of this part, packed for another length."""
        return EpochPart(
            first=self.first + samples_done,
            epoch=self.epoch,
            packing=kind(self.packing, samples_done, self.epoch, self.seed, sample_len),
            seed=None if self.seed is None else derive_seed(self.seed, "rest"),
            earlier=(*self.earlier, (self.packing.sample_len, samples_done)),
            done=self.epochs(self.first + samples_done) - self.epoch,
        )


class ConversationSource(CorpusSource):
    """Whole conversations, packed into sequences. Each epoch has the same sequences, in a new order.

    When the length changes, indices go on counting, and the conversations that the epoch has left are packed anew.
    """

    holds_conversations = True

    def __init__(self, name: str, index: int, corpus: Corpus, sample_len: int, shuffle: bool) -> None:
        super().__init__(name, index, corpus, sample_len, shuffle)
        self._packings: dict[tuple[int, PackingRule], Packing] = {}
        self._omitted: dict[str, str] = {}  # by epoch, the conversations that it leaves out, for `PackingWithout`
        self._packings_without: dict[tuple[int, str], PackingWithout] = {}
        self._checked_lengths: set[int] = set()
        self._resumed_rule = _DEFAULT_RULE  # that of the epoch that a resume found under way
        # The part with which each phase begins, as far as it has been needed. Both lists are empty only if the
        # schedule gives each length an order of its own.
        self._parts, self._phases = list[EpochPart](), list[LengthPhase]()
        self._check_length(sample_len)

    @property
    def packing(self) -> Packing:
        """The packing of all conversations at the first length."""
        return self._full_packing(self._first_sample_len)

    @property
    def description(self) -> str:
        packing = self.packing
        return (
            f"{self.corpus.name}: {count_of(packing.tally.conversations, 'conversation')} of {self.corpus.size:,} "
            f"tokens, {count_of(packing.count, 'sample')} an epoch, {packing.padding:.1%} padding"
        )

    def _full_packing(self, sample_len: int, rule: PackingRule = _DEFAULT_RULE) -> Packing:
        if (sample_len, rule) not in self._packings:
            self._packings[sample_len, rule] = self._pack_all(sample_len, rule)
        return self._packings[sample_len, rule]

    def _pack_all(self, sample_len: int, rule: PackingRule) -> Packing:
        corpus = self.corpus.only([range(rule.size)]) if rule.size else self.corpus
        return Packing(corpus, sample_len, whole_turns=rule.whole_turns, packing_indexes=self.packing_indexes)

    def _whole_epoch(self, first: int, epoch: int, sample_len: int, rule: PackingRule = _DEFAULT_RULE) -> EpochPart:
        """Returns an epoch that begins with the sample `first`, as if it had only that length."""
        if not (omitted := self._omitted.get(str(epoch))):
            return EpochPart(first, epoch, self._full_packing(sample_len, rule), self._seed)
        if (sample_len, omitted) not in self._packings_without:
            self._packings_without[sample_len, omitted] = PackingWithout(self._full_packing(sample_len), omitted)
        packing = self._packings_without[sample_len, omitted]
        return EpochPart(first, epoch, packing, self._seed, done=packing.omitted_share)

    def _check_length(self, sample_len: int) -> None:
        if sample_len not in self._checked_lengths:
            if not (packing := self._full_packing(sample_len)).count:
                raise packing.refusal(0.0)
            packing.log_lost_tokens()
            self._checked_lengths.add(sample_len)

    def check_lengths(self, phases: Sequence[StepPlan]) -> None:
        for phase in phases:
            self._check_length(phase.seq_len + 1)

    def check_lost_tokens(self, config: Config, schedule: SampleSchedule, end: MixturePosition) -> None:
        if phases := schedule.phases_reading(self.index, end.step):
            shortest, limit = min(phase.seq_len for phase in phases), config.data.max_lost_fraction
            if (packing := self._full_packing(shortest + 1)).tally.lost_fraction > limit:
                raise packing.refusal(limit)

    def prepare(self, end: MixturePosition) -> None:
        self._last_read(end)

    def metrics(self, position: MixturePosition) -> SourceMetrics:
        """The losses are those of the epoch that was last read, if its present length lasts to its end."""
        part = self._last_read(position)
        return SourceMetrics(
            epochs=part.epochs(position.next_sample[self.index]),
            size=self.corpus.size,
            empty_records=self._empty_records,
            skipped_conversations=part.packing.tally.skipped,
            cut_conversations=part.packing.tally.cut,
            lost_tokens=part.packing.tally.lost,
        )

    def state(self, position: MixturePosition) -> dict[str, Any]:
        part, index = self._last_read(position), position.next_sample[self.index]
        state: dict[str, Any] = {"whole_turns": part.packing.whole_turns}
        if self.awaits_late_files(position):
            state["size"] = part.packing.corpus.size
        if omitted := epochs_from(part.epoch, self._omitted):
            state["omitted"] = omitted
        if self._parts and index:
            packings = [*map(list, part.earlier), [part.packing.sample_len, index - part.first]]
            state["epoch"] = {"number": part.epoch, "packings": packings}
        return state

    def awaits_late_files(self, position: MixturePosition) -> bool:
        return self._last_read(position).packing.corpus.size < self.corpus.size

    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        self._seed = seed if self._shuffle else None
        self._resumed_rule = PackingRule(saved.get("whole_turns", True), saved.get("size"))
        self._omitted = saved.get("omitted", {})
        self._parts, self._phases = [], []
        if (phases := schedule.index_phases(self.index, position)) is None:
            return
        part = self._resumed_part(position.next_sample[self.index], saved)
        ends = [phase.start for phase in phases[1:]]
        used = [phase for phase, end in itertools.zip_longest(phases, ends) if end != phase.start]
        self._parts, self._phases = [part], [LengthPhase(part.packing.sample_len, part.first), *used]
        if not part.packing.whole_turns and self.packing.tally.lost:
            logger.warning(
                f"{self.corpus.name} began this epoch by keeping as much of a long conversation as fits. The "
                "position counts those samples, so this epoch ends with them, and the loss leaves out an answer that "
                "they cut. Later epochs keep whole turns."
            )

    def _resumed_part(self, index: int, saved: Mapping[str, Any]) -> EpochPart:
        """Returns the part in which a run stands that has taken `index` samples."""
        if not index:
            return self._whole_epoch(0, 0, self._first_sample_len)
        epoch, packings = self._saved_epoch(index, saved)
        (sample_len, samples_done), *later = packings
        first = index - sum(count for _, count in packings)
        part = self._whole_epoch(first, epoch, sample_len, self._resumed_rule)
        for sample_len, count in later:
            part, samples_done = part.rest(samples_done, sample_len), count
        return part

    def _saved_epoch(self, index: int, saved: Mapping[str, Any]) -> tuple[int, list[tuple[int, int]]]:
        """Returns the epoch's number, and each length that it has had with the samples taken at it."""
        if "epoch" in saved:
            return saved["epoch"]["number"], list(saved["epoch"]["packings"])
        if count := self._saved_samples_an_epoch(saved["window"]):
            return index // count, [(saved["window"], index % count)]
        return 0, [(self._first_sample_len, 0)]

    def _saved_samples_an_epoch(self, sample_len: int) -> int:
        return self._full_packing(sample_len, self._resumed_rule).count

    def _part_at(self, index: int, sample_len: int) -> EpochPart:
        """Returns the part that holds that sample. `sample_len` matters only if each length has its own order."""
        if not self._parts:
            sample_len = sample_len if sample_len in self._checked_lengths else self._first_sample_len
            packing = self._full_packing(sample_len, self._resumed_rule)
            epoch = max(0, index) // packing.count
            return EpochPart(epoch * packing.count, epoch, packing, self._seed)
        phase = max(0, bisect.bisect(self._phases, index, key=lambda each: each.start) - 1)
        for later, start in self._phases[len(self._parts) : phase + 1]:
            self._check_length(later)
            part = self._at_same_length(self._parts[-1], start)
            if start == part.first and not part.earlier:
                part = self._whole_epoch(start, part.epoch, later)
            elif later != part.packing.sample_len:
                part = part.rest(start - part.first, later)
            self._parts.append(part)
        return self._at_same_length(self._parts[phase], index)

    def _at_same_length(self, part: EpochPart, index: int) -> EpochPart:
        """Returns the part that holds that sample if the length stays that of `part`."""
        sample_len = part.packing.sample_len
        while index >= (first := part.first + part.packing.count):
            # The epochs up to the next one that omits conversations all have as many samples.
            epoch, count = part.epoch + 1, self._full_packing(sample_len).count
            alike = min([(index - first) // count, *(int(each) - epoch for each in epochs_from(epoch, self._omitted))])
            part = self._whole_epoch(first + alike * count, epoch + alike, sample_len)
        return part

    def _last_read(self, position: MixturePosition) -> EpochPart:
        return self._part_at(position.next_sample[self.index] - 1, position.sample_len)

    def _sequences(self, samples: range, sample_len: int) -> Iterator[tuple[Packing, list[int]]]:
        """Yields each packing that those samples come from, with their sequences in it."""
        self._check_length(sample_len)
        while samples:
            part = self._part_at(samples.start, sample_len)
            count = part.packing.count
            own = samples[: part.first + count - samples.start]
            start = part.epoch * count + own.start - part.first
            yield part.packing, sequences_for(range(start, start + len(own)), count, part.seed).tolist()
            samples = samples[len(own) :]

    def read_samples(self, samples: range, position: MixturePosition, mark_documents: bool) -> SampleBatch:
        """Conversations are always marked, so that none attends to another."""
        parts = [packing.read(indices) for packing, indices in self._sequences(samples, position.sample_len)]
        return SampleBatch(*map(np.concatenate, zip(*parts, strict=True)))

    def origins(self, sample: int, position: MixturePosition) -> list[Origin]:
        ((packing, (index,)),) = self._sequences(range(sample, sample + 1), position.sample_len)
        return [origin for span in packing.spans(index) for origin in self.corpus.origins(*span)]
