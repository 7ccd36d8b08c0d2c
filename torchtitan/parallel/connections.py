"""Makes every communicator at start-up.

NCCL makes one at its first use, by a call that blocks with no timeout and allocates memory. In the middle of a pipeline
schedule that is at the peak of memory, and while other ranks wait for this one in other calls (pytorch#160210).
It does the same for each algorithm within a communicator, and chooses the algorithm by the collective and its size.
"""

import itertools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.parallel.pipeline import SharedParameter
from torchtitan.progress import advance
from torchtitan.runtime import compat
from torchtitan.runtime.device import synchronize
from torchtitan.runtime.mesh import Meshes

# Of a collective's whole payload: from where latency decides NCCL's choice, to where bandwidth does.
_BYTES = (2**12, 2**20, 2**24, 2**28)


def connect(
    meshes: Meshes,
    pipeline: PipelinePlan | None,
    shared: Iterable[SharedParameter],
    ring: bool,
    device: torch.device,
    bitwise: bool,
) -> None:
    """All ranks call it together. `ring` says whether context parallelism sends to neighbours."""
    used = (mesh.get_group() for mesh in (meshes.tp, meshes.cp, meshes.dp_shard_cp, meshes.dp_replicate, meshes.dp_cp))
    for group in dict.fromkeys([dist.group.WORLD, *used, meshes.pp.get_group()]):
        if group and group.size() > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=group)
            _finish(device)
    for mesh in (meshes.ep, meshes.expert_shard, meshes.expert_replicate):
        if mesh is not None and mesh.size() > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=mesh.get_group())
            _finish(device)
    if device.type == "cuda":
        _connect_algorithms(meshes, device)
    if meshes.ep is not None:
        connect_all_pairs([meshes.ep.get_group()], device)
    if bitwise:  # its ordered sums are all-to-alls
        connect_all_pairs(_groups(meshes.tp, None if ring else meshes.cp), device)
    if ring:
        size = meshes.cp.size()
        _connect_peers(
            meshes.cp.get_group(), [(rank, (rank + 1) % size) for rank in range(size)], device, unbatched=False
        )
    if pipeline:
        connect_stages(meshes, pipeline, shared, device)


def connect_stages(
    meshes: Meshes, pipeline: PipelinePlan, shared: Iterable[SharedParameter], device: torch.device
) -> None:
    owners = pipeline.stage_ranks
    pairs = [*itertools.pairwise(owners), *((owners[each.stage], owners[each.alias_stage]) for each in shared)]
    _connect_peers(meshes.pp.get_group(), pairs, device, unbatched=True)


def _connect_algorithms(meshes: Meshes, device: torch.device) -> None:
    """Warms up NCCL's algorithms. Each takes memory, so only groups that carry large tensors get them."""
    for group in _groups(meshes.tp, meshes.cp, meshes.dp_shard_cp, meshes.expert_shard):
        for size in _BYTES:
            shard = torch.zeros(max(1, size // 4 // group.size()), device=device)
            whole = shard.new_empty(group.size() * len(shard))
            compat.all_gather_single(whole, shard, group=group)
            compat.reduce_scatter_single(shard, whole, group=group)
            _finish(device)
    for group in _groups(meshes.tp, meshes.dp_replicate, meshes.expert_replicate):
        for size in _BYTES:
            dist.all_reduce(torch.zeros(size // 4, device=device), group=group)
            _finish(device)


def _groups(*meshes: DeviceMesh | None) -> list[dist.ProcessGroup]:
    return list(dict.fromkeys(mesh.get_group() for mesh in meshes if mesh is not None and mesh.size() > 1))


def connect_all_pairs(groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
    """Connects every pair of each group's ranks, which an all-to-all needs and an all-reduce does not do."""
    if device.type == "cuda":  # after the compiler's warm-up, the allocator holds a step's peak, and NCCL needs room
        torch.cuda.empty_cache()
    for group in groups:
        sent = torch.zeros(group.size(), device=device)
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
        _finish(device)


def _connect_peers(
    group: dist.ProcessGroup, pairs: Iterable[tuple[int, int]], device: torch.device, unbatched: bool
) -> None:
    """Connects the pairs for batched transfers, and with `unbatched`, for single ones, which have own communicators."""
    # All ranks take the pairs in one order, so none waits for a peer that is waiting for it elsewhere.
    for low, high in sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}):
        if group.rank() not in (low, high):
            continue
        peer = dist.get_global_rank(group, low + high - group.rank())
        actions = (dist.isend, dist.irecv) if group.rank() == low else (dist.irecv, dist.isend)
        transfers = [dist.P2POp(action, torch.zeros(1, device=device), peer, group) for action in actions]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        _finish(device)
        if unbatched:
            for transfer in transfers:
                transfer.op(transfer.tensor, peer, group).wait()
                _finish(device)


def _finish(device: torch.device) -> None:
    """Waits for the device, since making a communicator while another's kernel runs can deadlock."""
    synchronize(device)
    advance()
