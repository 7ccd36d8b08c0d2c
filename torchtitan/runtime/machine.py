"""What this machine offers a job: its device, cores, memory and open files. Importing it does not load PyTorch."""

import contextlib
import math
import os
import resource
import sys
from dataclasses import astuple
from pathlib import Path

import psutil

from torchtitan.errors import InputError
from torchtitan.layout.degrees import Layout
from torchtitan.runtime.environment import LAUNCHER


def detect_device(asked: str) -> str:
    """Returns `cpu`, or `cuda` and the first GPU's name. `asked` is `job.device`."""
    if asked == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return f"cuda {torch.cuda.get_device_name(0)}"
    return "cpu" if asked == "auto" else "cuda"


def gpu_count(asked: str) -> int:
    """Counts the GPUs that a job could use. `asked` is `job.device`."""
    if asked == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def usable_cores() -> int:
    """Counts the physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def thread_count(local_ranks: int) -> int:
    """Returns a rank's equal share of the cores, unless `OMP_NUM_THREADS` asks for another number."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 when the user has not. Our own launcher sets the share first, and sets `LAUNCHER`.
    from_torchrun = asked == "1" and local_ranks > 1 and LAUNCHER not in os.environ
    if asked.isdecimal() and int(asked) > 0 and not from_torchrun:
        return int(asked)
    return max(1, usable_cores() // local_ranks)


def host_memory() -> int:
    """Returns the bytes of memory, within the container's limit."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().total, int(text) if text.isdecimal() else sys.maxsize)


HOW_TO_RAISE_LIMIT = (
    "Raise it with `ulimit -n` as root, `docker run --ulimit nofile=`, or LimitNOFILE of the Slurm daemon."
)
_STORE_CONNECTIONS = 2  # for each rank and each launcher: its own, and one for heartbeats
_MOST = 2**20  # Linux's usual ceiling, for where the hard limit is infinite
_BASE = 128  # libraries, logs, data files, the control channels and the store
_SPARE = 32
_PER_GPU_RANK = 512  # NCCL's sockets and memory handles; an estimate


def raise_descriptor_limit() -> int:
    """Raises the soft limit, which is often 1,024, to the hard one. Returns the limit that then holds."""
    soft, hard = (_MOST if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < hard:
        with contextlib.suppress(ValueError, OSError):  # macOS refuses more than a ceiling of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return hard
    return soft


def check_room_for_group(ranks: int) -> None:
    """Refuses a gloo group for which sockets are lacking, since it would fail half-way and leave others waiting."""
    if ranks > 1:
        _check_room(f"A rank of {ranks}", ranks)


def check_room_for_store(ranks: int, launchers: int) -> None:
    """Raises `InputError` if this process cannot hold all the connections to the store that it is about to serve."""
    _check_room(f"The first launcher of {ranks} ranks", _STORE_CONNECTIONS * (ranks + launchers))


def _check_room(who: str, more: int) -> None:
    limit, needed = raise_descriptor_limit(), psutil.Process().num_fds() + more + _SPARE
    if needed > limit:
        raise InputError(
            f"{who} needs at least {needed} open files and sockets, but the hard limit is {limit}. {HOW_TO_RAISE_LIMIT}"
        )


def descriptors_needed(layout: Layout, on_gpu: bool, streaming: int) -> int:
    """Estimates how many files and sockets the busiest process opens, given those that a rank's streams take."""
    if on_gpu:
        sockets = _PER_GPU_RANK if layout.ranks > 1 else 0
    else:  # gloo connects every pair of a group: the default one, the mesh's own, and those that `Meshes` derives
        dp = layout.dp_replicate * layout.dp_shard
        sizes = (layout.ranks, *astuple(layout), dp, layout.dp_shard * layout.cp, dp * layout.cp)
        sockets = sum(size - 1 for size in sizes)
    return _BASE + max(sockets + streaming, _STORE_CONNECTIONS * layout.ranks)
