"""The system's limit on open files and sockets."""

import contextlib
import resource

import psutil

from torchtitan.errors import InputError
from torchtitan.runtime.place import Place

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
    """Before a gloo group of that size is made, which would otherwise fail half-way and leave the others waiting."""
    limit, needed = raise_descriptor_limit(), psutil.Process().num_fds() + ranks + _SPARE
    if ranks > 1 and needed > limit:
        raise InputError(
            f"A rank of {ranks} needs at least {needed} open files and sockets, but the hard limit is {limit}. "
            "Raise it with `ulimit -n` as root, `docker run --ulimit nofile=`, or LimitNOFILE of the Slurm daemon."
        )


def descriptors_needed(place: Place, on_gpu: bool, streams: bool) -> int:
    """About how many a rank opens. A CPU's default group, and the exchange of streamed samples, reach every rank."""
    whole_job_groups = (not on_gpu) + streams
    return _BASE + _PER_GPU_RANK * (on_gpu and place.ranks > 1) + whole_job_groups * (place.ranks - 1)
