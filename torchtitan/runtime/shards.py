"""Which part of a tensor this rank holds."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part, which shares the tensor's memory and is outside autograd."""
    with torch.no_grad():
        shard = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        # torchao wraps a weight that FSDP gathers in float8, and the wrapper has no memory of its own.
        return getattr(shard, "_tensor", shard).detach()


def chunk_range(whole: range, parts: int, index: int) -> range:
    """Splits as `torch.chunk` does, so the last parts may be short or empty."""
    size = math.ceil(len(whole) / parts)
    return whole[index * size : (index + 1) * size]


def _splits(tensor: torch.Tensor) -> list[tuple[int | None, int, int]]:
    """Lists for each mesh dimension the tensor dimension that it shards, its size, and this rank's index in it."""
    if not isinstance(tensor, DTensor):
        return []
    mesh, dims = tensor.device_mesh, (getattr(placement, "dim", None) for placement in tensor.placements)
    return list(zip(dims, mesh.shape, mesh.get_coordinate() or (), strict=True))


def local_box(tensor: torch.Tensor) -> tuple[range, ...]:
    """Returns the indices that this rank holds, along each dimension."""
    box = [range(size) for size in tensor.shape]
    # Tensor parallelism, last in the mesh, shards first; FSDP then shards what is left.
    for dim, parts, index in reversed(_splits(tensor)):
        if dim is not None:
            box[dim] = chunk_range(box[dim], parts, index)
    assert tuple(map(len, box)) == local(tensor).shape, "the tensor is not sharded as its placements say"
    return tuple(box)


def shard_count(tensor: torch.Tensor) -> int:
    return math.prod(parts for dim, parts, _ in _splits(tensor) if dim is not None)


def is_first_replica(tensor: torch.Tensor) -> bool:
    return all(index == 0 for dim, _, index in _splits(tensor) if dim is None)


def offloaded_from(weights: Iterable[torch.Tensor]) -> torch.device | None:
    """Returns the device that computes with the weights, if FSDP keeps their shards on the host."""
    for weight in weights:
        if isinstance(weight, DTensor) and local(weight).device.type != weight.device_mesh.device_type:
            return torch.device(weight.device_mesh.device_type)
    return None


@contextlib.contextmanager
def visiting(tensors: Mapping[str, torch.Tensor], device: torch.device | None) -> Iterator[dict[str, torch.Tensor]]:
    """Lends copies on the device, and starts to copy them back. The host must wait for the device before it reads."""
    copies = {name: tensor.to(device, non_blocking=True, copy=True) for name, tensor in tensors.items()}
    yield copies
    for name, copy in copies.items():
        tensors[name].copy_(copy, non_blocking=True)
