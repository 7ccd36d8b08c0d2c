"""The order of a corpus's tokens through changes of length, such that each epoch has every token once.

An epoch divides the corpus into pools of windows: one for each length that the recipe reads in that epoch, with as many
windows as it reads. So every sample is unbroken text. The pools alternate evenly over the corpus, and each is shuffled.
If a resume changes the recipe, the unread tokens are shared out anew: each length gets its own windows first, and then
parts of the others. An offset counts the tokens that come earlier in this order, through all epochs.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchtitan.data.indexed.shuffle import samples_for, windows_for
from torchtitan.runtime.seeds import derive_seed

_FRACTIONS = 2**32


class LengthPhase(NamedTuple):
    """A source gives samples of this length from `start` up to the next stretch."""

    window: int
    start: int


class Pool(NamedTuple):
    window: int
    windows: int


class PoolSlice(NamedTuple):
    """Tokens of a pool, whose windows are laid end to end in their shuffled order."""

    pool: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Epoch(NamedTuple):
    number: int
    pools: tuple[Pool, ...]  # the last has one window, which is the corpus's tail, and may be empty
    offset: int  # of the first piece. In an epoch that was resumed, the tokens before it have no pieces
    pieces: Sequence[PoolSlice]
    lost: Sequence[PoolSlice]  # too few to fill the next sample

    @property
    def end(self) -> int:
        return self.offset + _size(self.pieces)

    def after(self, offset: int) -> list[PoolSlice]:
        """Returns the unread tokens, ending with those that would be lost."""
        pieces = collections.deque(self.pieces)
        _take(pieces, offset - self.offset)
        return _joined([*pieces, *self.lost])


class PoolLayout:
    """Where the windows of one epoch's pools lie in the corpus. With no seed, the pools follow each other."""

    def __init__(self, pools: tuple[Pool, ...], epoch: int, seed: int | None) -> None:
        self._pools, self._epoch, self._seed = pools, epoch, seed
        self._delays = [derive_seed(seed or 0, "delay", epoch, pool) % _FRACTIONS for pool in range(len(pools))]

    def start(self, pool: int, index: int) -> int:
        """Returns a window's first token. Window i of n lies at (i + its pool's delay) / n of the corpus."""
        *pools, _ = self._pools
        window, count = self._pools[pool]
        if self._seed is None or len(pools) == 1 or pool == len(pools):
            return sum(each.window * each.windows for each in pools[:pool]) + index * window
        place, start = index * _FRACTIONS + self._delays[pool], 0
        for other, (length, windows) in enumerate(pools):
            reach = place * windows - self._delays[other] * count
            if other >= pool:  # of two windows at one place, that of the earlier pool comes first
                reach -= 1
            start += (reach // (_FRACTIONS * count) + 1) * length
        return start

    def spans(self, piece: PoolSlice) -> Iterator[range]:
        """Yields the corpus's tokens that make up that piece."""
        window, count = self._pools[piece.pool]
        places, before = range(piece.start // window, -(-piece.stop // window)), self._epoch * count
        indices = windows_for(range(before + places.start, before + places.stop), count, self.seed_of(piece.pool))
        for place, index in zip(places, indices.tolist(), strict=True):
            start, at = self.start(piece.pool, index), place * window
            yield range(start + max(0, piece.start - at), start + min(window, piece.stop - at))

    def windows_with(self, pool: int, tokens: range) -> range:
        """Returns the windows of a pool that hold any of those tokens."""
        window, count = self._pools[pool]
        start = functools.partial(self.start, pool)
        bounds = (bisect.bisect(range(count), token, key=start) for token in (tokens.start - window, tokens.stop - 1))
        return range(*bounds) if window else range(0)

    def pieces_with(self, pool: int, tokens: range) -> Iterator[PoolSlice]:
        (window, count), indices = self._pools[pool], self.windows_with(pool, tokens)
        places = samples_for(indices, self._epoch, count, self.seed_of(pool)) - self._epoch * count
        for index, place in zip(indices, places.tolist(), strict=True):
            start, at = self.start(pool, index), place * window
            yield PoolSlice(pool, at + max(0, tokens.start - start), at + min(window, tokens.stop - start))

    def seed_of(self, pool: int) -> int | None:
        return derive_seed(self._seed, "pool", pool) if pool and self._seed is not None else self._seed


_placement = functools.lru_cache(256)(PoolLayout)


class TokenOrder:
    """Its memory grows with the number of changes of length, and neither with the corpus nor with the epochs."""

    def __init__(self, size: int, epochs: Sequence[Epoch]) -> None:
        """Each of `epochs` repeats until the next one's offset."""
        self._size, self._epochs = size, epochs

    @classmethod
    def of_one_length(cls, size: int, window: int) -> "TokenOrder":
        return cls(size, [_new_epoch(size, 0, 0, [LengthPhase(min(window, size), 0)])])

    @classmethod
    def planned(cls, size: int, stretches: Sequence[LengthPhase], shuffled: bool, begun: Epoch | None) -> "TokenOrder":
        """The last of `stretches` has no end. `begun` has the unread tokens of the epoch that a resume is in."""
        number, offset = (begun.number + 1, begun.offset) if begun else (0, 0)
        first, stretches = stretches[:1], _from(stretches, offset, size)
        epochs = []
        if begun:
            epochs.append(_shared_out(begun, size, stretches, first[0].start, shuffled) if stretches else begun)
            offset = epochs[0].end
        stretches = stretches or [LengthPhase(begun.pools[0].window if begun else size, offset)]
        while True:
            stretches = _from(stretches, offset, size)
            epochs.append(epoch := _new_epoch(size, number, offset, stretches))
            window, repeats = stretches[0].window, 1
            if epoch.pools[:-1] == (Pool(window, size // window),):
                if len(stretches) == 1:
                    return cls(size, epochs)
                repeats = max(1, (stretches[1].start - offset - 1) // _size(epoch.pieces))
            number, offset = number + repeats, offset + repeats * _size(epoch.pieces)

    def epoch_at(self, offset: int) -> Epoch:
        """Returns the epoch of the token at that offset, or else the first that is known."""
        epoch = self._epochs[max(0, bisect.bisect(self._epochs, offset, key=lambda each: each.offset) - 1)]
        if offset < epoch.end:
            return epoch
        repeats = (offset - epoch.offset) // _size(epoch.pieces)
        return epoch._replace(number=epoch.number + repeats, offset=epoch.offset + repeats * _size(epoch.pieces))

    def spans(self, offsets: range, seed: int | None) -> Iterator[range]:
        """Yields the corpus's tokens that come at those offsets."""
        at = offsets.start
        while at < offsets.stop:
            epoch = self.epoch_at(at)
            pieces, stop = collections.deque(epoch.pieces), min(offsets.stop, epoch.end)
            _take(pieces, at - epoch.offset)
            for piece in _take(pieces, stop - at):
                yield from _placement(epoch.pools, epoch.number, seed).spans(piece)
            at = stop

    def find(self, tokens: range, offset: int, seed: int | None, most: int) -> tuple[int, list[range]]:
        """Returns how many windows hold those tokens in the epoch at `offset`, and the offsets of up to `most`."""
        epoch = self.epoch_at(offset)
        placement, pools = _placement(epoch.pools, epoch.number, seed), range(len(epoch.pools))
        used = [*pools[:-1], *(piece.pool for piece in epoch.pieces if piece.pool == pools[-1])]
        count = sum(len(placement.windows_with(pool, tokens)) for pool in set(used))
        if count > most:
            return count, []
        parts, found, at = {pool: [*placement.pieces_with(pool, tokens)] for pool in used}, [], epoch.offset
        for piece in epoch.pieces:
            shared = ((max(part.start, piece.start), min(part.stop, piece.stop)) for part in parts[piece.pool])
            found += [range(at + low - piece.start, at + high - piece.start) for low, high in shared if low < high]
            at += piece.size
        return count, found

    def epochs(self, offset: int) -> float:
        epoch = self.epoch_at(offset - 1)
        whole = self._size - _size(epoch.lost)
        return ((epoch.number + 1) * whole - (epoch.end - offset)) / whole

    def lost(self, offset: int) -> int:
        """Returns the tokens that fill no sample in the epoch that was last read."""
        return _size(self.epoch_at(offset - 1).lost)

    def state(self, offset: int) -> dict[str, Any]:
        """Returns the epoch that was last read, as JSON values."""
        epoch = self.epoch_at(offset - 1)
        pools, unread = ([*map(list, each)] for each in (epoch.pools, epoch.after(offset)))
        return {"number": epoch.number, "pools": pools, "unread": unread, "lost": _size(epoch.lost)}


def begun_epoch(saved: Mapping[str, Any], offset: int) -> Epoch:
    """`saved` is the result of `TokenOrder.state` at that offset."""
    unread = collections.deque(PoolSlice(*piece) for piece in saved["unread"])
    pieces = _take(unread, _size(unread) - saved["lost"])
    return Epoch(saved["number"], tuple(Pool(*pool) for pool in saved["pools"]), offset, pieces, list(unread))


def _from(stretches: Sequence[LengthPhase], offset: int, size: int) -> list[LengthPhase]:
    """Returns those that give samples from `offset` on, up to one whose samples are longer than the corpus."""
    kept: list[LengthPhase] = []
    for at, (window, start) in enumerate(stretches):
        if not at and offset < start:
            start += (offset - start) // window * window
        if at + 1 < len(stretches) and stretches[at + 1].start <= max(start, offset):
            continue
        if window > size:
            break
        if not kept or kept[-1].window != window:
            kept.append(LengthPhase(window, start))
    return kept


def _filling(stretches: Sequence[LengthPhase], offset: int, tokens: int) -> list[Pool]:
    """Returns the samples from `offset` on that so many tokens fill. The first may be the rest of a sample."""
    pools = []
    if rest := min(tokens, (stretches[0].start - offset) % stretches[0].window):
        pools, offset, tokens = [Pool(rest, 1)], offset + rest, tokens - rest
    for (window, _), later in itertools.zip_longest(stretches, stretches[1:]):
        wanted = (later.start - offset) // window if later else tokens + 1
        if count := min(wanted, tokens // window):
            pools.append(Pool(window, count))
        if count < wanted:
            break
        offset, tokens = offset + count * window, tokens - count * window
    return pools


def _new_epoch(size: int, number: int, offset: int, stretches: Sequence[LengthPhase]) -> Epoch:
    pools = _filling(stretches, offset, size)
    pieces = [PoolSlice(pool, 0, window * count) for pool, (window, count) in enumerate(pools)]
    tail = size - _size(pieces)
    return Epoch(number, (*pools, Pool(tail, 1)), offset, pieces, [PoolSlice(len(pools), 0, tail)] if tail else [])


def _shared_out(begun: Epoch, size: int, stretches: Sequence[LengthPhase], unskipped: int, shuffled: bool) -> Epoch:
    """Shares the unread tokens among the stretches. Doing so again after any sample changes nothing.

    A run that skips steps may stand within a sample of one that skips none, or before `unskipped`, where that one
    stands. Those tokens keep their order.
    """
    unread, (window, start) = collections.deque(begun.after(begun.offset)), stretches[0]
    pieces = _take(unread, max(unskipped - begun.offset, (start - begun.offset) % window))
    offset = begun.offset + _size(pieces)
    wanted = _filling(_from(stretches, offset, size), offset, _size(unread))

    whole, others = collections.defaultdict[int, collections.deque[PoolSlice]](collections.deque), []
    for piece in _joined(sorted(unread)):
        window = begun.pools[piece.pool].window
        low, high = -(-piece.start // window) * window, piece.stop // window * window
        if shuffled and low < high and piece.pool < len(begun.pools) - 1:
            whole[window].append(piece._replace(start=low, stop=high))
            others += [piece._replace(stop=low), piece._replace(start=high)]
        else:
            others.append(piece)
    own = [_take(whole[window], window * count) for window, count in wanted]
    left = collections.deque(_joined(sorted(itertools.chain(others, *whole.values()))))
    for (window, count), its in zip(wanted, own, strict=True):
        pieces += [*its, *_take(left, window * count - _size(its))]
    return begun._replace(pieces=pieces, lost=list(left))


def _size(pieces: Iterable[PoolSlice]) -> int:
    return sum(piece.size for piece in pieces)


def _take(pieces: collections.deque[PoolSlice], tokens: int) -> list[PoolSlice]:
    """Removes and returns the first so many tokens, or all if there are fewer."""
    taken = []
    while pieces and tokens > 0:
        piece = pieces.popleft()
        if piece.size > tokens:
            pieces.appendleft(piece._replace(start=piece.start + tokens))
            piece = piece._replace(stop=piece.start + tokens)
        taken.append(piece)
        tokens -= piece.size
    return taken


def _joined(pieces: Iterable[PoolSlice]) -> list[PoolSlice]:
    joined: list[PoolSlice] = []
    for piece in pieces:
        if joined and (joined[-1].pool, joined[-1].stop) == (piece.pool, piece.start):
            joined[-1] = joined[-1]._replace(stop=piece.stop)
        elif piece.size:
            joined.append(piece)
    return joined
