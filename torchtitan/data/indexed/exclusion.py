"""A source of plain text with excluded files: held-out ones, in which a resumed run's position still counts.

Such files keep their place in the order, so that every other token does too, and are never read.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchtitan.data.files.selection import AllHeldOutError
from torchtitan.data.indexed.epochs import (
    CorpusOrder,
    Epoch,
    LengthPhase,
    Pool,
    PoolLayout,
    PoolSlice,
    TokenOrder,
    resumed_epoch,
)
from torchtitan.data.indexed.shuffle import samples_for
from torchtitan.data.indexed.source import TokenSource
from torchtitan.data.schedule import MixturePosition
from torchtitan.data.tokens.corpus import Corpus


class _FilteredEpoch:
    """An epoch's order without the sequences that have an excluded token. It keeps a few numbers for each of those."""

    def __init__(self, corpus: Corpus, epoch: Epoch, seed: int | None) -> None:
        self.order = TokenOrder([epoch])
        layout = PoolLayout(epoch.pools, epoch.number, seed)

        @functools.cache
        def excluded_places(pool: int) -> np.ndarray:
            """Returns where the pool's excluded sequences come in its shuffled order."""
            count = epoch.pools[pool].sequences
            sequences = (layout.sequences_with(pool, tokens) for tokens in corpus.excluded)
            samples = [samples_for(each, epoch.number, count, layout.seed_of(pool)) for each in sequences]
            return np.unique(np.concatenate(samples)) - epoch.number * count

        gaps, offset = [np.zeros((2, 0), np.int64)], 0
        for part in epoch.slices:
            sample_len, places = epoch.pools[part.pool].sample_len, excluded_places(part.pool)
            own = np.stack([places * sample_len, (places + 1) * sample_len]).clip(part.start, part.stop)
            gaps.append(own[:, own[0] < own[1]] + offset - part.start)
            offset += part.size
        self._gap_starts, self._gap_stops = np.concatenate(gaps, axis=1)
        self._excluded_before = np.append(0, (self._gap_stops - self._gap_starts).cumsum())  # each gap, and the end
        self._kept_before = self._gap_starts - self._excluded_before[:-1]
        self.size = offset - int(self._excluded_before[-1])

    def offsets(self, kept: range) -> Iterator[range]:
        """Yields where those of the kept tokens are in the unfiltered order."""
        while kept:
            gap = int(self._kept_before.searchsorted(kept.start, "right"))
            own = kept[: int(self._kept_before[gap]) - kept.start] if gap < len(self._kept_before) else kept
            excluded = int(self._excluded_before[gap])
            yield range(own.start + excluded, own.stop + excluded)
            kept = kept[len(own) :]

    def kept_before(self, offset: int) -> int:
        gap = int(self._gap_starts.searchsorted(offset))
        return max(offset, int(self._gap_stops[gap - 1]) if gap else 0) - int(self._excluded_before[gap])


class _FilteredOrder:
    """A `CorpusOrder` without the excluded tokens.

    Every epoch has the sequences of the one that was resumed. Samples of another length are cut from those in turn.
    """

    def __init__(self, corpus: Corpus, resumed: Epoch, seed: int | None) -> None:
        self._corpus, self._seed, self._start, self._number = corpus, seed, resumed.offset, resumed.number
        *pools, _ = resumed.pools
        self._sample_len = max(pools, key=lambda pool: pool.sample_len * pool.sequences).sample_len
        self._resumed = resumed._replace(
            offset=0,
            slices=[part for part in resumed.slices if part.pool != len(pools)],
            lost=[part for part in resumed.slices if part.pool == len(pools)],
        )
        self._epoch = functools.lru_cache(3)(self._filtered_epoch)

    def _filtered_epoch(self, number: int) -> _FilteredEpoch:
        if number == self._number:
            return _FilteredEpoch(self._corpus, self._resumed, self._seed)
        count, tail = divmod(self._corpus.size, self._sample_len)
        pools = (Pool(self._sample_len, count), Pool(tail, 1))
        epoch = Epoch(
            number, pools, 0, slices=[PoolSlice(0, 0, count * self._sample_len)], lost=[PoolSlice(1, 0, tail)]
        )
        return _FilteredEpoch(self._corpus, epoch, self._seed)

    @functools.cached_property
    def _first_size(self) -> int:
        """The kept tokens that the resumed epoch has left."""
        return self._epoch(self._number).size

    @functools.cached_property
    def _later_size(self) -> int:
        """The kept tokens of each later epoch."""
        sequences, end = self._corpus.size // self._sample_len, 0
        count = sequences
        for tokens in self._corpus.excluded:
            low, high = max(end, tokens.start // self._sample_len), min(sequences, -(-tokens.stop // self._sample_len))
            count, end = count - max(0, high - low), max(end, high)
        if not count:
            raise AllHeldOutError(
                f"The files of {self._corpus.name} that are not held out fill no sample of this run. To go on "
                "training on all of them, name other data in [validation]."
            )
        return count * self._sample_len

    def _locate(self, offset: int) -> tuple[int, int]:
        """Returns the epoch of the token at that offset, and the kept tokens before it in that epoch."""
        kept = offset - self._start
        if kept < self._first_size:
            return self._number, kept
        epochs, kept = divmod(kept - self._first_size, self._later_size)
        return self._number + 1 + epochs, kept

    def spans(self, offsets: range, seed: int | None) -> Iterator[range]:
        while offsets:
            number, start = self._locate(offsets.start)
            epoch = self._epoch(number)
            kept = range(start, min(epoch.size, start + len(offsets)))
            for unfiltered in epoch.offsets(kept):
                yield from epoch.order.spans(unfiltered, self._seed)
            offsets = offsets[len(kept) :]

    def find(self, tokens: range, offset: int, seed: int | None, most: int) -> tuple[int, list[range]]:
        number, kept = self._locate(offset)
        epoch, first = self._epoch(number), offset - kept
        count, found = epoch.order.find(tokens, 0, self._seed, most)
        ranges = (range(first + epoch.kept_before(each.start), first + epoch.kept_before(each.stop)) for each in found)
        return count, [each for each in ranges if each]

    def epochs(self, offset: int) -> float:
        number, kept = self._locate(offset)
        if number == self._number:
            kept += self._later_size - self._first_size
        return number + kept / self._later_size

    def lost(self, offset: int) -> int:
        """Returns the tokens that fill no sequence, or that share one with an excluded file."""
        return self._corpus.size - sum(map(len, self._corpus.excluded)) - self._later_size

    def state(self, offset: int) -> dict[str, Any]:
        """Returns the state in the unfiltered order, so that the held-out files may change again."""
        number, kept = self._locate(offset)
        epoch = self._epoch(number)
        return epoch.order.state(next(epoch.offsets(range(kept, kept + 1))).start)


class FilteredTokenSource(TokenSource):
    def _plan(self, saved: Mapping[str, Any], phases: Sequence[LengthPhase] | None, offset: int) -> CorpusOrder:
        sample_len = saved["window"] if offset else self._first_sample_len
        epoch = saved.get("epoch") or self._epoch_of_one_length(offset, sample_len)
        return _FilteredOrder(self.corpus, resumed_epoch(epoch, offset), self._seed)

    def _is_implied(self, epoch: Mapping[str, Any], position: MixturePosition) -> bool:
        return False
