"""Transforms each whole matrix once in the job, however it is sharded, and gives every rank its shard of the result.

A matrix has one owner among all the ranks that hold a part or a copy of it. In the owner's replica, an all-to-all
along each mesh dimension that splits it joins its shards, FSDP's first. The result goes back the same way, and is
broadcast to the other replicas.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan.optim.hops import Hop, HopSplit, Pieces
from torchtitan.optim.owners import MatrixRange, MatrixStack, assign_matrices
from torchtitan.runtime.shards import local

# For a group too large for one all-to-all: the groups of its neighbouring ranks, and of those that lie that far apart.
Levels = Mapping[dist.ProcessGroup, tuple[dist.ProcessGroup, dist.ProcessGroup]]


class _Route(NamedTuple):
    splitting: tuple[dist.ProcessGroup, ...]  # innermost first
    replicating: tuple[dist.ProcessGroup, ...]
    # Ranks with different experts do not work together, so one's experts must not sway the plan of what they share.
    dividing: tuple[dist.ProcessGroup, ...]


@dataclass(frozen=True)
class _OwnerGroup:
    """The ranks that hold some parameters between them, and which of them transforms each matrix."""

    hops: list[Hop]
    replicating: tuple[dist.ProcessGroup, ...]
    rounds: list[list[MatrixRange]]

    def replica_of(self, run: MatrixRange) -> tuple[int, ...]:
        """Returns the replica that holds the owner, which the lowest digits of the owner's number give."""
        sizes = [group.size() for group in self.replicating]
        return tuple(run.owner // math.prod(sizes[:axis]) % size for axis, size in enumerate(sizes))


class MatrixExchange:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        cost: Callable[[int, int], float],
        dtype: torch.dtype,
        bucket: int,
        levels: Levels | None = None,
    ) -> None:
        """A weight is a matrix, or a stack of them. With offload it is on the host, and its mesh's device computes."""
        first = next(iter(weights.values()))
        self._device = torch.device(first.device_mesh.device_type) if isinstance(first, DTensor) else first.device
        self._dtype, self._shards = dtype, {name: _stacked(local(weight)).shape for name, weight in weights.items()}
        by_route: dict[_Route, dict[str, list[HopSplit]]] = {}
        for name, weight in weights.items():
            route, splits = _route_of(weight, levels or {})
            by_route.setdefault(route, {})[name] = splits
        self._teams = []
        for route, members in by_route.items():
            owners, hops = math.prod(group.size() for group in route.replicating), []
            for index, group in enumerate(route.splitting):
                hops.append(Hop(group, owners, {name: splits[index] for name, splits in members.items()}))
                owners *= group.size()
            stacks = {name: MatrixStack(self._shards[name][0], _matrix_shape(weights[name])) for name in members}
            self._teams.append(_OwnerGroup(hops, route.replicating, assign_matrices(stacks, owners, cost, bucket)))

    @property
    def all_to_all_groups(self) -> list[dist.ProcessGroup]:
        return list(dict.fromkeys(hop.group for team in self._teams for hop in team.hops))

    def run(
        self,
        shards: dict[str, Tensor],
        transform: Callable[[Tensor], Tensor],
        deliver: Callable[[str, slice | None, Tensor], None],
    ) -> None:
        """All ranks call it together, with their shard of every weight's input. It empties `shards` as it goes.

        `deliver(name, index, result)` gets this rank's shard of the results for `weight[index]`.
        """
        stacks = {name for name, shard in shards.items() if shard.ndim == 3}
        left = Counter(run.name for team in self._teams for runs in team.rounds for run in runs)

        def take(run: MatrixRange) -> Tensor:
            left[run.name] -= 1
            return _stacked(shards[run.name] if left[run.name] else shards.pop(run.name))[run.start : run.stop]

        def give(pieces: Pieces) -> None:
            for run, piece in pieces.items():
                deliver(run.name, slice(run.start, run.stop) if run.name in stacks else None, piece)

        for team in self._teams:
            _overlap(self._round(team, runs, take, transform, give) for runs in team.rounds)
        shards.clear()

    def _round(
        self,
        team: _OwnerGroup,
        runs: list[MatrixRange],
        take: Callable[[MatrixRange], Tensor],
        transform: Callable[[Tensor], Tensor],
        give: Callable[[Pieces], None],
    ) -> Iterator[None]:
        """Gathers, transforms and returns one round's matrices. It yields whenever data travels."""
        here = tuple(group.rank() for group in team.replicating)
        pieces = {run: take(run) for run in runs}
        pieces = {run: piece for run, piece in pieces.items() if team.replica_of(run) == here}
        way_back = []
        for hop in team.hops:
            way_back.append((hop, list(pieces)))
            pieces = yield from hop.gather(pieces, self._dtype, self._device)
        pieces = self._transformed(pieces, transform)
        for hop, passing in reversed(way_back):
            pieces = yield from hop.scatter(pieces, passing, self._dtype, self._device)
        if not team.replicating:
            give(pieces)
            return
        # One replica's results at a time, with the next one's under way: together they could be the whole model.
        by_replica = itertools.groupby(sorted(runs, key=team.replica_of), key=team.replica_of)
        broadcasts = (self._broadcast(team, replica, list(its), pieces) for replica, its in by_replica)
        arriving = next(broadcasts, None)
        yield
        while arriving:
            (work, results), arriving = arriving, next(broadcasts, None)
            work.wait()
            give(results)

    def _transformed(self, pieces: Pieces, transform: Callable[[Tensor], Tensor]) -> Pieces:
        """Transforms the pieces in one batch for each shape, and empties `pieces`."""
        by_shape: dict[torch.Size, list[MatrixRange]] = {}
        for run, piece in pieces.items():
            by_shape.setdefault(piece.shape[1:], []).append(run)
        results: Pieces = {}
        for shape, runs in by_shape.items():
            counts = [run.stop - run.start for run in runs]
            batch = torch.empty(sum(counts), *shape, dtype=self._dtype, device=self._device)
            for run, part in zip(runs, batch.split(counts), strict=True):
                part.copy_(pieces.pop(run), non_blocking=True)
            results |= zip(runs, transform(batch).split(counts), strict=True)
        return results

    def _broadcast(
        self, team: _OwnerGroup, replica: tuple[int, ...], runs: list[MatrixRange], own: Pieces
    ) -> tuple[Any, Pieces]:
        """Starts to send the results of `runs` from that replica to the others."""
        shapes = [(run.stop - run.start, *self._shards[run.name][1:]) for run in runs]
        sizes = [math.prod(shape) for shape in shapes]
        flat = torch.empty(max(1, sum(sizes)), dtype=self._dtype, device=self._device)
        parts = flat[: sum(sizes)].split(sizes)
        results = {run: part.view(shape) for run, part, shape in zip(runs, parts, shapes, strict=True)}
        for run in runs:
            if run in own:
                results[run].copy_(own.pop(run))
        here, work = tuple(group.rank() for group in team.replicating), None
        for axis, group in enumerate(team.replicating):
            if here[axis + 1 :] == replica[axis + 1 :]:  # only then has one of this group got them yet
                if work:
                    work.wait()
                work = dist.broadcast(flat, group=group, group_src=replica[axis], async_op=True)
        return work, results


