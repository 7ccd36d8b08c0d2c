"""The samples of a corpus that has held-out files in it, for a run whose position counts in those too."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchtitan.data.chat.groups import ConversationGroup, Packing, Remainder
from torchtitan.data.chat.source import ConversationSource, EpochPart
from torchtitan.data.files.selection import AllHeldOutError
from torchtitan.data.indexed.epochs import Epoch, LengthPhase, Pool, PoolLayout, PoolSlice, TokenOrder, begun_epoch
from torchtitan.data.indexed.shuffle import samples_for
from torchtitan.data.indexed.source import TokenSource
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.excluded import CorpusWithExclusions
from torchtitan.storage.files import digest_of


def samples_of(corpus: Corpus, window: int, seed: int | None) -> TokenSource | ConversationSource:
    if isinstance(corpus, CorpusWithExclusions) and corpus.excluded:
        return (KeptConversations if corpus.holds_conversations else KeptWindows)(corpus, window, seed)
    return (ConversationSource if corpus.holds_conversations else TokenSource)(corpus, window, seed)


def _held_out(corpus: Corpus) -> list[range]:
    assert isinstance(corpus, CorpusWithExclusions)
    return corpus.excluded


class _KeptEpoch:
    """An epoch's order, less each window that has a held-out token. It keeps a few numbers for each such window."""

    def __init__(self, corpus: Corpus, epoch: Epoch, seed: int | None) -> None:
        self.epoch, self.order = epoch, TokenOrder(corpus.size, [epoch])
        placement, holes, at = PoolLayout(epoch.pools, epoch.number, seed), [np.zeros((2, 0), np.int64)], 0

        @functools.cache
        def places_in(pool: int) -> np.ndarray:
            count, windows = (
                epoch.pools[pool].windows,
                (placement.windows_with(pool, each) for each in _held_out(corpus)),
            )
            samples = [samples_for(each, epoch.number, count, placement.seed_of(pool)) for each in windows]
            return np.unique(np.concatenate(samples)) - epoch.number * count

        for piece in epoch.pieces:
            window, places = epoch.pools[piece.pool].window, places_in(piece.pool)
            own = np.stack([places * window, (places + 1) * window]).clip(piece.start, piece.stop)
            holes.append(own[:, own[0] < own[1]] + at - piece.start)
            at += piece.size
        self._starts, self._stops = np.concatenate(holes, axis=1)
        self._passed = np.append(0, (self._stops - self._starts).cumsum())  # the tokens in the holes before each
        self._kept = self._starts - self._passed[:-1]  # likewise, those outside them
        self.size = at - int(self._passed[-1])

    def offsets(self, kept: range) -> Iterator[range]:
        """Yields where those of the kept tokens are in the whole order."""
        while kept:
            hole = int(self._kept.searchsorted(kept.start, "right"))
            own = kept[: int(self._kept[hole]) - kept.start] if hole < len(self._kept) else kept
            yield range(own.start + int(self._passed[hole]), own.stop + int(self._passed[hole]))
            kept = kept[len(own) :]

    def kept_before(self, offset: int) -> int:
        hole = int(self._starts.searchsorted(offset))
        return max(offset, int(self._stops[hole - 1]) if hole else 0) - int(self._passed[hole])


