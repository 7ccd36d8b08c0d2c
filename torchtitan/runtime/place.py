"""Where this process stands among the ranks, as its launcher describes it."""

import contextlib
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Place:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_environment(cls) -> "Place":
        def number(name: str, default: int) -> int:
            return int(os.environ.get(name, default))

        return cls(number("RANK", 0), number("WORLD_SIZE", 1), number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1))


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def thread_count(local_ranks: int) -> int:
    """An equal share of the cores, unless `OMP_NUM_THREADS` asks for another number."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 when the user has not. Our own launcher sets the share first, and says so.
    from_torchrun = asked == "1" and local_ranks > 1 and "TORCHTITAN_LAUNCHER" not in os.environ
    if asked.isdecimal() and int(asked) > 0 and not from_torchrun:
        return int(asked)
    return max(1, usable_cores() // local_ranks)


def host_memory() -> int:
    """Within the container's limit."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else sys.maxsize)
