"""A job's sources as one sequence of samples, and the position in it. Nothing here waits for another rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchtitan.config.schema import Config
from torchtitan.data.mixture import next_sources, quotas_of
from torchtitan.data.names import training_sources
from torchtitan.data.samples import Samples
from torchtitan.data.sources import open_source
from torchtitan.data.streaming.lanes import Lanes, LaneSample
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.cache import digest_of
from torchtitan.data.tokens.corpus import Windows
from torchtitan.errors import InputError
from torchtitan.runtime.log import logger
from torchtitan.runtime.place import Place
from torchtitan.runtime.seeds import derive_seed
from torchtitan.tokenizer.loading import Tokenizer

FORMAT_VERSION = 1


@dataclass
class OpenSource:
    name: str
    samples: Samples | Stream
    quota: int
    taken: int = 0  # the index of its next sample
    drawn: int = 0  # as `taken`, but since the weights last changed
    tokens: int = 0


class Streamed(NamedTuple):
    slot: int  # in the step
    stream: Stream
    lane: int
    sample: LaneSample


class StepSamples(NamedTuple):
    counts: list[int]  # of samples, by source
    windows: Windows  # this rank's; those from streams are still blank
    owners: np.ndarray  # for each sample of the step, the rank that reads its lane, or -1
    streamed: list[Streamed]  # from this rank's lanes, for whichever ranks train on them


class Blend:
    def __init__(
        self, sources: Sequence[OpenSource], window: int, masking: bool, order: dict[str, Any], rank: int
    ) -> None:
        """`order` has the settings that decide the order of samples, by their keys."""
        self.sources, self.masking = sources, masking
        self.streams = {source.name: source.samples for source in sources if isinstance(source.samples, Stream)}
        self._window, self._order, self._rank = window, order, rank

    @property
    def description(self) -> str:
        if len(self.sources) == 1:
            return self.sources[0].samples.description
        total = sum(source.quota for source in self.sources)
        return "; ".join(f"{source.quota / total:.1%} {source.samples.description}" for source in self.sources)

    @property
    def fingerprint(self) -> str:
        each = [source.samples.fingerprint for source in self.sources]
        return each[0] if len(each) == 1 else digest_of(*each)

    def read(self, size: int, own: range) -> StepSamples:
        """The next step of `size` samples, of which this rank trains on `own`. The position moves in `advance`."""
        order = next_sources([source.quota for source in self.sources], [source.drawn for source in self.sources], size)
        windows, owners, streamed, counts = Windows.blank(len(own), self._window), np.full(size, -1), [], []
        for index, source in enumerate(self.sources):
            slots = np.flatnonzero(order == index)
            counts.append(len(slots))
            samples = range(source.taken, source.taken + len(slots))
            if isinstance(stream := source.samples, Stream):
                owners[slots] = stream.owners(samples)
                for at in np.flatnonzero(owners[slots] == self._rank).tolist():
                    streamed.append(Streamed(int(slots[at]), stream, *stream.take(samples[at])))
                continue
            low, high = slots.searchsorted([own.start, own.stop]).tolist()
            part = stream.read(samples[low:high], self.masking)
            if high - low == len(own):
                windows = part
            else:
                rows = slots[low:high] - own.start
                windows.tokens[rows], windows.opens[rows] = part
        return StepSamples(counts, windows, owners, sorted(streamed, key=lambda item: item.slot))

    def advance(self, step: StepSamples) -> None:
        for source, count in zip(self.sources, step.counts, strict=True):
            source.taken += count
            source.drawn += count
            source.tokens += count * (self._window - 1)
        for item in step.streamed:
            item.stream.positions[item.lane] = item.sample.after

    def state(self, lanes: dict[str, list[Any]]) -> dict[str, Any]:
        """`lanes` has the positions of each stream's lanes, from all ranks."""
        sources = [
            {"quota": source.quota, "taken": source.taken, "drawn": source.drawn, "tokens": source.tokens}
            | ({"lanes": lanes[source.name]} if source.name in lanes else {})
            for source in self.sources
        ]
        return {"format_version": FORMAT_VERSION, "window": self._window, "order": self._order, "sources": sources}

    def restore(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION or len(state["sources"]) != len(self.sources):
            raise InputError(
                "The checkpoint's position in the data is of another version or other sources. Add "
                '"dataloader" to checkpoint.exclude_from_loading to start the data afresh.'
            )
        for key, before in state["order"].items():
            if (now := self._order.get(key, before)) != before:
                logger.warning(f"{key} was {before} and is now {now}: some samples of this epoch may come twice.")
        reweighted = [saved["quota"] for saved in state["sources"]] != [source.quota for source in self.sources]
        if reweighted:
            logger.warning("The weights of data.sources have changed. Each source goes on from where it was.")
        for source, saved in zip(self.sources, state["sources"], strict=True):
            source.taken, source.tokens = saved["taken"], saved["tokens"]
            source.drawn = 0 if reweighted else saved["drawn"]
            if isinstance(source.samples, Stream):
                source.samples.restore(saved["lanes"])
            elif state["window"] != self._window and source.samples.per_epoch:
                source.taken = -(-source.taken * state["window"] // self._window)
                logger.warning(
                    f"training.seq_len was {state['window'] - 1}, so {source.name} is split into other windows. It "
                    "goes on after as many tokens as before; if it is shuffled, some of this epoch's will come twice."
                )


def open_blend(config: Config, tokenizer: Tokenizer, vocab_size: int, lanes: int, place: Place) -> Blend:
    """A new stream gets `lanes` lanes."""
    data, seed, window = config.data, config.debug.seed, config.training.seq_len + 1
    assert seed is not None
    specs, sources = training_sources(config), list[OpenSource]()
    for index, (spec, quota) in enumerate(zip(specs, quotas_of([each.weight for each in specs]), strict=True)):
        name = spec.label if all(spec.label != source.name for source in sources) else f"{spec.label}#{index}"
        own_seed = derive_seed(seed, "source", index) if index else seed
        opened = open_source(spec, data, tokenizer, vocab_size, window, own_seed, lanes)
        if isinstance(opened, Lanes):
            sources.append(
                OpenSource(name, Stream(name, opened, config.training.dataloader, place.rank, place.ranks), quota)
            )
        else:
            sources.append(OpenSource(name, opened, quota))
    order = {"data.shuffle": data.shuffle, "data.shuffle_buffer": data.shuffle_buffer}
    return Blend(
        sources, window, data.document_masking, order | ({"debug.seed": seed} if data.shuffle else {}), place.rank
    )
