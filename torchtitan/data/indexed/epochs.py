"""The order of a corpus's tokens through changes of length, such that each epoch has every token once.

An epoch divides the corpus into pools of sequences: one for each length that the recipe reads in that epoch, with as
many sequences as it reads. So every sample is unbroken text. The pools alternate evenly over the corpus, and each is
shuffled. If a resume changes the recipe, the unread tokens are shared out anew: each length gets its own sequences
first, and then parts of the others. An offset counts the tokens that come earlier in this order, through all epochs.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torchtitan.data.indexed.shuffle import samples_for, sequences_for
from torchtitan.runtime.keyed_seeds import derive_seed

_FRACTIONS = 2**32


class LengthPhase(NamedTuple):
    """A source gives samples of this length from `start` up to the next phase."""

    sample_len: int
    start: int


class Pool(NamedTuple):
    """Some sequences of one length, which an epoch shuffles among themselves."""

    sample_len: int
    sequences: int


class PoolSlice(NamedTuple):
    """A range of a pool's tokens, with its sequences laid end to end in their shuffled order."""

    pool: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Epoch(NamedTuple):
    """One pass over the corpus, which reads `slices` in turn."""

    number: int
    pools: tuple[Pool, ...]  # the last has one sequence, which is the corpus's tail, and may be empty
    offset: int  # of the first slice. In an epoch that was resumed, the tokens before it have no slices
    slices: Sequence[PoolSlice]
    lost: Sequence[PoolSlice]  # too few to fill the next sample

    @property
    def end(self) -> int:
        return self.offset + _size(self.slices)

    def after(self, offset: int) -> list[PoolSlice]:
        """Returns the unread tokens, ending with those that would be lost."""
        slices = collections.deque(self.slices)
        _take(slices, offset - self.offset)
        return _joined([*slices, *self.lost])


