"""The private parts of PyTorch that the watchdog uses."""

import contextlib
import sys
from types import FrameType

import torch
import torch.distributed as dist


def collectives_started() -> int:
    """The number of collectives that this rank has issued, in all its groups."""
    total = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # not every back end counts
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total


def flight_record(on_gpu: bool) -> bytes:
    """NCCL's or gloo's latest collectives, as the pickle that `torchfrtrace` reads."""
    return getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if on_gpu else "_dump_fr_trace")()


def current_frames() -> dict[int, FrameType]:
    """By thread."""
    return sys._current_frames()