class _KeptOrder(TokenOrder):
    """Every epoch has the windows of the one that was begun. Samples of another length are cut from those in turn."""

    def __init__(self, corpus: Corpus, begun: Epoch, seed: int | None) -> None:
        self._corpus, self._seed, self._start, self._number = corpus, seed, begun.offset, begun.number
        *pools, _ = begun.pools
        self._window = max(pools, key=lambda pool: pool.window * pool.windows).window
        pieces, lost = ([each for each in begun.pieces if (each.pool == len(pools)) == tail] for tail in (False, True))
        self._begun = begun._replace(offset=0, pieces=pieces, lost=lost)
        self._kept = functools.lru_cache(3)(self._kept_epoch)

    def _kept_epoch(self, number: int) -> _KeptEpoch:
        if number == self._number:
            return _KeptEpoch(self._corpus, self._begun, self._seed)
        count, tail = divmod(self._corpus.size, self._window)
        pools = (Pool(self._window, count), Pool(tail, 1))
        epoch = Epoch(number, pools, 0, [PoolSlice(0, 0, count * self._window)], [PoolSlice(1, 0, tail)])
        return _KeptEpoch(self._corpus, epoch, self._seed)

    @functools.cached_property
    def _sizes(self) -> tuple[int, int]:
        """The kept tokens of the epoch that was begun, and of each later one."""
        windows, end = self._corpus.size // self._window, 0
        count = windows
        for each in _held_out(self._corpus):
            low, high = max(end, each.start // self._window), min(windows, -(-each.stop // self._window))
            count, end = count - max(0, high - low), max(end, high)
        if not count:
            raise AllHeldOutError(
                f"The files of {self._corpus.name} that are not held out fill no sample of this run. To go on "
                "training on all of them, name other data in [validation]."
            )
        return self._kept(self._number).size, count * self._window

    def _place(self, offset: int) -> tuple[int, int]:
        """Returns the epoch of the token at that offset, and the kept tokens before it in that epoch."""
        (first, later), kept = self._sizes, offset - self._start
        if kept < first:
            return self._number, kept
        epochs, kept = divmod(kept - first, later)
        return self._number + 1 + epochs, kept

    def spans(self, offsets: range, seed: int | None) -> Iterator[range]:
        while offsets:
            number, start = self._place(offsets.start)
            epoch = self._kept(number)
            kept = range(start, min(epoch.size, start + len(offsets)))
            for each in epoch.offsets(kept):
                yield from epoch.order.spans(each, self._seed)
            offsets = offsets[len(kept) :]

    def find(self, tokens: range, offset: int, seed: int | None, most: int) -> tuple[int, list[range]]:
        number, kept = self._place(offset)
        epoch, first = self._kept(number), offset - kept
        count, found = epoch.order.find(tokens, 0, self._seed, most)
        ranges = (range(first + epoch.kept_before(each.start), first + epoch.kept_before(each.stop)) for each in found)
        return count, [each for each in ranges if each]

    def epochs(self, offset: int) -> float:
        (number, kept), (first, later) = self._place(offset), self._sizes
        return number + (kept + later - first if number == self._number else kept) / later

    def lost(self, offset: int) -> int:
        """Returns the tokens that fill no window, or that share one with a held-out file."""
        return self._corpus.size - sum(map(len, _held_out(self._corpus))) - self._sizes[1]

    def state(self, offset: int) -> dict[str, Any]:
        """It counts in the whole order, so that the held-out files may change again."""
        number, kept = self._place(offset)
        epoch = self._kept(number)
        return epoch.order.state(next(epoch.offsets(range(kept, kept + 1))).start)


class KeptWindows(TokenSource):
    def plan(self, stretches: Sequence[LengthPhase] | None, saved: Mapping[str, Any], offset: int, seed: int) -> None:
        window = saved["window"] if offset else self._window
        epoch = saved.get("epoch") or TokenOrder.of_one_length(self.size, window).state(offset)
        self._planned = _KeptOrder(self.corpus, begun_epoch(epoch, offset), None if self._seed is None else seed)

    def state(self, offset: int, window: int) -> dict[str, Any]:
        return {"epoch": self.order(window).state(offset)}


class _KeptRemainder(Remainder):
    def _name(self) -> str:
        return f"packing-{digest_of(super()._name(), _held_out(self.corpus))}"

    def _left_in(self, group: int) -> ConversationGroup:
        left = super()._left_in(group)
        edges = np.array([edge for each in _held_out(self.corpus) for edge in (each.start, each.stop)])
        return left.only(edges.searchsorted(left.starts, "right") % 2 == 0)


class KeptConversations(ConversationSource):
    """What the epoch has left is packed anew without the held-out conversations, as at a change of length."""

    _unfiltered = (0, 0)  # the epoch that was begun, and how many of its packings have the held-out conversations

    def _pack_all(self, window: int) -> Packing:
        return _KeptRemainder(super()._pack_all(window), 0, 0, None, window)

    def _begun(self, index: int, saved: Mapping[str, Any]) -> EpochPart:
        if not index or saved.get("unfiltered") == 0:
            return super()._begun(index, saved)
        if "epoch" in saved:
            epoch, packings = saved["epoch"]["number"], [*saved["epoch"]["packings"]]
            whole = super()._pack_all(packings[0][0])
        else:
            whole = super()._pack_all(saved["window"])
            epoch, packings = index // whole.count, [(whole.window, index % whole.count)]
        self._unfiltered = _, unfiltered = epoch, saved.get("unfiltered", len(packings))
        if unfiltered == len(packings):
            packings.append((packings[-1][0], 0))
        part, taken = EpochPart(index - sum(count for _, count in packings), epoch, whole, self._seed), packings[0][1]
        for place, (window, count) in enumerate(packings[1:], 1):
            part, taken = part.followed(taken, window, _KeptRemainder if place == unfiltered else Remainder), count
        return part

    def state(self, index: int, window: int) -> dict[str, Any]:
        state, (epoch, unfiltered) = super().state(index, window), self._unfiltered
        is_begun = "epoch" in state and state["epoch"]["number"] == epoch
        return state | {"unfiltered": unfiltered if is_begun else 0}
