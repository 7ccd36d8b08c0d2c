"""Expert parallelism: each rank holds some whole experts, and tokens travel to them and back by all-to-all."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan.kernels.dispatch import Dispatcher, register_dispatcher
from torchtitan.kernels.exact_sums import GradientGrid
from torchtitan.kernels.experts import GroupedExperts, Routed
from torchtitan.kernels.permutation import Permutation, Presorted
from torchtitan.models.description import ModelDescription
from torchtitan.parallel.parts import sparse_layers


def apply_expert_parallel(
    model: nn.Module, description: ModelDescription, mesh: DeviceMesh, grid: GradientGrid | None = None
) -> None:
    """With a `grid`, the results are the bits of `keep_experts_local`, and the experts' gradients are float64 sums."""
    group = mesh.get_group()
    for moe in sparse_layers(model, description).values():
        for name, weight in list(moe.experts.named_parameters()):
            shards = distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
            setattr(moe.experts, name, nn.Parameter(shards, weight.requires_grad))
        held = moe.router.spec.n_experts // group.size()
        own = replace(moe.apply_experts.grouped, independent_rows=grid is not None)
        common = own, held, group, group.group_name, moe.router.round_robin
        dispatcher: Dispatcher = _AllToAll(*common) if grid is None else _BySource(*common, grid)
        moe.dispatcher = register_dispatcher(dispatcher)


def keep_experts_local(model: nn.Module, description: ModelDescription) -> None:
    """For `training.bitwise` without expert parallelism: each rank runs all the experts, whole, on its own tokens."""
    for moe in sparse_layers(model, description).values():
        moe.dispatcher = register_dispatcher(_Local(replace(moe.apply_experts.grouped, independent_rows=True)))


class _Transfer:
    """An all-to-all that has been started."""

    def __init__(self, rows: Tensor, leaving: list[int], arriving: list[int], group: dist.ProcessGroup) -> None:
        self._result = rows.new_empty(sum(arriving), rows.size(1))
        work = dist.all_to_all_single(self._result, rows, arriving, leaving, group=group, async_op=True)
        self._in_flight: tuple[Any, Tensor] | None = work, rows

    def wait(self) -> Tensor:
        """Returns the rows that arrived, and frees those that left. On CUDA only the stream waits."""
        if self._in_flight:
            self._in_flight[0].wait()
            self._in_flight = None
        return self._result


class _DispatchPlan(NamedTuple):
    """The sizes and order of one dispatch. A row is a token bound for one rank, and rows are sorted by rank."""

    group: dist.ProcessGroup
    permutation: Permutation
    sent: list[int]  # rows, for each rank
    received: list[int]

    def dispatch(self, rows: Tensor) -> _Transfer:
        return _Transfer(rows, self.sent, self.received, self.group)

    def combine(self, rows: Tensor) -> _Transfer:
        return _Transfer(rows, self.received, self.sent, self.group)


