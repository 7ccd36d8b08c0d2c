"""A job's sources as one sequence of samples, and the position in it. Only a stream waits for other ranks."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchtitan.config.schema import Config
from torchtitan.data.chat.source import ConversationSource
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.contents import Contents, have_changed
from torchtitan.data.indexed.epochs import LengthPhase
from torchtitan.data.indexed.exclusion import samples_of
from torchtitan.data.indexed.source import Samples, SyntheticSource, TokenSource
from torchtitan.data.migrate import IN_PIECES, open_as_begun
from torchtitan.data.opening import has_text_files, open_chat, open_data
from torchtitan.data.quotas import quotas_of
from torchtitan.data.remote.discovery import Listings, as_stored
from torchtitan.data.saved_position import (
    FORMAT_VERSION,
    SavedData,
    as_saved,
    dropped_from,
    from_saved,
    joint_fingerprint,
    matches,
    reshuffles,
    with_returning,
)
from torchtitan.data.schedule import MixturePosition, SampleSchedule, StepSamples, consecutive_runs
from torchtitan.data.spec import SourceSpec, source_names, training_sources
from torchtitan.data.stream.loader import Peers, SkipThenRead, StreamLoader, StreamStep
from torchtitan.data.stream.migrate import Version1Shards, migrate_stream
from torchtitan.data.stream.stream import Stream, stream_fingerprint
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.errors import InputError
from torchtitan.layout.skipping import skipped_steps
from torchtitan.layout.timeline import Timeline
from torchtitan.log import logger
from torchtitan.runtime.seeds import derive_seed
from torchtitan.tokenizer.base import Tokenizer


@dataclass
class OpenSource:
    name: str
    samples: Samples | Stream
    seed_index: int  # its place in the list when it joined the run, which decides its order of samples
    contents: Contents | None = None  # of its local files, once the job has looked at them
    version_1: Version1Shards | None = None

    @property
    def corpus(self) -> Corpus | None:
        return self.samples.corpus if isinstance(self.samples, TokenSource | ConversationSource) else None


class StepData(NamedTuple):
    draw: StepSamples
    windows: Windows  # this rank's
    streamed: StreamStep


class MixtureDataset:
    def __init__(
        self, sources: list[OpenSource], config: Config, tokenizer: Tokenizer, timeline: Timeline, listings: Listings
    ) -> None:
        data = config.data
        assert config.debug.seed is not None
        self.sources, self.masking, self._seed = sources, data.document_masking, config.debug.seed
        self.listings, self._config, self._tokenizer = listings, config, tokenizer
        self._stored_listings = as_stored(listings)
        self.supply: StreamLoader | None = None
        self._timeline = timeline
        self._skipped = skipped_steps(data.skip_steps)
        self._windowed = [isinstance(source.samples, TokenSource) for source in sources]
        self._dropped = list[dict[str, Any]]()
        self._choose_order(reshuffled=False)
        self._order: dict[str, Any] = {"data.shuffle": data.shuffle, "data.shuffle_buffer": data.shuffle_buffer}
        if self.streams:
            self._order["data.stream_readers"] = data.stream_readers
        if data.shuffle:
            self._order["debug.seed"] = self._seed
        for plan, _ in timeline.stretches(0, config.training.steps):
            for source, weight in zip(sources, plan.weights, strict=True):
                if weight and isinstance(source.samples, TokenSource) and source.samples.size <= plan.seq_len:
                    raise InputError(
                        f"{source.name} has {source.samples.size} tokens, but one sample of {plan.origin} needs "
                        f"{plan.seq_len + 1}. Add text, lower that seq_len, or give the source a weight of 0 there."
                    )
                if weight and isinstance(source.samples, ConversationSource):
                    source.samples.resized(plan.seq_len + 1, 0)  # packed now, so that no step waits for it
        self._stand_at(self.schedule.beginning, self.schedule.beginning, [{}] * len(sources))

    def _choose_order(self, reshuffled: bool) -> None:
        windowed = [source.corpus is not None for source in self.sources] if reshuffled else self._windowed
        self.schedule = SampleSchedule(self._timeline, self._skipped, windowed, reshuffled)

    @property
    def streams(self) -> dict[int, Stream]:
        return {i: source.samples for i, source in enumerate(self.sources) if isinstance(source.samples, Stream)}

    @property
    def conversations(self) -> list[int]:
        """The sources that hold them."""
        opened = enumerate(source.samples for source in self.sources)
        return [
            i for i, each in opened if isinstance(each, ConversationSource) or (isinstance(each, Stream) and each.chat)
        ]

    @property
    def masked(self) -> list[int]:
        """The sources of which the loss may leave tokens out."""
        with_files = [i for i, source in enumerate(self.sources) if source.corpus and source.corpus.has_loss_masks]
        return sorted([*self.conversations, *with_files])

    @property
    def description(self) -> str:
        if len(self.sources) == 1:
            return self.sources[0].samples.description
        weights = self.schedule.timeline.at(self.position.step + 1).weights
        pairs = zip(weights, self.sources, strict=True)
        return "; ".join(f"{weight / sum(weights):.1%} {source.samples.description}" for weight, source in pairs)

    @property
    def fingerprint(self) -> str:
        return joint_fingerprint([source.samples.fingerprint for source in self.sources])

    def check_losses(self, saved: SavedData | None) -> None:
        """Refuses cached conversations that are new to the run and lose too much. A stream checks itself."""
        known = [each.get("fingerprint") for each in saved.state.get("sources", [])] if saved else []
        plans = [plan for plan, _ in self.schedule.timeline.stretches(0, self._config.training.steps)]
        for index, source in enumerate(self.sources):
            if isinstance(source.samples, ConversationSource) and source.samples.fingerprint not in known:
                windows = [plan.seq_len + 1 for plan in plans if plan.weights[index]]
                source.samples.check_losses(self._config.data.max_lost_fraction, windows)

    def pack_ahead(self) -> None:
        """Packs cached conversations for each change of length from the position to the job's last step."""
        end = self.schedule.after(self.position, max(self.position.step, self._config.training.steps))
        for source, taken in zip(self.sources, end.taken, strict=True):
            if isinstance(source.samples, ConversationSource):
                source.samples.pack_up_to(taken, end.window)

    def lost_tokens(self, index: int) -> int:
        """Returns those that a stream has lost so far, or that another source loses in its present epoch."""
        samples, at = self.sources[index].samples, self.position
        if isinstance(samples, TokenSource):
            return samples.order(at.window).lost(at.offset(index)) + at.passed[index]
        if isinstance(samples, ConversationSource):
            return samples.lost_tokens(at.taken[index], at.window)
        return samples.position.lost if isinstance(samples, Stream) else 0

    def indexed(self, index: int, position: MixturePosition) -> Samples:
        """Returns the samples of a source that is no stream, as they are numbered at that position."""
        source = self.sources[index]
        assert not isinstance(source.samples, Stream)
        return source.samples.resized(position.window, _own_seed(self._seed, source.seed_index), position.shifts[index])

    def start(self, peers: Peers, traced: bool = False) -> None:
        """Before a `read`, on the main thread. It starts the readers of streams, unless they are running."""
        if self.supply is None and (streams := self.streams):
            self.supply = StreamLoader(streams, self._tokenizer, self._config.training.dataloader, peers, traced)

    def read(self, own: range) -> StepData:
        """The next step, of whose samples this rank trains on `own`. The position moves in `advance`.

        With a stream, all ranks call it together, and once for each step.
        """
        draw, streams = self.schedule.draw(self.position), self.streams
        window = draw.after.window
        windows, streamed = Windows.blank(len(own), window), StreamStep({}, {})
        # First, since an error in another source may be this rank's alone, and would leave the others waiting.
        if legs := {index: each for index in streams if (each := self._legs(draw, index))}:
            assert self.supply is not None
            if packed := [index for index in self.conversations if index in legs]:
                windows.pad(np.isin(draw.sources[own.start : own.stop], packed))
            streamed = self.supply.read(legs, windows, self.masking)
        for index in sorted({*draw.sources[own.start : own.stop].tolist()} - streams.keys()):
            slots = own.start + np.flatnonzero(draw.sources[own.start : own.stop] == index)
            for samples in consecutive_runs(draw.indices[slots]):
                part = self.indexed(index, draw.after).read(samples, self.masking)
                rows, slots = slots[: len(samples)] - own.start, slots[len(samples) :]
                if len(samples) == len(own):
                    windows = part
                else:
                    windows.tokens[rows], windows.opens[rows], windows.masked[rows] = part
        return StepData(draw, windows, streamed)

    def _legs(self, draw: StepSamples, index: int) -> list[SkipThenRead]:
        at, end, legs = self.position.taken[index], draw.after.taken[index], list[SkipThenRead]()
        if at == end:
            return legs
        slots = np.flatnonzero(draw.sources == index)
        for samples in [*consecutive_runs(draw.indices[slots]), range(end, end)]:
            legs += self._passing(index, range(at, samples.start), draw.after.window)
            if samples:
                legs.append(SkipThenRead(range(samples.start, samples.start), 0, slots[: len(samples)]))
            at, slots = samples.stop, slots[len(samples) :]
        return legs

    def _passing(self, index: int, samples: range, window: int) -> list[SkipThenRead]:
        parts = self.schedule.by_length(index, samples, window)
        return [SkipThenRead(passed, len(passed) * length, np.arange(0)) for passed, length in parts]

    def advance(self, step: StepData) -> None:
        self._move_to(step.draw.after, step.streamed)

    def pass_to(self, step: int) -> None:
        """As if it had read up to that step. Only a stream has to."""
        for _, last in self.schedule.timeline.stretches(self.position.step, step):
            before, after, legs = self.position, self.schedule.after(self.position, last), {}
            for index in self.streams:
                legs[index] = self._passing(index, range(before.taken[index], after.taken[index]), after.window)
            none = Windows.blank(0, after.window)
            self._move_to(after, self.supply.read(legs, none, False) if self.supply else StreamStep({}, {}))

    def _move_to(self, position: MixturePosition, streamed: StreamStep) -> None:
        self.position, streams = position, self.streams
        for index, moved in streamed.positions.items():
            streams[index].position = moved

    def epochs(self, index: int, position: MixturePosition | None = None) -> float | None:
        """Those completed so far or at `position`, or None for an endless source."""
        samples, position = self.sources[index].samples, position or self.position
        if isinstance(samples, Stream):
            return samples.epochs
        if isinstance(samples, ConversationSource):
            return samples.epochs(position.taken[index], position.window)
        return (
            samples.order(position.window).epochs(position.offset(index)) if isinstance(samples, TokenSource) else None
        )

    def epoch_state(self, index: int, position: MixturePosition) -> dict[str, Any]:
        """Returns what a checkpoint must know of a source's epoch at that position, besides the counts."""
        samples = self.sources[index].samples
        if isinstance(samples, ConversationSource):
            return samples.state(position.taken[index], position.window)
        return samples.state(position.offset(index), position.window) if isinstance(samples, TokenSource) else {}

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format_version": FORMAT_VERSION, "order": self._order}
        state |= as_saved(self.position)
        for index, (source, saved) in enumerate(zip(self.sources, state["sources"], strict=True)):
            saved |= {"name": source.name, "fingerprint": source.samples.fingerprint, "seed_index": source.seed_index}
            saved |= source.samples.state() if isinstance(source.samples, Stream) else {}
            saved |= self.epoch_state(index, self.position)
            saved |= {"contents": source.contents._asdict()} if source.contents else {}
        for index in self.conversations:
            state["sources"][index]["conversations"] = True
        if self.schedule.reshuffles:
            state["reshuffles"] = True
        if self._dropped:
            state["dropped"] = self._dropped
        if self.listings:
            state["listings"] = self._stored_listings
        if self._skipped or self._has_skipped:
            state["unskipped"] = as_saved(self.schedule.unskipped_at(self.position.step))
        return state

    def restore(self, state: dict[str, Any] | None, step: int | None = None, fingerprint: str | None = None) -> None:
        """Goes on after `step`, by default its own. A source that `state` does not know starts from its beginning.

        `fingerprint` is that of the data which `state` is a position in, if it may have been other data.
        """
        step = (state or {}).get("step", 0) if step is None else step
        named = [(source.name, source.samples.fingerprint) for source in self.sources]
        state = state and with_returning(state, named, self._windowed, fingerprint or self.fingerprint)
        found = matches(state, named, fingerprint or self.fingerprint) if state else []
        self._dropped = dropped_from(state, found, [name for name, _ in named]) if state else []
        for index, place in enumerate(found):
            if state and place is not None and have_changed(state["sources"][place], self.sources[index].contents):
                found[index] = None
        if state is None or all(place is None for place in found):
            logger.info("The data starts from its beginning.")
            for source in self.sources:
                self._restore_stream(source, {})
            self._choose_order(reshuffled=False)
            self._stand_at(start := replace(self.schedule.beginning, step=step), start, [{}] * len(self.sources))
            return
        known = {state["sources"][place].get("seed_index", place) for place in found if place is not None}
        unused = (index for index in itertools.count() if index not in known)
        for source, place in zip(self.sources, found, strict=True):
            if place is None:
                source.seed_index = next(unused)
                logger.info(f"{source.name} is new to this run, and starts from its beginning.")
                self._restore_stream(source, {})
                continue
            source.seed_index = state["sources"][place].get("seed_index", place)
            self._restore_stream(source, {"order": state["order"]} | state["sources"][place])
        position, unskipped = (from_saved(saved, found, step) for saved in (state, state.get("unskipped", state)))
        # The entries of data.skip_steps name samples in the order that the run had, through all of its phases.
        same_length = self._timeline.at(step).seq_len + 1 == position.window
        has_entries = bool(self._skipped and same_length and self.schedule.changes_after(position))
        self._choose_order(reshuffles(state) and has_entries)
        rows: list[dict[str, Any]] = [
            {} if place is None else {"window": position.window} | state["sources"][place] for place in found
        ]
        self._stand_at(position, unskipped, rows)
        self._warn_of_changes(state)

    def reshuffle_each_length(self) -> None:
        """From here on, it gives the samples that a run with a position of version 3 or earlier was given."""
        unskipped = self.schedule.unskipped_at(self.position.step)
        self._choose_order(reshuffled=True)
        self._stand_at(self.position, unskipped, [{}] * len(self.sources))

    def _restore_stream(self, source: OpenSource, saved: dict[str, Any]) -> None:
        if isinstance(source.samples, ConversationSource):
            source.samples.restore(saved)
        if not isinstance(old := source.samples, Stream):
            return
        data, seed, self.supply = self._config.data, _own_seed(self._seed, source.seed_index), None
        position = migrate_stream(old.name, {"seed_index": source.seed_index} | saved, old.text, source.version_1)
        fingerprint = stream_fingerprint(old.text, self._tokenizer, old.chat)
        source.samples = Stream(old.name, fingerprint, old.text, data, seed, position, old.chat)

    def _stand_at(
        self, position: MixturePosition, unskipped: MixturePosition, saved: Sequence[Mapping[str, Any]]
    ) -> None:
        """`saved` has each source's entry in the checkpoint."""
        self.position, self._has_skipped, schedule = position, position != unskipped, self.schedule
        schedule.start_from(unskipped)
        entries = [position, *schedule.entries_after(position)] if self.conversations else []
        for index, (source, row) in enumerate(zip(self.sources, saved, strict=True)):
            if isinstance(source.samples, TokenSource):
                stretches = None if schedule.reshuffles else schedule.stretches(index)
                source.samples.plan(stretches, row, position.offset(index), _own_seed(self._seed, source.seed_index))
            elif isinstance(source.samples, ConversationSource):
                stretches = None if schedule.reshuffles else [LengthPhase(at.window, at.taken[index]) for at in entries]
                source.samples.plan(stretches, row, _own_seed(self._seed, source.seed_index))

    def _warn_of_changes(self, state: dict[str, Any]) -> None:
        exact = all(isinstance(source.samples, Stream) for source in self.sources)
        effect = "a stream finishes its epoch first" if exact else "some samples of this epoch may come twice"
        for key, before in state["order"].items():
            if (now := self._order.get(key, before)) != before:
                logger.warning(f"{key} was {before} and is now {now}: {effect}.")
        position, plan = self.position, self._timeline.at(self.position.step)
        if tuple(quotas_of(plan.weights)) != position.quotas:
            logger.warning("The weights of data.sources have changed. Each source goes on from where it was.")
        begun = [source for source, taken in zip(self.sources, position.taken, strict=True) if taken and source.corpus]
        if begun and plan.seq_len + 1 != position.window:
            logger.warning(
                f"training.seq_len was {position.window - 1}. What this epoch has left of "
                f"{', '.join(source.name for source in begun)} is split into other windows. It has no token twice."
            )
        if self.schedule.reshuffles and self._config.data.shuffle and any(source.corpus for source in self.sources):
            logger.warning(
                "This run was begun by an earlier release, in whose order data.skip_steps names samples. So it keeps "
                "that order, in which a new seq_len repeats some tokens of an epoch. If the run is past all of those "
                "steps, remove data.skip_steps: they stay skipped, and no token comes twice."
            )


