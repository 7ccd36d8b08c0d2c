"""Loads all ranks' shards. A replicated shard is read by one rank, which sends it to the others."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.checkpoint.tensors import TensorShard, TensorShards, TensorSource
from torchtitan.progress import advance
from torchtitan.runtime.keyed_seeds import derive_seed
from torchtitan.runtime.world import World


def read_once(
    source: TensorSource, weights: Mapping[str, Tensor], state: Mapping[str, TensorShards], world: World
) -> None:
    """Fills the shards in `state`. All ranks call it together, and all raise what any read raised.

    `state` has the shards to fill for each of `weights`. Each is sharded as that weight is, or is one number.
    """
    readers = {name: _readers(name, weights[name]) for name in state}
    own: dict[str, TensorShard] = {}
    for name, shards in state.items():
        weight = weights[name]
        if not isinstance(weight, DTensor):
            own |= shards
        elif all(weight.device_mesh.get_local_rank(axis) == reader for axis, reader in readers[name].items()):
            is_first = TensorShard.of(weight).is_first
            own |= {key: shard for key, shard in shards.items() if shard.box or is_first}
    with world.raise_on_all_ranks():
        source.read(own)

    numbers = world.merge({key: shard.values.item() for key, shard in own.items() if not shard.box})
    for name, shards in state.items():
        for key, shard in shards.items():
            if not shard.box:
                shard.values.fill_(numbers[key])
            elif shard.values.numel():
                _share(shard.values, weights[name], readers[name])


def _readers(name: str, weight: Tensor) -> dict[int, int]:
    """Says which replica reads, for each mesh dimension that holds replicas.

    The matrices are spread over them. The rest is too small to be worth opening the file for.
    """
    if not isinstance(weight, DTensor):
        return {}
    mesh = weight.device_mesh
    axes = [
        axis for axis, placement in enumerate(weight.placements) if placement.is_replicate() and mesh.size(axis) > 1
    ]
    return {axis: derive_seed(name, axis) % mesh.size(axis) if weight.ndim > 1 else 0 for axis in axes}


def _share(values: Tensor, weight: Tensor, readers: Mapping[int, int]) -> None:
    if not readers:
        return
    assert isinstance(weight, DTensor)
    travelling = values.to(weight.device_mesh.device_type).contiguous()  # what is offloaded goes through the device
    for axis, reader in readers.items():
        dist.broadcast(travelling, group=weight.device_mesh.get_group(axis), group_src=reader)
    if travelling is not values:
        values.copy_(travelling)
    advance()
