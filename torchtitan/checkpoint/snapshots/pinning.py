"""Pinned host memory, which a GPU fills without holding up the host."""

import mmap
from pathlib import Path

import psutil
import torch
from torch import Tensor


def can_pin_files(folder: Path) -> bool:
    """Linux lets a device hold on to a file's pages only if it never has to write them back to a disk."""
    # Of two mounts in one place, the later one hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[place] for place in (folder, *folder.parents) if place in kinds), None) in ("tmpfs", "ramfs")


def anonymous_memory(size: int) -> Tensor:
    """Whole pages, to be pinned. PyTorch's own pinned memory would round the size up to a power of two."""
    return torch.frombuffer(mmap.mmap(-1, size + 1), dtype=torch.uint8)[:size]


def pin(memory: Tensor) -> None:
    if memory.nbytes:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))


def unpin(memory: Tensor) -> None:
    if memory.nbytes:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
