"""Which source gives each sample of a mixture. The order is deterministic."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


def quotas_of(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the proportion of the weights as they were written: 0.7 and 0.3 are 7 and 3."""
    exact = [Fraction(repr(weight)) for weight in weights]
    whole = [int(weight * math.lcm(*(weight.denominator for weight in exact))) for weight in exact]
    return [number // math.gcd(*whole) for number in whole]


def next_sources(quotas: Sequence[int], drawn: Sequence[int], count: int) -> np.ndarray:
    """The sources of the `count` samples that follow, once each source has given `drawn`.

    This is Balinski and Young's quota method: of the sources that are not ahead of their share, the one whose next
    sample is due first. Each is then always less than one sample from its share of all that have been drawn.
    """
    if len(quotas) == 1:
        return np.zeros(count, np.int64)
    counts, total, period, order = list(drawn), sum(quotas), math.lcm(*quotas), []
    gaps = [period // quota for quota in quotas]
    for number in range(sum(counts) + 1, sum(counts) + count + 1):
        ready = (source for source, quota in enumerate(quotas) if counts[source] * total < number * quota)
        order.append(min(ready, key=lambda source: (counts[source] + 1) * gaps[source]))
        counts[order[-1]] += 1
    return np.array(order)
