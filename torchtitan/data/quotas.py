"""Which source gives each sample of a mixture. The order is deterministic."""

import functools
import heapq
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_LONGEST_WALK = 4096  # turns


def quotas_of(weights: Sequence[float]) -> list[int]:
    """Returns the smallest whole numbers in the proportion of the written weights: 7 and 3 for 0.7 and 0.3."""
    exact = [Fraction(repr(weight)) for weight in weights]
    denominator = math.lcm(*(weight.denominator for weight in exact))
    whole = [int(weight * denominator) for weight in exact]
    common = math.gcd(*whole)
    return [number // common for number in whole]


class _Turns:
    """Tells when a source that has given `count` samples may give its next, and when it must. Turns count from 1."""

    def __init__(self, quotas: Sequence[int]) -> None:
        self.sources = [source for source, quota in enumerate(quotas) if quota]
        self.total, period = sum(quotas), math.lcm(*filter(None, quotas))
        self._quotas, self._gaps = quotas, [period // quota if quota else 0 for quota in quotas]

    def ready(self, source: int, count: int) -> int:
        return count * self.total // self._quotas[source] + 1

    def all_ready(self, source: int, counts: range) -> np.ndarray:
        """Returns `ready` for each of those counts, less that of the first."""
        quota, steps = self._quotas[source], np.arange(len(counts))
        if (len(counts) + 1) * self.total >= 2**63:
            steps = steps.astype(object)
        return ((steps * self.total + counts.start * self.total % quota) // quota).astype(np.int64)

    def due(self, source: int, count: int) -> int:
        """Returns the deadline of its next sample, in a unit in which that is a whole number."""
        return (count + 1) * self._gaps[source]


def next_sources(quotas: Sequence[int], given: Sequence[int], count: int) -> np.ndarray:
    """Returns the sources of the `count` samples that follow, once each source has given as many as `given` says.

    This is Balinski and Young's quota method: of the sources that are not ahead of their share, the one whose next
    sample is due first. Each is then always less than one sample from its share of all so far.
    """
    turns, counts, order = _Turns(quotas), list(given), []
    if len(turns.sources) == 1:
        return np.full(count, turns.sources[0])
    ahead, ready = sorted((turns.ready(source, counts[source]), source) for source in turns.sources), list[tuple]()
    for turn in range(sum(counts) + 1, sum(counts) + count + 1):
        while ahead and ahead[0][0] <= turn:
            _, source = heapq.heappop(ahead)
            heapq.heappush(ready, (turns.due(source, counts[source]), source))
        _, source = heapq.heappop(ready)
        order.append(source)
        counts[source] += 1
        heapq.heappush(ahead, (turns.ready(source, counts[source]), source))
    return np.array(order, np.int64)


def counts_after(quotas: Sequence[int], count: int) -> list[int]:
    """Returns what each source gives of the first `count` samples of `next_sources`, without going through them.

    Each gives its share rounded down, or one more. The extra samples go to those that are due first, provided that
    a turn was free for them after they became ready.
    """
    # Several tiny weights make a long search, which the counts that are close to each other then share.
    start = count - count % _LONGEST_WALK
    if start == count or count - _search_start(_Turns(quotas), quotas, count) < 16 * _LONGEST_WALK:
        return list(_searched(tuple(quotas), count))
    counts = _searched(tuple(quotas), start)
    return (counts + np.bincount(next_sources(quotas, counts, count - start), minlength=len(quotas))).tolist()


def _search_start(turns: _Turns, quotas: Sequence[int], count: int) -> int:
    """Returns the turn from which `_searched` has to look.

    The earliest sources take no other's turn while their shares add up to less than one sample.
    Starting after them keeps a tiny weight, whose sample was ready long ago, from lengthening the search.
    """
    shares = [(source, *divmod(count * quotas[source], turns.total)) for source in turns.sources]
    behind = sorted((turns.ready(source, whole), part) for source, whole, part in shares if part)
    owed = itertools.accumulate(part for _, part in behind)
    return next((ready for (ready, _), total in zip(behind, owed, strict=True) if total > turns.total), count)


@functools.lru_cache(64)
def _searched(quotas: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Computes `counts_after`.

    With the quotas 7 and 3, the first 4 samples have the shares 2.8 and 1.2. Rounding down leaves one sample over. The
    first source gets it, since its third is due at 3/7 and the other's second only at 2/3.
    """
    turns = _Turns(quotas)
    counts = [count * quota // turns.total for quota in quotas]
    behind = [source for source in turns.sources if count * quotas[source] % turns.total]
    first = _search_start(turns, quotas, count)
    unneeded = np.ones(count - first + 1, np.int32)
    for source in turns.sources:
        if earlier := range(-(-(first - 1) * quotas[source] // turns.total), counts[source]):
            unneeded[turns.ready(source, earlier.start) - first + turns.all_ready(source, earlier)] -= 1
    # For each turn from `first`: how many from there on are not needed by the samples that became ready since.
    free = unneeded[::-1].cumsum(dtype=np.int32)[::-1]
    extra = count - sum(counts)
    for source in sorted(behind, key=lambda source: (turns.due(source, counts[source]), source)):
        spanned = free[: max(0, turns.ready(source, counts[source]) - first + 1)]
        if extra and spanned.all():
            spanned -= 1
            counts[source], extra = counts[source] + 1, extra - 1
    return tuple(counts)
