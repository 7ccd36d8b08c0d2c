"""A job's sources as one sequence of samples, and the position in it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan.config.schema import Config
from torchtitan.data.files.contents import have_changed
from torchtitan.data.indexed.shuffle import source_seed
from torchtitan.data.migrate import MigratedEntries, migrate_entries, migrate_position
from torchtitan.data.migrate_skips import without_repeated_steps
from torchtitan.data.quotas import quotas_of
from torchtitan.data.remote.discovery import Listings, as_stored
from torchtitan.data.saved_position import (
    FORMAT_VERSION,
    SavedData,
    SavedMatch,
    joint_fingerprint,
    match_sources,
    position_to_json,
)
from torchtitan.data.schedule import MixturePosition, SampleSchedule, StepSamples
from torchtitan.data.source import ReadRequest, Source
from torchtitan.data.stream.loader import Peers, StreamLoader, StreamStep
from torchtitan.data.stream.source import StreamSource, skips_for
from torchtitan.data.tokens.corpus import SampleBatch
from torchtitan.layout.skipping import skipped_steps
from torchtitan.layout.timeline import Timeline
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer


class StepData(NamedTuple):
    samples: StepSamples
    batch: SampleBatch  # this rank's
    streamed: StreamStep


class MixtureDataset:
    """Each step is a `read`, which may run ahead on a thread, and then an `advance`, which moves the position."""

    def __init__(
        self,
        sources: list[Source],
        config: Config,
        tokenizer: Tokenizer,
        timeline: Timeline,
        listings: Listings,
        saved_tokenizer: Mapping[str, str] | None = None,
    ) -> None:
        """`saved_tokenizer` has the tokenizer's files in the checkpoint that the job resumes."""
        data = config.data
        assert config.debug.seed is not None
        self.sources, self.listings, self.marks_documents = sources, listings, data.document_masking
        self._config, self._tokenizer, self._seed = config, tokenizer, config.debug.seed
        self._saved_tokenizer = saved_tokenizer
        self._stored_listings = as_stored(listings)
        self._dropped: list[dict[str, Any]] = []
        self._is_restored = False
        self.streams = {source.index: source for source in sources if isinstance(source, StreamSource)}
        self.stream_loader: StreamLoader | None = None
        self.schedule = self._new_schedule(timeline)
        for source in sources:
            source.check_lengths(self.schedule.phases_reading(source.index, config.training.steps))
        self._start_afresh(step=0)
        # The settings that decide the order, of which a resume reports a change.
        self._order: dict[str, Any] = {"data.shuffle": data.shuffle, "data.shuffle_buffer": data.shuffle_buffer}
        if self.streams:
            self._order["data.stream_readers"] = data.stream_readers
        if data.shuffle:
            self._order["debug.seed"] = self._seed

    def _new_schedule(self, timeline: Timeline) -> SampleSchedule:
        counts_in_tokens = [source.counts_in_tokens for source in self.sources]
        return SampleSchedule(timeline, skipped_steps(self._config.data.skip_steps), counts_in_tokens)

    @property
    def description(self) -> str:
        if len(self.sources) == 1:
            return self.sources[0].description
        weights = self.schedule.timeline.at(self.position.step + 1).weights
        return "; ".join(f"{weights[each.index] / sum(weights):.1%} {each.description}" for each in self.sources)

    @property
    def fingerprint(self) -> str:
        """A digest of the sources' data. A saved position is valid only while it is the same.

        Until `restore`, it is the one that the resumed checkpoint knows. The next checkpoint gets that of a new run.
        """
        return joint_fingerprint(
            [source.fingerprint if self._is_restored else source.known_fingerprint for source in self.sources]
        )

    def end_position(self) -> MixturePosition:
        """Returns the position after the job's last step."""
        return self.schedule.after(self.position, max(self.position.step, self._config.training.steps))

    def check_lost_tokens(self, saved: SavedData | None) -> None:
        """Refuses a source that is new to the run and would lose more than `data.max_lost_fraction` allows."""
        new, schedule, start = self.sources, self.schedule, self.position
        if saved:
            entries = self.match(saved.state, saved.fingerprint).entries
            new = [source for source in self.sources if entries[source.index] is None]
            if not new:
                return
            schedule = self._new_schedule(schedule.timeline)
            start = replace(schedule.beginning, step=saved.state.get("step", 0))
            schedule.start_from(start)
        end = schedule.after(start, max(start.step, self._config.training.steps))
        for source in new:
            source.check_lost_tokens(self._config, schedule, end)

    def prepare(self) -> None:
        """Does the sources' slow work from the position to the job's last step, so that no step waits for it."""
        end = self.end_position()
        for source in self.sources:
            source.prepare(end)

    # Reading.

    def start(self, peers: Peers, traced: bool = False) -> None:
        """Starts the readers of streams, unless they are running. Call it on the main thread, before a `read`."""
        if self.stream_loader is None and self.streams:
            settings = self._config.training.dataloader
            self.stream_loader = StreamLoader(self.streams, self._tokenizer, settings, peers, traced)

    def read(self, own: range, starts: Sequence[int] = (0,)) -> StepData:
        """Reads the slots `own` of the next step. `starts` has the first slot of each data-parallel rank.

        With a stream, all ranks call it together, once for each step.
        """
        samples = self.schedule.next_step(self.position)
        request = ReadRequest(
            schedule=self.schedule,
            before=self.position,
            samples=samples,
            own=own,
            mark_documents=self.marks_documents,
            batch=SampleBatch.blank(len(own), samples.after.sample_len),
        )
        # Streams go first, since an error in another source may be this rank's alone and leave the others waiting.
        for index in self.streams:
            self.sources[index].read(request)
        streamed = StreamStep({}, {})
        if request.stream_reads:
            assert self.stream_loader is not None
            streamed = self.stream_loader.read(request.stream_reads, request.batch, self.marks_documents, starts)
        for index in sorted({*samples.sources[own.start : own.stop].tolist()} - self.streams.keys()):
            self.sources[index].read(request)
        return StepData(samples, request.batch, streamed)

    def advance(self, step: StepData) -> None:
        self._move_to(step.samples.after, step.streamed)

    def skip_to(self, step: int) -> None:
        """Moves on as if it had read up to that step, which only streams have to do."""
        for _, last in self.schedule.timeline.stretches(self.position.step, step):
            before, after = self.position, self.schedule.after(self.position, last)
            streamed = StreamStep({}, {})
            if self.stream_loader:
                reads = {
                    index: skips_for(
                        self.schedule,
                        index,
                        range(before.next_sample[index], after.next_sample[index]),
                        after.sample_len,
                    )
                    for index in self.streams
                }
                streamed = self.stream_loader.read(reads, SampleBatch.blank(0, after.sample_len), False)
            self._move_to(after, streamed)

    def _move_to(self, position: MixturePosition, streamed: StreamStep) -> None:
        self.position = position
        for index, moved in streamed.positions.items():
            self.streams[index].position = moved

    # Saving and restoring.

    def state(self) -> dict[str, Any]:
        """Returns the position as JSON values, in the form that `saved_position.py` describes."""
        state = {"format_version": FORMAT_VERSION, "order": self._order, **position_to_json(self.position)}
        for source, entry in zip(self.sources, state["sources"], strict=True):
            entry |= {"name": source.name, "fingerprint": source.fingerprint, "seed_index": source.seed_index}
            entry |= source.state(self.position)
            if steps := [step for step in self._resolved_steps.get(source.index, ()) if step > self.position.step]:
                entry["resolved_steps"] = sorted(steps)
            if source.contents:
                entry["contents"] = source.contents._asdict()
            if source.holds_conversations:
                entry["conversations"] = True
        if self._dropped:
            state["dropped"] = self._dropped
        if self.listings:
            state["listings"] = self._stored_listings
        if self.schedule.skipped_steps or self.schedule.omitted or self._has_skipped:
            state["unskipped"] = position_to_json(self.schedule.unskipped_at(self.position.step))
        return state

    def match(self, state: dict[str, Any], fingerprint: str | None = None) -> SavedMatch:
        """Finds each source in a saved position of any version. `fingerprint` is as in `restore`."""
        fingerprint = fingerprint or joint_fingerprint([source.known_fingerprint for source in self.sources])
        return match_sources(migrate_position(state, self.sources, fingerprint), self.sources)

    def match_unchanged(self, state: dict[str, Any], fingerprint: str | None = None) -> SavedMatch:
        """Returns the `match`, in which a source whose content has changed since counts as new."""
        match = self.match(state, fingerprint)
        for source, entry in zip(self.sources, match.entries, strict=True):
            if entry and have_changed(entry, source.contents):
                match.places[source.index] = None
        return match

    def migrate(self, state: dict[str, Any], match: SavedMatch, step: int | None = None) -> MigratedEntries:
        """Returns today's entry for each source whose saved one needs its data to be read. Any one rank may call it."""
        step = state.get("step", 0) if step is None else step
        return migrate_entries(
            state, match, step, self.sources, self.schedule, self._config, self._tokenizer, self._saved_tokenizer
        )

    def restore(
        self,
        state: dict[str, Any] | None,
        step: int | None = None,
        fingerprint: str | None = None,
        migrated: MigratedEntries | None = None,
    ) -> None:
        """Goes on after `step`, by default that of `state`. A source that `state` does not know starts afresh.

        `fingerprint` is that of the data which `state` is a position in, if it may have been other data.
        `migrated` is the result of `migrate`, if the caller has it already.
        """
        step = (state or {}).get("step", 0) if step is None else step
        match = self.match_unchanged(state, fingerprint) if state else None
        self._dropped = match.dropped if match else []
        self._is_restored = True
        if not state or not match or not any(match.entries):
            logger.info("The data starts from its beginning.")
            self._start_afresh(step)
            return
        entries = self._entries_to_restore(match, self.migrate(state, match, step) if migrated is None else migrated)
        self._start_at(match.position(step), match.unskipped_position(step), entries)
        self._warn_of_changes(state["order"])

    def _entries_to_restore(self, match: SavedMatch, migrated: MigratedEntries) -> list[dict[str, Any]]:
        """Returns what each source is restored from, and gives each the seed that it had or else an unused one."""
        used = {entry["seed_index"] for entry in match.entries if entry}
        unused = (index for index in itertools.count() if index not in used)
        entries: list[dict[str, Any]] = []
        for source, entry in zip(self.sources, match.entries, strict=True):
            if entry is None:
                logger.info(f"{source.name} is new to this run, and starts from its beginning.")
                source.seed_index = next(unused)
                entries.append({})
            else:
                source.seed_index = entry["seed_index"]
                entries.append({"window": match.state["window"]} | migrated.get(source.index, entry))
        return entries

    def _start_afresh(self, step: int) -> None:
        start = replace(self.schedule.beginning, step=step)
        self._start_at(start, start, [{}] * len(self.sources))

    def _start_at(
        self, position: MixturePosition, unskipped: MixturePosition, entries: Sequence[Mapping[str, Any]]
    ) -> None:
        self.position, self._has_skipped = position, position != unskipped
        skipped = {*itertools.chain(*self.schedule.skipped_steps)}
        self._resolved_steps = {
            index: steps
            for index, entry in enumerate(entries)
            if (steps := skipped & {*entry.get("resolved_steps", ())})
        }
        self.schedule.start_from(unskipped, without_repeated_steps(self._resolved_steps, self._config.data.skip_steps))
        # The tokens that plain text omits move the samples by which the other sources plan.
        for source in sorted(self.sources, key=lambda each: not each.counts_in_tokens):
            source.restore(entries[source.index], source_seed(self._seed, source.seed_index), self.schedule, position)
        self.stream_loader = None

    def _warn_of_changes(self, saved_order: Mapping[str, Any]) -> None:
        only_streams = len(self.streams) == len(self.sources)
        effect = "a stream finishes its epoch first" if only_streams else "some samples of this epoch may come twice"
        for key, before in saved_order.items():
            if (now := self._order.get(key, before)) != before:
                logger.warning(f"{key} was {before} and is now {now}: {effect}.")
        position, plan = self.position, self.schedule.timeline.at(self.position.step)
        if tuple(quotas_of(plan.weights)) != position.quotas:
            logger.warning("The weights of data.sources have changed. Each source goes on from where it was.")
        begun = [source.name for source in self.sources if source.corpus and position.next_sample[source.index]]
        if begun and plan.seq_len + 1 != position.sample_len:
            logger.warning(
                f"training.seq_len was {position.sample_len - 1}. What this epoch has left of {', '.join(begun)} is "
                "split into other samples. It has no token twice."
            )