@dataclass(frozen=True)
class _AllToAll:
    """Sends a token once to each rank that holds any of its experts, which returns their weighted sum."""

    own: GroupedExperts
    held: int  # experts, on each rank
    group: dist.ProcessGroup = field(repr=False)
    group_name: str
    round_robin: bool

    def send(self, routed: Routed) -> Any:
        ranks, owners = self.group.size(), (routed.choices // self.held).sort().values
        repeated = owners.diff(prepend=torch.full_like(owners[:, :1], -1)) == 0
        permutation = Permutation.of(owners.masked_fill(repeated, ranks), ranks)
        chosen = owners.new_zeros(ranks).scatter_add_(0, owners.flatten(), torch.ones_like(owners).flatten())
        leaving = torch.stack([permutation.bounds.diff(), chosen], dim=1)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group)
        sizes = torch.cat([leaving[:, :1], arriving], dim=1).cpu()  # the layer's one wait for the device
        if self.round_robin:  # fake ranks and fake tensors have no counts to read
            sent, received, rows = _in_turn(*routed.choices.shape, self.held, ranks, self.group.rank())
        else:
            sent, received, rows = sizes.T.tolist()
        plan = _DispatchPlan(self.group, permutation.first(sum(sent)), sent, received)
        routing = torch.cat([routed.weights, routed.choices.to(routed.weights.dtype)], dim=1)
        return plan, *(plan.dispatch(plan.permutation.spread(each)) for each in (routed.x, routing)), sum(rows)

    def forward(self, sent: Any, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        plan, x, routing, rows = sent
        weights, choices = routing.wait().chunk(2, dim=1)
        own = choices.long() - self.group.rank() * self.held
        arrived = Routed(x.wait(), weights, own.where((own >= 0) & (own < self.held), self.held))
        out, kept = self.own.forward(arrived, matrices, rows)
        return plan.permutation.summed(plan.combine(out).wait()), (plan, arrived, kept)

    def backward(self, grad: Tensor, matrices: Sequence[Tensor], kept: Any, frozen: int) -> tuple[Any, list[Tensor]]:
        plan, arrived, own_kept = kept
        grad = plan.dispatch(plan.permutation.spread(grad)).wait()
        grads = self.own.backward(grad, arrived, matrices, own_kept, frozen)
        returning = plan.permutation, plan.combine(next(grads)), plan.combine(next(grads))
        return returning, list(grads)  # the matrices' own are computed meanwhile

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        permutation, grad_rows, grad_weights = returning
        return permutation.summed(grad_rows.wait()), permutation.summed(grad_weights.wait())


@dataclass(frozen=True)
class _BySource:
    """Sends a token once for each of its choices, and runs each source rank's rows as that rank would have.

    So each source gives its own term of the experts' gradients, and it adds a token's rows itself.
    """

    own: GroupedExperts
    held: int  # experts, on each rank
    group: dist.ProcessGroup = field(repr=False)
    group_name: str
    round_robin: bool
    grid: GradientGrid = field(repr=False)

    def send(self, routed: Routed) -> Any:
        ranks = self.group.size()
        permutation = Permutation.of(routed.choices, ranks * self.held)
        leaving = permutation.bounds.diff().view(ranks, self.held)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group)
        sizes = torch.stack([leaving, arriving]).sum(2).cpu()  # the layer's one wait for the device
        if self.round_robin:  # fake ranks and fake tensors have no counts to read
            owners = _owners_in_turn(len(routed.choices), routed.choices.size(1), self.held, ranks)
            sent = np.bincount(owners.ravel(), minlength=ranks).tolist()
            received = [sent[self.group.rank()]] * ranks
        else:
            sent, received = sizes.tolist()
        plan = _DispatchPlan(self.group, permutation, sent, received)
        x, weights = plan.dispatch(permutation.spread(routed.x)), plan.dispatch(permutation.sorted(routed.weights))
        return plan, x, weights, F.pad(arriving.cumsum(1), (1, 0))

    def forward(self, sent: Any, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        plan, *transfers, bounds = sent
        out, sources = torch.empty_like(transfers[0].wait()), []
        by_source = (each.split(plan.received) for each in (out, *(transfer.wait() for transfer in transfers)))
        for own_bounds, place, x, weights in zip(bounds, *by_source, strict=True):
            permutation = Presorted.within(own_bounds, len(x))
            arrived = Routed(x, weights, permutation.experts()[:, None])
            place[:], own_kept = self.own.forward_sorted(arrived, matrices, permutation)
            sources.append((arrived, own_kept))
        return plan.permutation.summed(plan.combine(out).wait()), (plan, sources)

    def backward(self, grad: Tensor, matrices: Sequence[Tensor], kept: Any, frozen: int) -> tuple[Any, list[Tensor]]:
        plan, sources = kept
        grad = plan.dispatch(plan.permutation.spread(grad)).wait()
        grad_rows, grad_weights = torch.empty_like(grad), []
        totals = [each.new_zeros(each.shape, dtype=torch.float64) for each in matrices[frozen:]]
        for (arrived, own_kept), own_grad, place in zip(
            sources, grad.split(plan.received), grad_rows.split(plan.received), strict=True
        ):
            grads = self.own.backward(own_grad, arrived, matrices, own_kept, frozen)
            place[:] = next(grads)
            grad_weights.append(next(grads))
            for total, term in zip(totals, grads, strict=True):
                total += self.grid.round(term, widen=False)
        return (plan.permutation, plan.combine(grad_rows), plan.combine(torch.cat(grad_weights))), totals

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        permutation, grad_rows, grad_weights = returning
        return permutation.summed(grad_rows.wait()), permutation.unsorted(grad_weights.wait())


@dataclass(frozen=True)
class _Local:
    """Sends nothing. As a dispatcher, it gives autograd and the compiler the graph that `_BySource` gives them."""

    own: GroupedExperts

    def send(self, routed: Routed) -> Any:
        return Routed(*map(torch.clone, routed))  # a compiled block reuses an operator's inputs once it has returned

    def forward(self, sent: Any, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        out, kept = self.own.forward(sent, matrices)
        return out, (sent, kept)

    def backward(self, grad: Tensor, matrices: Sequence[Tensor], kept: Any, frozen: int) -> tuple[Any, list[Tensor]]:
        routed, own_kept = kept
        grad_x, grad_weights, *grads = self.own.backward(grad, routed, matrices, own_kept, frozen)
        return (grad_x, grad_weights), grads

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        return returning


def _owners_in_turn(tokens: int, top_k: int, held: int, ranks: int) -> np.ndarray:
    """Returns the rank of each choice of `in_turn`, as [tokens, top_k]."""
    experts = ranks * held
    return (np.arange(tokens)[:, None] + np.arange(top_k) * experts // top_k) % experts // held


@functools.lru_cache
def _in_turn(tokens: int, top_k: int, held: int, ranks: int, rank: int) -> tuple[list[int], list[int], list[int]]:
    """Returns the tokens sent and received, and the choices among those, if every rank routes as `in_turn`."""
    owners = np.sort(_owners_in_turn(tokens, top_k, held, ranks))
    sent = np.bincount(owners[np.diff(owners, prepend=-1) > 0], minlength=ranks).tolist()
    return sent, [sent[rank]] * ranks, [int((owners == rank).sum())] * ranks