class PoolLayout:
    """Where the sequences of one epoch's pools lie in the corpus. With no seed, the pools follow each other."""

    def __init__(self, pools: tuple[Pool, ...], epoch: int, seed: int | None) -> None:
        self._pools, self._epoch, self._seed = pools, epoch, seed
        self._delays = [derive_seed(seed or 0, "delay", epoch, pool) % _FRACTIONS for pool in range(len(pools))]

    def start(self, pool: int, index: int) -> int:
        """Returns a sequence's first token. Sequence i of n lies at (i + its pool's delay) / n of the corpus.

        With no delays, a pool A of four sequences and a pool B of two lie in the order A0 B0 A1 A2 B1 A3. The start is
        the total length of the sequences that come earlier.
        """
        *pools, _ = self._pools
        sample_len, count = self._pools[pool]
        if self._seed is None or len(pools) == 1 or pool == len(pools):
            return sum(each.sample_len * each.sequences for each in pools[:pool]) + index * sample_len
        place, start = index * _FRACTIONS + self._delays[pool], 0
        for other, (length, sequences) in enumerate(pools):
            reach = place * sequences - self._delays[other] * count
            if other >= pool:  # of two sequences at one place, that of the earlier pool comes first
                reach -= 1
            start += (reach // (_FRACTIONS * count) + 1) * length
        return start

    def spans(self, part: PoolSlice) -> Iterator[range]:
        """Yields the corpus's tokens that make up that slice."""
        sample_len, count = self._pools[part.pool]
        places, before = range(part.start // sample_len, -(-part.stop // sample_len)), self._epoch * count
        indices = sequences_for(range(before + places.start, before + places.stop), count, self.seed_of(part.pool))
        for place, index in zip(places, indices.tolist(), strict=True):
            start, at = self.start(part.pool, index), place * sample_len
            yield range(start + max(0, part.start - at), start + min(sample_len, part.stop - at))

    def sequences_with(self, pool: int, tokens: range) -> range:
        """Returns the sequences of a pool that hold any of those tokens."""
        sample_len, count = self._pools[pool]
        start = functools.partial(self.start, pool)
        bounds = (
            bisect.bisect(range(count), token, key=start) for token in (tokens.start - sample_len, tokens.stop - 1)
        )
        return range(*bounds) if sample_len else range(0)

    def slices_with(self, pool: int, tokens: range) -> Iterator[PoolSlice]:
        """Yields where those of the corpus's tokens come in the pool's shuffled order."""
        (sample_len, count), indices = self._pools[pool], self.sequences_with(pool, tokens)
        places = samples_for(indices, self._epoch, count, self.seed_of(pool)) - self._epoch * count
        for index, place in zip(indices, places.tolist(), strict=True):
            start, at = self.start(pool, index), place * sample_len
            yield PoolSlice(pool, at + max(0, tokens.start - start), at + min(sample_len, tokens.stop - start))

    def seed_of(self, pool: int) -> int | None:
        return derive_seed(self._seed, "pool", pool) if pool and self._seed is not None else self._seed


_layout = functools.lru_cache(256)(PoolLayout)


class Tail(NamedTuple):
    """The tokens that an epoch leaves out, since they are too few for the next sample."""

    tokens: int
    sample_len: int


class CorpusOrder(Protocol):
    """What a source needs of the order of its tokens. `TokenOrder` describes each method."""

    def spans(self, offsets: range, seed: int | None) -> Iterator[range]: ...

    def find(self, tokens: range, offset: int, seed: int | None, most: int) -> tuple[int, list[range]]: ...

    def epochs(self, offset: int) -> float: ...

    def lost(self, offset: int) -> int: ...

    def state(self, offset: int) -> dict[str, Any]: ...


class TokenOrder:
    """Maps offsets to the corpus's tokens. Its memory grows only with the number of changes of length."""

    def __init__(self, epochs: Sequence[Epoch]) -> None:
        """Each of `epochs` repeats until the next one's offset."""
        self._epochs = epochs

    @classmethod
    def of_one_length(cls, size: int, sample_len: int) -> "TokenOrder":
        return cls([_new_epoch(size, 0, 0, [LengthPhase(min(sample_len, size), 0)])])

    @classmethod
    def planned(cls, size: int, phases: Sequence[LengthPhase], shuffled: bool, resumed: Epoch | None) -> "TokenOrder":
        """The last of `phases` has no end. `resumed` has the unread tokens of the epoch that a resume is in."""
        number, offset = (resumed.number + 1, resumed.offset) if resumed else (0, 0)
        first, phases = phases[:1], _phases_from(phases, offset, size)
        epochs = []
        if resumed:
            epochs.append(_replanned(resumed, size, phases, first[0].start, shuffled) if phases else resumed)
            offset = epochs[0].end
        phases = phases or [LengthPhase(resumed.pools[0].sample_len if resumed else size, offset)]
        while True:
            phases = _phases_from(phases, offset, size)
            epochs.append(epoch := _new_epoch(size, number, offset, phases))
            sample_len, repeats = phases[0].sample_len, 1
            if epoch.pools[:-1] == (Pool(sample_len, size // sample_len),):
                if len(phases) == 1:
                    return cls(epochs)
                repeats = max(1, (phases[1].start - offset - 1) // _size(epoch.slices))
            number, offset = number + repeats, offset + repeats * _size(epoch.slices)

    def epoch_at(self, offset: int) -> Epoch:
        """Returns the epoch of the token at that offset, or else the first that is known."""
        epoch = self._epochs[max(0, bisect.bisect(self._epochs, offset, key=lambda each: each.offset) - 1)]
        if offset < epoch.end:
            return epoch
        repeats = (offset - epoch.offset) // _size(epoch.slices)
        return epoch._replace(number=epoch.number + repeats, offset=epoch.offset + repeats * _size(epoch.slices))

    def spans(self, offsets: range, seed: int | None) -> Iterator[range]:
        """Yields the corpus's tokens that come at those offsets."""
        at = offsets.start
        while at < offsets.stop:
            epoch = self.epoch_at(at)
            slices, stop = collections.deque(epoch.slices), min(offsets.stop, epoch.end)
            _take(slices, at - epoch.offset)
            for part in _take(slices, stop - at):
                yield from _layout(epoch.pools, epoch.number, seed).spans(part)
            at = stop

    def find(self, tokens: range, offset: int, seed: int | None, most: int) -> tuple[int, list[range]]:
        """Returns how many sequences hold those tokens in the epoch at `offset`, and the offsets of up to `most`."""
        epoch = self.epoch_at(offset)
        layout, pools = _layout(epoch.pools, epoch.number, seed), range(len(epoch.pools))
        used = [*pools[:-1], *(part.pool for part in epoch.slices if part.pool == pools[-1])]
        count = sum(len(layout.sequences_with(pool, tokens)) for pool in set(used))
        if count > most:
            return count, []
        parts, found, at = {pool: [*layout.slices_with(pool, tokens)] for pool in used}, [], epoch.offset
        for part in epoch.slices:
            shared = ((max(each.start, part.start), min(each.stop, part.stop)) for each in parts[part.pool])
            found += [range(at + low - part.start, at + high - part.start) for low, high in shared if low < high]
            at += part.size
        return count, found

    def epochs(self, offset: int) -> float:
        """Returns the epochs that are complete at that offset, with the fraction of the present one."""
        epoch = self.epoch_at(offset - 1)
        whole = sum(pool.sample_len * pool.sequences for pool in epoch.pools) - _size(epoch.lost)
        return ((epoch.number + 1) * whole - (epoch.end - offset)) / whole

    def lost(self, offset: int) -> int:
        """Returns the tokens that fill no sample in the epoch that was last read."""
        return _size(self.epoch_at(offset - 1).lost)

    def longest_tail(self, offset: int) -> Tail:
        """Returns the longest tail of the epochs that are complete at that offset."""
        complete = (epoch for epoch in self._epochs if epoch.end <= offset)
        tails = (Tail(_size(epoch.lost), self.epoch_at(epoch.end).pools[0].sample_len) for epoch in complete)
        return max(tails, default=Tail(0, 0))

    def state(self, offset: int) -> dict[str, Any]:
        """Returns the epoch that was last read, as JSON values."""
        epoch = self.epoch_at(offset - 1)
        pools, unread = ([*map(list, each)] for each in (epoch.pools, epoch.after(offset)))
        return {"number": epoch.number, "pools": pools, "unread": unread, "lost": _size(epoch.lost)}


def resumed_epoch(saved: Mapping[str, Any], offset: int) -> Epoch:
    """Returns the epoch of which `saved` is the `TokenOrder.state` at that offset."""
    unread = collections.deque(PoolSlice(*part) for part in saved["unread"])
    slices = _take(unread, _size(unread) - saved["lost"])
    return Epoch(saved["number"], tuple(Pool(*pool) for pool in saved["pools"]), offset, slices, list(unread))


def _phases_from(phases: Sequence[LengthPhase], offset: int, size: int) -> list[LengthPhase]:
    """Returns the phases that give samples from `offset` on, up to one whose samples are longer than the corpus."""
    kept: list[LengthPhase] = []
    for at, (sample_len, start) in enumerate(phases):
        if not at and offset < start:
            start += (offset - start) // sample_len * sample_len
        if at + 1 < len(phases) and phases[at + 1].start <= max(start, offset):
            continue
        if sample_len > size:
            break
        if not kept or kept[-1].sample_len != sample_len:
            kept.append(LengthPhase(sample_len, start))
    return kept


def _pools_filled_by(phases: Sequence[LengthPhase], offset: int, tokens: int) -> list[Pool]:
    """Returns the samples from `offset` on that so many tokens fill. The first may be the rest of a sample."""
    pools = []
    if rest := min(tokens, (phases[0].start - offset) % phases[0].sample_len):
        pools, offset, tokens = [Pool(rest, 1)], offset + rest, tokens - rest
    for (sample_len, _), later in itertools.zip_longest(phases, phases[1:]):
        wanted = (later.start - offset) // sample_len if later else tokens + 1
        if count := min(wanted, tokens // sample_len):
            pools.append(Pool(sample_len, count))
        if count < wanted:
            break
        offset, tokens = offset + count * sample_len, tokens - count * sample_len
    return pools


def _new_epoch(size: int, number: int, offset: int, phases: Sequence[LengthPhase]) -> Epoch:
    pools = _pools_filled_by(phases, offset, size)
    slices = [PoolSlice(pool, 0, sample_len * count) for pool, (sample_len, count) in enumerate(pools)]
    tail = size - _size(slices)
    return Epoch(number, (*pools, Pool(tail, 1)), offset, slices, [PoolSlice(len(pools), 0, tail)] if tail else [])


def _replanned(resumed: Epoch, size: int, phases: Sequence[LengthPhase], unskipped: int, shuffled: bool) -> Epoch:
    """Shares the unread tokens among the phases. Doing so again after any sample changes nothing.

    A run that skips steps may stand within a sample of one that skips none, or before `unskipped`, where that one
    stands. Those tokens keep their order.
    """
    unread, (sample_len, start) = collections.deque(resumed.after(resumed.offset)), phases[0]
    slices = _take(unread, max(unskipped - resumed.offset, (start - resumed.offset) % sample_len))
    offset = resumed.offset + _size(slices)
    wanted = _pools_filled_by(_phases_from(phases, offset, size), offset, _size(unread))

    whole, others = collections.defaultdict[int, collections.deque[PoolSlice]](collections.deque), []
    for part in _joined(sorted(unread)):
        sample_len = resumed.pools[part.pool].sample_len
        low, high = -(-part.start // sample_len) * sample_len, part.stop // sample_len * sample_len
        if shuffled and low < high and part.pool < len(resumed.pools) - 1:
            whole[sample_len].append(part._replace(start=low, stop=high))
            others += [part._replace(stop=low), part._replace(start=high)]
        else:
            others.append(part)
    own = [_take(whole[sample_len], sample_len * count) for sample_len, count in wanted]
    left = collections.deque(_joined(sorted(itertools.chain(others, *whole.values()))))
    for (sample_len, count), its in zip(wanted, own, strict=True):
        slices += [*its, *_take(left, sample_len * count - _size(its))]
    return resumed._replace(slices=slices, lost=list(left))


def _size(slices: Iterable[PoolSlice]) -> int:
    return sum(part.size for part in slices)


def _take(slices: collections.deque[PoolSlice], tokens: int) -> list[PoolSlice]:
    """Removes and returns the first so many tokens, or all if there are fewer."""
    removed = []
    while slices and tokens > 0:
        part = slices.popleft()
        if part.size > tokens:
            slices.appendleft(part._replace(start=part.start + tokens))
            part = part._replace(stop=part.start + tokens)
        removed.append(part)
        tokens -= part.size
    return removed


def _joined(slices: Iterable[PoolSlice]) -> list[PoolSlice]:
    """Merges adjacent slices of one pool, and drops empty ones."""
    joined: list[PoolSlice] = []
    for part in slices:
        if joined and (joined[-1].pool, joined[-1].stop) == (part.pool, part.start):
            joined[-1] = joined[-1]._replace(stop=part.stop)
        elif part.size:
            joined.append(part)
    return joined
