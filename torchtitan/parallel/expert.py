"""Expert parallelism: each rank holds some whole experts, and tokens travel to them and back by all-to-all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan.kernels.dispatch import register_dispatcher
from torchtitan.kernels.experts import GroupedExperts, Routed
from torchtitan.kernels.permutation import Permutation
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import sparse_layers


def apply_expert_parallel(model: nn.Module, plan: ShardingPlan, mesh: DeviceMesh) -> None:
    group = mesh.get_group()
    for moe in sparse_layers(model, plan).values():
        for name, weight in list(moe.experts.named_parameters()):
            setattr(moe.experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)))
        held = moe.router.spec.n_experts // group.size()
        all_to_all = _AllToAll(moe.apply_experts.grouped, held, group, group.group_name, moe.router.round_robin)
        moe.dispatcher = register_dispatcher(all_to_all)


class _Transfer:
    """An all-to-all that has been started."""

    def __init__(self, rows: Tensor, leaving: list[int], arriving: list[int], group: dist.ProcessGroup) -> None:
        self._result = rows.new_empty(sum(arriving), rows.size(1))
        work = dist.all_to_all_single(self._result, rows, arriving, leaving, group=group, async_op=True)
        self._under_way: tuple[Any, Tensor] | None = work, rows

    def wait(self) -> Tensor:
        """On CUDA only the stream waits. The rows that left are freed."""
        if self._under_way:
            self._under_way[0].wait()
            self._under_way = None
        return self._result


class _Trip(NamedTuple):
    """One dispatch. Experts are numbered rank by rank, so rows that are sorted by expert are sorted by rank too."""

    group: dist.ProcessGroup
    permutation: Permutation
    sent: list[int]  # rows, for each rank
    received: list[int]

    def there(self, rows: Tensor) -> _Transfer:
        return _Transfer(rows, self.sent, self.received, self.group)

    def back(self, rows: Tensor) -> _Transfer:
        return _Transfer(rows, self.received, self.sent, self.group)


@dataclass(frozen=True)
class _AllToAll:
    """To the experts of a rank, each row that arrives is a token with one choice."""

    own: GroupedExperts
    held: int  # experts, on each rank
    group: dist.ProcessGroup = field(repr=False)
    group_name: str
    round_robin: bool

    def send(self, routed: Routed) -> Any:
        ranks, held = self.group.size(), self.held
        permutation = Permutation.of(routed.choices, ranks * held)
        leaving = permutation.bounds.diff().view(ranks, held)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group)
        sizes = torch.stack([leaving, arriving]).sum(-1).cpu()  # the layer's one wait for the device
        if self.round_robin:  # fake ranks and fake tensors have no counts to read
            arriving = leaving[self.group.rank()].repeat(ranks)
            trip = _Trip(self.group, permutation, *self._in_turn(routed.choices.numel(), held))
        else:
            trip = _Trip(self.group, permutation, *sizes.tolist())
        transfers = trip.there(permutation.spread(routed.x)), trip.there(permutation.sorted(routed.weights))
        rows = torch.arange(sum(trip.received), device=leaving.device)
        return trip, *transfers, torch.searchsorted(arriving.flatten().cumsum(0), rows, right=True) % held

    def forward(self, sent: Any, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        trip, x, weights, experts = sent
        arrived = Routed(x.wait(), weights.wait(), experts[:, None])
        out, kept = self.own.forward(arrived, matrices)
        return trip.permutation.summed(trip.back(out).wait()), (trip, arrived, kept)

    def backward(self, grad: Tensor, matrices: Sequence[Tensor], kept: Any) -> tuple[Any, list[Tensor]]:
        trip, arrived, own_kept = kept
        grads = self.own.backward(trip.there(trip.permutation.spread(grad)).wait(), arrived, matrices, own_kept)
        returning = trip.permutation, trip.back(next(grads)), trip.back(next(grads))
        return returning, list(grads)  # the matrices' own are computed meanwhile

    def receive(self, returning: Any) -> tuple[Tensor, Tensor]:
        permutation, grad_rows, grad_weights = returning
        return permutation.summed(grad_rows.wait()), permutation.unsorted(grad_weights.wait())

    def _in_turn(self, rows: int, held: int) -> tuple[list[int], list[int]]:
        """What is sent and received if every rank deals its rows out to the experts in turn."""
        ranks = self.group.size()
        each, extra = divmod(rows, ranks * held)
        sent = [each * held + min(held, max(0, extra - rank * held)) for rank in range(ranks)]
        return sent, [sent[self.group.rank()]] * ranks
