"""Runs ranks as threads that exchange messages in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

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
