"""Packs conversations into windows without splitting any."""

import bisect
from collections.abc import Sequence


def pack(lengths: Sequence[int], window: int) -> list[list[int]]:
    """For each window, the indices of its conversations. One that is too long gets a window to itself.

    This is best-fit decreasing: the longest goes first, into the window that it leaves with the least room. Windows,
    and the conversations in each, are then put in the order of the indices. Saved positions depend on the result.
    """
    count = len(lengths)
    packed: list[list[int]] = []
    rooms: list[int] = []  # sorted; each is a window's free tokens times `count`, plus its number
    for index in sorted(range(count), key=lengths.__getitem__, reverse=True):
        needed = min(lengths[index], window) * count
        if (at := bisect.bisect_left(rooms, needed)) < len(rooms):
            room = rooms.pop(at)
            packed[room % count].append(index)
        else:
            room = window * count + len(packed)
            packed.append([index])
        bisect.insort(rooms, room - needed)
    return sorted(map(sorted, packed))
