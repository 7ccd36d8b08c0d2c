"""Expert parallelism: each rank holds some whole experts, and tokens travel to them and back by all-to-all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from torchtitan.kernels.experts import Experts, Routed, register
from torchtitan.kernels.permutation import Permutation
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import sparse_layers


def apply_expert_parallel(model: nn.Module, plan: ShardingPlan, mesh: DeviceMesh) -> None:
    group = mesh.get_group()
    for moe in sparse_layers(model, plan).values():
        for name, weight in list(moe.experts.named_parameters()):
            setattr(moe.experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)))
        shared = _SharedExperts(moe.apply_experts.grouped, group, group.group_name, moe.router.round_robin)
        moe.apply_experts.key = register(shared)


class _Trip(NamedTuple):
    """One dispatch. Experts are numbered rank by rank, so rows that are sorted by expert are sorted by rank too."""

    group: dist.ProcessGroup
    permutation: Permutation
    sent: list[int]  # rows, for each rank
    received: list[int]

    def there(self, rows: Tensor) -> Tensor:
        return self._exchange(rows, self.sent, self.received)

    def back(self, rows: Tensor) -> Tensor:
        return self._exchange(rows, self.received, self.sent)

    def _exchange(self, rows: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        result = rows.new_empty(sum(arriving), rows.size(1))
        dist.all_to_all_single(result, rows, arriving, leaving, group=self.group)
        return result


@dataclass(frozen=True)
class _SharedExperts:
    """To the experts of a rank, each row that arrives is a token with one choice."""

    own: Experts
    group: dist.ProcessGroup = field(repr=False)
    group_name: str
    round_robin: bool

    def forward(self, routed: Routed, matrices: Sequence[Tensor]) -> tuple[Tensor, Any]:
        ranks, held = self.group.size(), len(matrices[0])
        permutation = Permutation.of(routed.choices, ranks * held)
        leaving = permutation.bounds.diff().view(ranks, held)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group)
        sizes = torch.stack([leaving, arriving]).sum(-1).cpu()  # the layer's one wait for the device
        if self.round_robin:  # fake ranks and fake tensors have no counts to read
            arriving = leaving[self.group.rank()].repeat(ranks)
            trip = _Trip(self.group, permutation, *self._in_turn(routed.choices.numel(), held))
        else:
            trip = _Trip(self.group, permutation, *sizes.tolist())
        rows = torch.arange(sum(trip.received), device=leaving.device)
        experts = torch.searchsorted(arriving.flatten().cumsum(0), rows, right=True) % held
        arrived = Routed(
            trip.there(permutation.spread(routed.x)), trip.there(permutation.sorted(routed.weights)), experts[:, None]
        )
        out, kept = self.own.forward(arrived, matrices)
        return permutation.summed(trip.back(out)), (trip, arrived, kept)

    def backward(self, grad: Tensor, routed: Routed, matrices: Sequence[Tensor], kept: Any) -> list[Tensor]:
        trip, arrived, own_kept = kept
        grad_rows, grad_weights, *grad_matrices = self.own.backward(
            trip.there(trip.permutation.spread(grad)), arrived, matrices, own_kept
        )
        grad_x = trip.permutation.summed(trip.back(grad_rows))
        return [grad_x, trip.permutation.unsorted(trip.back(grad_weights)), *grad_matrices]

    def _in_turn(self, rows: int, held: int) -> tuple[list[int], list[int]]:
        """What is sent and received if every rank deals its rows out to the experts in turn."""
        ranks = self.group.size()
        each, extra = divmod(rows, ranks * held)
        sent = [each * held + min(held, max(0, extra - rank * held)) for rank in range(ranks)]
        return sent, [sent[self.group.rank()]] * ranks
