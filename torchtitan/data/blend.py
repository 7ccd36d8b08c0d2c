"""A job's sources as one sequence of samples, and the position in it. Nothing here waits for another rank."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchtitan.config.schema import Config
from torchtitan.data.itinerary import Draw, Itinerary, Position, runs
from torchtitan.data.names import source_names, training_sources
from torchtitan.data.samples import Samples
from torchtitan.data.saved_position import FORMAT_VERSION, as_saved, from_saved, joint_fingerprint, matches
from torchtitan.data.sources import open_source
from torchtitan.data.streaming.lanes import Lanes, LaneSample
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.corpus import Windows
from torchtitan.errors import InputError
from torchtitan.layout.skipping import skipped_steps
from torchtitan.layout.timeline import Timeline
from torchtitan.runtime.log import logger
from torchtitan.runtime.place import Place
from torchtitan.runtime.seeds import derive_seed
from torchtitan.tokenizer.loading import Tokenizer


@dataclass
class OpenSource:
    name: str
    samples: Samples | Stream
    seed_index: int  # its place in the list when it joined the run, which decides its order of samples


class Streamed(NamedTuple):
    slot: int  # in the step
    stream: Stream
    lane: int
    sample: LaneSample


class StepSamples(NamedTuple):
    draw: Draw
    windows: Windows  # this rank's; those from streams are still blank
    owners: np.ndarray  # for each sample of the step, the rank that reads its lane, or -1
    streamed: list[Streamed]  # from this rank's lanes, for whichever ranks train on them


class Blend:
    def __init__(self, sources: Sequence[OpenSource], config: Config, timeline: Timeline, rank: int) -> None:
        data, self._rank = config.data, rank
        assert config.debug.seed is not None
        self.sources, self.masking, self._seed = sources, data.document_masking, config.debug.seed
        self.streams = {source.name: source.samples for source in sources if isinstance(source.samples, Stream)}
        self._skipped = skipped_steps(data.skip_steps)
        windowed = [not isinstance(source.samples, Stream) and bool(source.samples.size) for source in sources]
        self.itinerary = Itinerary(timeline, self._skipped, windowed)
        self.position, self._has_skipped = self.itinerary.beginning, False
        self._order: dict[str, Any] = {"data.shuffle": data.shuffle, "data.shuffle_buffer": data.shuffle_buffer}
        if data.shuffle:
            self._order["debug.seed"] = self._seed
        for index, source in enumerate(sources):  # a source that is too short for a later phase is refused now
            for length in {plan.seq_len for plan in timeline.phases if plan.weights[index]}:
                if not isinstance(source.samples, Stream):
                    self.indexed(index, length + 1)

    @property
    def description(self) -> str:
        if len(self.sources) == 1:
            return self.sources[0].samples.description
        weights = self.itinerary.timeline.at(self.position.step + 1).weights
        pairs = zip(weights, self.sources, strict=True)
        return "; ".join(f"{weight / sum(weights):.1%} {source.samples.description}" for weight, source in pairs)

    @property
    def fingerprint(self) -> str:
        return joint_fingerprint([source.samples.fingerprint for source in self.sources])

    def indexed(self, index: int, window: int) -> Samples:
        """The samples of that length of a source that is no stream."""
        source = self.sources[index]
        assert not isinstance(source.samples, Stream)
        return source.samples.resized(window, _own_seed(self._seed, source.seed_index))

    def read(self, own: range) -> StepSamples:
        """The next step, of whose samples this rank trains on `own`. The position moves in `advance`."""
        draw = self.itinerary.draw(self.position)
        window = draw.after.window
        windows, owners, streamed = Windows.blank(len(own), window), np.full(len(draw.sources), -1), []
        for index in np.unique(draw.sources).tolist():
            slots = np.flatnonzero(draw.sources == index)
            if isinstance(stream := self.sources[index].samples, Stream):
                (samples,) = runs(draw.indices[slots])
                owners[slots] = stream.owners(samples)
                for at in np.flatnonzero(owners[slots] == self._rank).tolist():
                    streamed.append(Streamed(int(slots[at]), stream, *stream.take(samples[at])))
                continue
            slots = slots[slice(*slots.searchsorted([own.start, own.stop]).tolist())]
            for samples in runs(draw.indices[slots]):
                part = self.indexed(index, window).read(samples, self.masking)
                rows, slots = slots[: len(samples)] - own.start, slots[len(samples) :]
                if len(samples) == len(own):
                    windows = part
                else:
                    windows.tokens[rows], windows.opens[rows] = part
        return StepSamples(draw, windows, owners, sorted(streamed, key=lambda item: item.slot))

    def advance(self, step: StepSamples) -> None:
        self.position = step.draw.after
        for item in step.streamed:
            item.stream.positions[item.lane] = item.sample.after

    def epochs(self, index: int) -> float | None:
        """Of a source that is no stream, unless it is endless."""
        samples, position = self.sources[index].samples, self.position
        assert not isinstance(samples, Stream)
        return position.taken[index] / max(1, samples.size // position.window) if samples.size else None

    def state(self, lanes: dict[str, list[Any]]) -> dict[str, Any]:
        """`lanes` has the positions of each stream's lanes, from all ranks."""
        state = {"format_version": FORMAT_VERSION, "order": self._order, **as_saved(self.position)}
        for source, saved in zip(self.sources, state["sources"], strict=True):
            saved |= {"name": source.name, "fingerprint": source.samples.fingerprint, "seed_index": source.seed_index}
            saved |= {"lanes": lanes[source.name]} if source.name in lanes else {}
        if self._skipped or self._has_skipped:
            state["unskipped"] = as_saved(self.itinerary.unskipped_at(self.position.step))
        return state

    def restore(self, state: dict[str, Any] | None, step: int | None = None, fingerprint: str | None = None) -> None:
        """Goes on after `step`, by default its own. A source that `state` does not know starts from its beginning.

        `fingerprint` is that of the data which `state` is a position in, if it may have been other data.
        """
        step = (state or {}).get("step", 0) if step is None else step
        named = [(source.name, source.samples.fingerprint) for source in self.sources]
        found = matches(state, named, fingerprint or self.fingerprint) if state else []
        if state is None or all(place is None for place in found):
            logger.info("The data starts from its beginning.")
            self._stand_at(start := replace(self.itinerary.beginning, step=step), start)
            return
        known = {state["sources"][place].get("seed_index", place) for place in found if place is not None}
        unused = (index for index in itertools.count() if index not in known)
        for source, place in zip(self.sources, found, strict=True):
            if place is None:
                source.seed_index = next(unused)
                logger.info(f"{source.name} is new to this run, and starts from its beginning.")
                continue
            source.seed_index = state["sources"][place].get("seed_index", place)
            if isinstance(source.samples, Stream):
                source.samples.restore(state["sources"][place]["lanes"])
        self._stand_at(*(from_saved(saved, found, step) for saved in (state, state.get("unskipped", state))))
        self._warn_of_changes(state)

    def _stand_at(self, position: Position, unskipped: Position) -> None:
        self.position, self._has_skipped = position, position != unskipped
        self.itinerary.start_from(unskipped)

    def _warn_of_changes(self, state: dict[str, Any]) -> None:
        for key, before in state["order"].items():
            if (now := self._order.get(key, before)) != before:
                logger.warning(f"{key} was {before} and is now {now}: some samples of this epoch may come twice.")
        position = self.position
        planned = self.itinerary.entering(position, self.itinerary.timeline.at(position.step))
        if planned.quotas != position.quotas:
            logger.warning("The weights of data.sources have changed. Each source goes on from where it was.")
        for source, before, now in zip(self.sources, position.taken, planned.taken, strict=True):
            if before != now:
                logger.warning(
                    f"training.seq_len was {position.window - 1}, so {source.name} is split into other windows. It "
                    "goes on after as many tokens as before; if it is shuffled, some of this epoch's will come twice."
                )


def _own_seed(seed: int, index: int) -> int:
    return derive_seed(seed, "source", index) if index else seed


def open_blend(config: Config, tokenizer: Tokenizer, vocab_size: int, timeline: Timeline, place: Place) -> Blend:
    data, seed, sources = config.data, config.debug.seed, list[OpenSource]()
    assert seed is not None
    for index, (spec, name) in enumerate(zip(training_sources(config), source_names(config), strict=True)):
        plan = next((plan for plan in timeline.phases if plan.weights[index]), timeline.phases[0])
        window, lanes = plan.seq_len + 1, plan.global_batch_size
        opened = open_source(spec, data, tokenizer, vocab_size, window, _own_seed(seed, index), lanes)
        if isinstance(opened, Lanes):
            if config.phases or data.skip_steps:
                raise InputError(f"{'phases' if config.phases else 'data.skip_steps'} cannot stream {name}.")
            stream = Stream(name, opened, config.training.dataloader, place.rank, place.ranks)
            sources.append(OpenSource(name, stream, index))
        else:
            sources.append(OpenSource(name, opened, index))
    return Blend(sources, config, timeline, place.rank)
