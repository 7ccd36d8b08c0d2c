"""The system's limit on open files and sockets."""

import contextlib
import resource

from torchtitan.runtime.place import Place

_MOST = 2**20  # Linux's usual ceiling, for where the hard limit is infinite
_BASE = 128  # libraries, logs, data files, the control channels and the store
_PER_GPU_RANK = 512  # NCCL's sockets and memory handles; an estimate


def raise_descriptor_limit() -> int:
    """Raises the soft limit, which is often 1,024, to the hard one. Returns the limit that then holds."""
    soft, hard = (_MOST if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < hard:
        with contextlib.suppress(ValueError, OSError):  # macOS refuses more than a ceiling of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            return hard
    return soft


def descriptors_needed(place: Place, on_gpu: bool, streams: bool) -> int:
    """About how many a rank opens. A CPU's default group, and the exchange of streamed samples, reach every rank."""
    whole_job_groups = (not on_gpu) + streams
    return _BASE + _PER_GPU_RANK * (on_gpu and place.ranks > 1) + whole_job_groups * (place.ranks - 1)
