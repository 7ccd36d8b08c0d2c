"""Shards any module over the ranks, for a loop of the user's own."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torchtitan.models.handwritten import find_blocks
from torchtitan.parallel.parts import self_contained

M = TypeVar("M", bound=nn.Module)


def shard(
    model: M,
    *,
    mesh: DeviceMesh | None = None,
    blocks: Iterable[nn.Module] | None = None,
    dtype: torch.dtype | None = None,
) -> M:
    """Applies FSDP in place, block by block. Call it on every rank with equal weights, before making the optimizer.

    `mesh` defaults to all ranks, on the model's device; one of two dimensions, replicas by shards, gives HSDP.
    `dtype` is the dtype to compute in. Weights are still stored, and gradients summed, in their own dtype.
    """
    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group. Start with torchrun, and call dist.init_process_group first.")
    first = next(model.parameters())
    options: dict[str, Any] = {
        "mesh": mesh or init_device_mesh(first.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=first.dtype),
    }
    for block in self_contained(model, find_blocks(model, blocks)):
        fully_shard(block, **options)
    fully_shard(model, **options)
    return model