def _identify(source: OpenSource) -> tuple[str, Corpus | ShardedText | None]:
    return source.samples.fingerprint, source.samples.text if isinstance(source.samples, Stream) else source.corpus


def _own_seed(seed: int, index: int) -> int:
    return derive_seed(seed, "source", index) if index else seed


def open_mixture(
    config: Config,
    tokenizer: Tokenizer,
    vocab_size: int,
    timeline: Timeline,
    listings: Listings | None = None,
    saved: SavedData | None = None,
) -> MixtureDataset:
    """`saved` is the position that it will be restored to, which decides how a stream's files are divided."""
    data, seed, listings = config.data, config.debug.seed, dict(listings or {})
    assert seed is not None
    specs, names = [spec.listed(listings) for spec in training_sources(config)], source_names(config)

    def open_source(index: int, version_1: bool) -> OpenSource:
        spec = replace(specs[index], in_pieces=True) if version_1 else specs[index]
        return open_as_begun(spec, data, saved, listings, lambda each: open_spec(index, each, version_1), _identify)

    def open_spec(index: int, spec: SourceSpec, version_1: bool) -> OpenSource:
        own_seed = _own_seed(seed, index)
        window = 1 + next((plan for plan in timeline.phases if plan.weights[index]), timeline.phases[0]).seq_len
        if spec.name == "synthetic":
            return OpenSource(names[index], SyntheticSource(window, vocab_size, own_seed), index)
        # A resume would fetch the start of the first file only to check it again.
        listed = saved.state.get("listings", {}).get(spec.address) if saved and spec.is_remote else None
        resumed = listed and listed == spec.listing
        opened = open_data(spec, data, tokenizer, vocab_size, probe=False)
        if isinstance(opened, ShardedText):
            is_known = resumed and saved and saved.is_plain_text(names[index])
            chat = None if is_known else open_chat(spec, opened, data, tokenizer)
            old = Version1Shards.of(spec, opened) if version_1 else None
            fingerprint = stream_fingerprint(opened._replace(identity=old.identity) if old else opened, tokenizer, chat)
            return OpenSource(
                names[index], Stream(names[index], fingerprint, opened, data, own_seed, chat=chat), index, version_1=old
            )
        return OpenSource(names[index], samples_of(opened, window, own_seed if data.shuffle else None), index)

    old = [bool(saved and saved.may_have_lanes(name)) for name in names]
    sources = [*map(open_source, itertools.count(), old)]
    if saved and any(old):  # only its fingerprint tells whether a source is one of those
        found = matches(saved.state, [(each.name, each.samples.fingerprint) for each in sources], saved.fingerprint)
        for index, place in enumerate(found):
            has_lanes = place is not None and "lanes" in saved.state["sources"][place]
            if old[index] and not has_lanes and isinstance(sources[index].samples, Stream):
                sources[index] = open_source(index, version_1=False)
            elif has_lanes and isinstance(stream := sources[index].samples, Stream) and has_text_files(stream.text):
                listings[specs[index].pieces_key] = IN_PIECES
    return MixtureDataset(sources, config, tokenizer, timeline, listings)
