"""Finds the collectives that no compute overlaps, from the order that streams and events impose. No torch here."""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """The kinds of entry that `gpu.c` writes. A stream's and an event's numbers are their addresses."""

    RECORD = 0  # an event, on a stream
    WAIT = 1  # a stream waits for an event
    HOST_WAITS_FOR_STREAM = 2
    HOST_WAITS_FOR_EVENT = 3
    HOST_WAITS_FOR_DEVICE = 4
    COMPUTE = 5  # a matmul or attention. Copies and pointwise kernels are too short to hide a transfer.
    COLLECTIVE = 6
    END_OF_PASS = 7


class Entry(NamedTuple):
    kind: int
    stream: int = 0
    subject: int = 0  # an event, or the number of a collective


class Exposed(NamedTuple):
    collective: int
    segment: int  # each accumulation step is one, and the update is the last
    opens: bool  # it is launched before any compute of its segment
    closes: bool  # and after all of it


def exposed_collectives(entries: Iterable[Entry]) -> list[Exposed]:
    """A collective is hidden if compute is launched after it, on a stream that has not been made to wait for it."""
    # The collectives that all later work on a stream, or behind an event, has to wait for.
    streams: defaultdict[int, set[int]] = defaultdict(set)
    events: dict[int, set[int]] = {}
    in_flight: set[int] = set()  # and not yet hidden
    unhidden: dict[int, tuple[int, int]] = {}  # the segment of each, and the compute before it in that
    computed = [0]
    for kind, stream, subject in entries:
        if kind == Kind.COLLECTIVE:
            streams[stream].add(subject)
            in_flight.add(subject)
            unhidden[subject] = len(computed) - 1, computed[-1]
        elif kind == Kind.RECORD:
            streams[stream] &= in_flight
            events[subject] = set(streams[stream])
        elif kind == Kind.WAIT:
            streams[stream] |= events.get(subject, set())
        elif kind == Kind.COMPUTE:
            computed[-1] += 1
            for collective in in_flight - streams[stream]:
                del unhidden[collective]
            in_flight &= streams[stream]
        elif kind == Kind.HOST_WAITS_FOR_STREAM:
            in_flight -= streams[stream]
        elif kind == Kind.HOST_WAITS_FOR_EVENT:
            in_flight -= events.get(subject, set())
        elif kind == Kind.HOST_WAITS_FOR_DEVICE:
            in_flight.clear()
        else:
            computed.append(0)
    return [Exposed(each, part, not before, before == computed[part]) for each, (part, before) in unhidden.items()]
