"""The grid, with each rank on a thread."""

import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.threaded_ranks import on_threads
from torchtitan.runtime.exchange import lines_of


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 15, 16, 61, 130])
def test_each_parcel_reaches_its_ranks_once_and_no_others(size):
    chance = random.Random(size)
    sent = [[(chance.sample(range(size), min(size, n)), (rank, n)) for n in (0, 1, 2, 9)] for rank in range(size)]
    results = on_threads(size, lambda own: (own.route(sent[own.rank]), own.gather([own.rank, own.rank + size])))
    for rank, (routed, gathered) in enumerate(results):
        assert sorted(routed) == [value for parcels in sent for ranks, value in parcels if rank in ranks]
        assert gathered == results[0][1]
    assert sorted(results[0][1]) == list(range(2 * size))


@given(st.integers(1, 4096))
def test_a_rank_has_few_neighbours(size):
    lines = [lines_of(rank, size) for rank in range(size)]
    assert all(len(line) == count for line, count in collections.Counter(x for own in lines for x in own).items())
    assert max(sum(len(line) - 1 for line in own) for own in lines) <= (21 if size <= 512 else 28)
