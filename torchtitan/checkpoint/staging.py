"""Holds a copy of a rank's shards in host memory that is allocated once. Asynchronous saves and snapshots use it."""

import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.format.index import ALIGNMENT
from torchtitan.checkpoint.tensors import Box, TensorShard, TensorShards
from torchtitan.progress import advance
from torchtitan.storage.files import file_system_type


class StagedShard(NamedTuple):
    """Says where in a buffer one shard lies. It has no tensor, so it can be sent to another process."""

    shape: torch.Size
    box: Box
    dtype: torch.dtype
    offset: int
    length: int

    @property
    def end(self) -> int:
        """The next shard begins at this offset, after the padding."""
        return self.offset + self.length + -self.length % ALIGNMENT

    def view(self, memory: Tensor) -> TensorShard:
        values = memory[self.offset : self.offset + self.length].view(self.dtype)
        return TensorShard(self.shape, self.box, values.view([len(axis) for axis in self.box]))


class StagingLayout:
    """Lays the shards that are not empty end to end, in `size` bytes."""

    def __init__(self, shards: TensorShards) -> None:
        self.places: dict[str, StagedShard] = {}
        self.size = 0
        for name, shard in shards.items():
            if length := shard.values.nbytes:
                self.places[name] = StagedShard(shard.shape, shard.box, shard.values.dtype, self.size, length)
                self.size = self.places[name].end


class StagingBuffer:
    """Shows `memory`, a tensor of bytes, as shards. A GPU fills a buffer with `pin` without holding up the host."""

    def __init__(self, layout: StagingLayout, memory: Tensor, pin: bool = False) -> None:
        self.memory, self._is_pinned = memory, pin and layout.size > 0
        self.shards = {name: place.view(memory) for name, place in layout.places.items()}
        if self._is_pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    def fill(self, shards: TensorShards) -> None:
        """Copies the shards in. On a GPU the caller must then wait for the current stream, which does the copies."""
        for name, staged in self.shards.items():
            staged.values.copy_(shards[name].values, non_blocking=True)
            advance()

    def close(self) -> None:
        if self._is_pinned:
            self._is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self.memory.data_ptr())


def map_memory(size: int, descriptor: int = -1) -> Tensor:
    """Maps `size` bytes of a file, or of anonymous memory. PyTorch's pinned memory would round up to a power of two.

    The file must be at least one byte longer, since an empty mapping is not allowed.
    """
    return torch.frombuffer(mmap.mmap(descriptor, size + 1), dtype=torch.uint8)[:size]


def can_pin_files(folder: Path) -> bool:
    """Linux lets a device hold on to a file's pages only if it never has to write them back to a disk."""
    return file_system_type(folder) in ("tmpfs", "ramfs")
