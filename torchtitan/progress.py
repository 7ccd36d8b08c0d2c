"""Lets long work tell the watchdog that it is advancing, or waiting on purpose. Any thread or loader worker may."""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator

_TIME = struct.Struct("d")
_until = mmap.mmap(-1, _TIME.size)  # shared with the loader workers, which are forked
_advanced = mmap.mmap(-1, _TIME.size)
_task = ""


def unshare() -> None:
    """Gives a forked rank its own counters, since it would otherwise take the other ranks' progress for its own."""
    global _until, _advanced
    _until, _advanced = mmap.mmap(-1, _TIME.size), mmap.mmap(-1, _TIME.size)


@contextlib.contextmanager
def task(name: str) -> Iterator[None]:
    """Names a part of a phase, such as `compiling`. After an error the name stays, so that a message can give it."""
    before = _task
    set_task(name)
    yield
    set_task(before)


def set_task(name: str) -> None:
    global _task
    _task = name
    advance()


def with_task(phase: str) -> str:
    return f"{phase} ({_task})" if _task else phase


def advance() -> None:
    """Call it when a piece of work is finished, such as a block written. Never call it from a loop that polls."""
    _TIME.pack_into(_advanced, 0, time.monotonic())


def last_advance() -> float:
    """Returns the time of the last `advance`, on the monotonic clock."""
    return _TIME.unpack(_advanced)[0]


def pause(seconds: float) -> None:
    """Sleeps, as between two tries at a server, and no timeout of this rank's counts that time."""
    _TIME.pack_into(_until, 0, max(*_TIME.unpack(_until), time.monotonic() + seconds))
    time.sleep(seconds)


def is_pausing() -> bool:
    return time.monotonic() < _TIME.unpack(_until)[0]
