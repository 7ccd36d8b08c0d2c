"""Initialises a job's weights. Ranks that need the same rows each generate a share, and exchange them."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from torchtitan.models.families import describe
from torchtitan.models.init import BATCH_BLOCKS, RowBlocks, copy_rows, fill
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime import compat
from torchtitan.runtime.shards import local, local_box

_GATHERED_BLOCKS = 128  # about 32 MiB on each device, unless more ranks than that share the rows


def initialise_weights(weights: Mapping[str, Tensor], recipe: Recipe) -> None:
    """All ranks call it together, each with its own weights."""
    config = recipe.config
    params = describe(recipe.shape, config.model.depth_init).params
    assert config.debug.seed is not None
    for name, weight in weights.items():
        init = params[name].init
        blocks = RowBlocks(name, weight.shape, init, config.debug.seed)
        has_blocks = not (init.is_constant or init.stacked)
        if has_blocks and isinstance(weight, DTensor) and (axes := _sharing_axes(weight, blocks)):
            _fill_together(weight, blocks, axes)
        else:
            fill(weight, name, init, config.debug.seed)


def _sharing_axes(weight: DTensor, blocks: RowBlocks) -> list[int]:
    """Returns the mesh dimensions that shard columns or hold replicas, innermost first, while all ranks get a block."""
    rows, axes, ranks = local_box(weight)[0], [], 1
    for axis in reversed(range(weight.device_mesh.ndim)):
        size, shards_rows = weight.device_mesh.size(axis), getattr(weight.placements[axis], "dim", None) == 0
        if rows and not shards_rows and ranks < ranks * size <= len(blocks.touching(rows)):
            axes.append(axis)
            ranks *= size
    return axes


def _fill_together(weight: DTensor, blocks: RowBlocks, axes: list[int]) -> None:
    """An all-gather moves more than an all-to-all would, but needs no NCCL connection that training does not."""
    mesh, shard, box = weight.device_mesh, local(weight), local_box(weight)
    ranks, tops = math.prod(map(mesh.size, axes)), blocks.touching(box[0])
    each = max(1, min(BATCH_BLOCKS, _GATHERED_BLOCKS // ranks, math.ceil(len(tops) / ranks)))
    buffer, index = blocks.buffer(each, mesh.device_type), _index_among(mesh, axes)
    # An offloaded shard is on the host, but its mesh's collectives run on the device.
    gathered = buffer.new_empty((ranks * len(buffer), *buffer.shape[1:]), device=mesh.device_type)
    for first in range(0, len(tops), each * ranks):
        blocks.generate(tops[first + index * each :][:each], buffer)
        rows = buffer.to(mesh.device_type)
        for axis in axes:
            size = len(rows) * mesh.size(axis)
            joined = gathered if size == len(gathered) else rows.new_empty((size, *rows.shape[1:]))
            compat.all_gather_single(joined, rows, group=mesh.get_group(axis))
            rows = joined
        copy_rows(rows, tops[first], shard, box)


def _index_among(mesh: DeviceMesh, axes: list[int]) -> int:
    """Returns where this rank's rows lie after gathering over those dimensions in turn."""
    index = 0
    for axis in reversed(axes):
        index = index * mesh.size(axis) + mesh.get_local_rank(axis)
    return index
