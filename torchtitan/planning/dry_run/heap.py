"""Measures how far a CPU's heap grows in a step. The trainer never gives it back, so it all stays resident."""

from collections.abc import Sequence

import psutil
import torch

from torchtitan.kernels.arena import use_arena
from torchtitan.runtime.device import keep_freed_memory

# In glibc's heap, which serves if the arena cannot be built, the gaps multiply for a few steps.
_STEPS = 4
_LARGE = 2**18


def heap_growth(changes: Sequence[tuple[int, int]], keeps_freed: bool) -> int:
    """Replays each (block, new size) on the real allocator. No page is touched, so that takes only address space."""
    if keeps_freed:
        keep_freed_memory()
        use_arena()
    process = psutil.Process()
    held: dict[int, torch.Tensor] = {}
    start = highest = _mapped(process)
    for _ in range(_STEPS):
        for block, size in changes:
            held.pop(block, None)
            if size:
                held[block] = torch.empty(size, dtype=torch.uint8)
            if size >= _LARGE:
                highest = max(highest, _mapped(process))
    return highest - start


def _mapped(process: psutil.Process) -> int:
    """Returns the process's mapped bytes, which on Linux leave out addresses that are only reserved."""
    sizes = process.memory_info()
    return getattr(sizes, "data", sizes.vms)
