"""The private parts of PyTorch that the watchdog uses."""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives

_WAIT_CODE: set[CodeType] = set()


@contextlib.contextmanager
def traced_waits() -> Iterator[None]:
    """Wraps `Work.wait` in Python, so that a wait shows in the stacks that another thread samples.

    The method is written in C++, and PyTorch's own pipelining and FSDP call it, so we cannot mark the calls instead.
    """
    original = dist.Work.wait

    def wait(self: dist.Work, *arguments: Any, **options: Any) -> bool:
        return original(self, *arguments, **options)

    _WAIT_CODE.add(wait.__code__)
    own_attribute = vars(dist.Work)["wait"]  # unlike `original`, it binds to an instance
    dist.Work.wait = wait  # type: ignore[method-assign]
    try:
        yield
    finally:
        dist.Work.wait = own_attribute  # type: ignore[method-assign]


def caller_of_wait(frame: FrameType) -> FrameType | None:
    """Returns the frame that called `Work.wait`, or None if the innermost frame given is not such a call."""
    if frame.f_code not in _WAIT_CODE or frame.f_back is None:
        return None
    return caller_of_wait(frame.f_back) or frame.f_back  # two watchdogs in one process wrap it twice


def is_collective_call(frame: FrameType) -> bool:
    """Whether a thread's innermost frame is inside one of PyTorch's collectives."""
    # A functional collective is one frame further out, beyond the operator's own call.
    frames = (each for each in (frame, frame.f_back) if each)
    modules = dist.distributed_c10d, _functional_collectives
    return any(each.f_globals is vars(module) for each in frames for module in modules)


def collectives_started() -> int:
    """Returns the number of collectives that this rank has issued, in all its groups."""
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # not every back end counts
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total


def flight_record(on_gpu: bool) -> bytes:
    """Returns NCCL's or gloo's latest collectives, as the pickle that `torchfrtrace` reads."""
    return getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if on_gpu else "_dump_fr_trace")()


def current_frames() -> dict[int, FrameType]:
    """Returns each thread's innermost frame, by the thread's id."""
    return sys._current_frames()
