"""Initial weights as a function of the seed, the parameter's name and the position in it."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchtitan.models.specs.params import Init
from torchtitan.progress import advance
from torchtitan.runtime.keyed_seeds import keyed_generator
from torchtitan.runtime.shards import local, local_box

# Each block of rows has a generator of its own. Changing this changes every seed's weights.
_BLOCK_ELEMENTS = 2**16
# How many blocks a rank generates before it copies them: enough for its threads, and for a fast copy to a GPU.
BATCH_BLOCKS = 64
# In standard deviations. A normal value lies beyond it once in 10**88, so such a limit needs no check.
_OUT_OF_REACH = 20


@dataclass(frozen=True)
class RowBlocks:
    """The blocks of rows of one parameter. Each is known by its first row."""

    name: str
    shape: torch.Size
    init: Init
    seed: int

    @property
    def height(self) -> int:
        return max(1, _BLOCK_ELEMENTS // math.prod(self.shape[1:]))

    def touching(self, rows: range) -> range:
        return range(rows.start // self.height * self.height, rows.stop, self.height)

    def buffer(self, blocks: int, device_type: str) -> torch.Tensor:
        """Returns host memory for so many blocks, pinned if they are bound for a GPU."""
        size = (blocks * self.height, *self.shape[1:])
        return torch.empty(size, dtype=torch.float32, device="cpu", pin_memory=device_type == "cuda")

    def generate(self, tops: range, out: torch.Tensor) -> None:
        """Writes the blocks at `tops` into the first rows of `out`, on PyTorch's number of threads."""
        rows, height = out.numpy(), self.height

        def generate_one(top: int) -> None:
            block = rows[top - tops.start :][: min(height, self.shape[0] - top)]
            generator = keyed_generator(self.seed, self.name, top)
            if self.init.function:
                index = np.arange(block.size).reshape(block.shape) + top * math.prod(self.shape[1:])
                block[...] = self.init.function(generator.random(block.shape), index)
            else:
                _sample(generator, self.init, block)

        if len(tops) > 1 and torch.get_num_threads() > 1:
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                list(threads.map(generate_one, tops))
        else:
            for top in tops:
                generate_one(top)
        advance()


def fill(parameter: torch.Tensor, name: str, init: Init, seed: int) -> None:
    """Generates only the blocks of rows that this rank's shard touches."""
    fill_shard(local(parameter), parameter.shape, local_box(parameter), name, init, seed)


def fill_shard(
    shard: torch.Tensor, shape: torch.Size, box: tuple[range, ...], name: str, init: Init, seed: int
) -> None:
    """`shard` holds the indices `box` of a parameter of that `shape`."""
    if init.is_constant or shard.numel() == 0:
        shard.fill_(init.mean)
        return
    if not shape:
        shard, shape, box = shard.view(1), torch.Size([1]), (range(1),)
    if not init.stacked:
        _fill_rows(shard, RowBlocks(name, shape, init, seed), box)
        return
    for index, matrix in zip(box[0], shard, strict=True):
        _fill_rows(matrix, RowBlocks(f"{name}.{index}", shape[1:], init, seed), box[1:])


def _fill_rows(shard: torch.Tensor, blocks: RowBlocks, box: tuple[range, ...]) -> None:
    tops = blocks.touching(box[0])
    buffer = blocks.buffer(min(BATCH_BLOCKS, len(tops)), shard.device.type)
    for first in range(0, len(tops), BATCH_BLOCKS):
        blocks.generate(tops[first : first + BATCH_BLOCKS], buffer)
        copy_rows(buffer, tops[first], shard, box)


def copy_rows(rows: torch.Tensor, top: int, shard: torch.Tensor, box: tuple[range, ...]) -> None:
    """`rows` are a parameter's whole rows from `top` on. Copies what lies in `box` to the shard that holds it."""
    start, stop = max(top, box[0].start), min(top + len(rows), box[0].stop)
    # A strided copy to a GPU would go through pageable memory, so the columns are sliced on the GPU.
    wanted = rows[start - top : stop - top].to(shard.device) if rows.is_cpu else rows[start - top : stop - top]
    columns = (slice(axis.start, axis.stop) for axis in box[1:])
    shard[start - box[0].start : stop - box[0].start] = wanted[(slice(None), *columns)]


def _sample(generator: np.random.Generator, init: Init, values: np.ndarray) -> None:
    generator.standard_normal(out=values, dtype=np.float32)
    if (bound := init.limit / init.std) < _OUT_OF_REACH:
        flat = values.reshape(-1)
        outside = np.flatnonzero(np.abs(flat) > bound)
        while len(outside):
            flat[outside] = again = generator.standard_normal(len(outside), dtype=np.float32)
            outside = outside[np.abs(again) > bound]
    values *= np.float32(init.std)
    values += np.float32(init.mean)  # even a mean of 0 changes bits, those of -0.0


@contextlib.contextmanager
def only_parameters_on_meta(seed: int) -> Iterator[None]:
    """Moves each parameter to the meta device as it is made. Buffers get their values, random ones from `seed`."""
    hook: Any = _to_meta
    with nn.modules.module.register_module_parameter_registration_hook(hook), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
    return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)
