"""The grid, with each rank on a thread."""

import collections
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.runtime.exchange import Exchange, lines_of


class Wire:
    """As with gloo, a send waits until it is received."""

    def __init__(self):
        self.sent, self.received, self.value = threading.Semaphore(0), threading.Semaphore(0), None


class Wires:
    def __init__(self, wires, members, rank):
        self._wires, self._members, self._rank = wires, members, rank

    def send(self, value, member):
        wire = self._wires[self._rank, self._members[member]]
        wire.value = value
        wire.sent.release()
        assert wire.received.acquire(timeout=60)

    def receive(self, member):
        wire = self._wires[self._members[member], self._rank]
        assert wire.sent.acquire(timeout=60)
        value = wire.value
        wire.received.release()
        return value


def on_threads(size, work):
    """Each rank's `work(exchange)`."""
    wires = {(rank, other): Wire() for rank in range(size) for line in lines_of(rank, size) for other in line}

    def run(rank):
        return work(Exchange(rank, size, lambda members: Wires(wires, members, rank)))

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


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
