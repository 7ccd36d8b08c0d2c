"""Lets code that waits on purpose, such as between two tries at a server, tell the watchdog so."""

import mmap
import struct
import time

_TIME = struct.Struct("d")
_until = mmap.mmap(-1, _TIME.size)  # shared with the loader workers, which are forked


def pause(seconds: float) -> None:
    """Sleeps, and no timeout of this rank's counts that time."""
    _TIME.pack_into(_until, 0, max(*_TIME.unpack(_until), time.monotonic() + seconds))
    time.sleep(seconds)


def is_pausing() -> bool:
    return time.monotonic() < _TIME.unpack(_until)[0]