def _overlap(rounds: Iterable[Iterator[None]]) -> None:
    """Starts a round each turn, and moves every unfinished one on to its next pause.

    The newest goes first, so that its data travels while an older one computes. All ranks keep the same order.
    """
    active: list[Iterator[None]] = []
    waiting = iter(rounds)
    while active := [*itertools.islice(waiting, 1), *active]:
        active = [each for each in active if next(each, True) is None]


def _stacked(shard: Tensor) -> Tensor:
    return shard if shard.ndim == 3 else shard[None]


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return weight.size(-2), weight.size(-1)


def _route_of(weight: Tensor, levels: Levels) -> tuple[_Route, list[HopSplit]]:
    if not isinstance(weight, DTensor):
        return _Route((), (), ()), []
    mesh, held = weight.device_mesh, list(_matrix_shape(weight))
    splitting, replicating, dividing, splits = [], [], [], []
    # Tensor parallelism, last in the mesh, shards first; FSDP then shards what is left.
    for axis in reversed(range(mesh.ndim)):
        if mesh.size(axis) == 1:
            continue
        group, dim = mesh.get_group(axis), getattr(weight.placements[axis], "dim", None)
        if dim is None:
            replicating.append(group)
        elif (dim := dim + 3 - weight.ndim) == 0:
            dividing.append(group)
        else:
            chunk, within = math.ceil(held[dim - 1] / group.size()), group.size()
            for level in reversed(levels.get(group, (group,))):
                within //= level.size()
                own = min(within * chunk, max(0, held[dim - 1] - level.rank() * within * chunk))
                splitting.append(level)
                splits.append(HopSplit(dim, (held[0], held[1]), within * chunk, own))
                held[dim - 1] = own
    assert tuple(held) == _matrix_shape(local(weight)), "the weight is not sharded as its placements say"
    return _Route(tuple(reversed(splitting)), tuple(replicating), tuple(dividing)), splits[::-1]
