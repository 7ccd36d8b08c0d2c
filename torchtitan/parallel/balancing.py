"""Balances the experts' load over a whole step, from exact counts, so that no layout changes it."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.models.layers.mlp import MoE
from torchtitan.models.layers.router import PADDING, Balancer, reported
from torchtitan.models.objective import LazyMetrics, LossTerm, TokenCounts
from torchtitan.models.specs.mlp import Balancing, RouterSpec
from torchtitan.parallel.async_tp import all_reduce
from torchtitan.runtime.mesh import Meshes


class ExpertLoad(NamedTuple):
    """One step's load, on the device and the same on every rank. The losses are weighted and summed over layers."""

    layers: tuple[int, ...]
    counts: Tensor  # [layers, experts]
    experts: Tensor  # [layers]: how many of those columns each layer has
    aux_loss: Tensor
    z_loss: Tensor

    def metrics(self) -> dict[str, float]:
        """Waits for the device."""
        busiest = (self.counts.amax(1) * self.experts / self.counts.sum(1).clamp(min=1)).tolist()
        by_layer = {f"layers/{layer}/max_load": load for layer, load in zip(self.layers, busiest, strict=True)}
        losses = {"aux_loss": self.aux_loss.item(), "router_z_loss": self.z_loss.item()}
        return {**losses, "moe/max_load": max(busiest), **by_layer}


class LoadBalancer(LossTerm):
    """The routers' auxiliary loss and z-loss, as one term of the objective. It also updates the experts' biases.

    Each router applies the two weights of `Balancing`, and adds the gradients from inside its layer. A frozen
    router keeps its bias. Its losses still count, since their gradients reach whatever trains below it.
    """

    name = "balancing"

    def __init__(
        self,
        routers: Mapping[int, RouterSpec],
        own: Mapping[int, MoE],
        settings: Balancing,
        meshes: Meshes,
        device: torch.device,
        exact: bool = False,
        mtp_layers: Sequence[int] = (),
        forward_only_layers: Collection[int] = (),
    ) -> None:
        """`routers` are those of the whole model, and `own` this rank's sparse layers, both by layer index.

        Each of `mtp_layers` routes fewer tokens than the trunk does, and divides by its own count of them.
        """
        self.fields = ("labels", "mtp_labels") if mtp_layers else ("labels",)
        self._layers, self._own, self._rate = tuple(routers), own, settings.bias_update_rate
        self._is_pooled = settings.aux_loss_scope == "pooled"
        experts = [router.n_experts for router in routers.values()]
        self._experts, self._widest = torch.tensor(experts, device=device), max(experts)
        self._scales = [torch.zeros((), dtype=torch.float32, device=device) for _ in range(1 + len(mtp_layers))]
        self._tallies: dict[int, Tensor] = {}
        groups = tuple(mesh.get_group().group_name for mesh in (meshes.tp, meshes.cp) if mesh.size() > 1)
        over_sequence, tp_rank = functools.partial(_summed, groups), meshes.tp.get_local_rank()
        for layer, moe in own.items():
            # Float64 counts exactly up to 2 ** 53.
            tally = torch.zeros(routers[layer].n_experts + 2, dtype=torch.float64, device=device)
            tally.requires_grad_(layer not in forward_only_layers)
            scale = self._scales[1 + mtp_layers.index(layer) if layer in mtp_layers else 0]
            moe.router.balancer = Balancer(settings, scale, tally, over_sequence, tp_rank, exact)
            self._tallies[layer] = tally

    def count(self, *fields: Tensor) -> Tensor:
        labels, *ahead = fields
        return torch.cat([(each != PADDING).sum((0, 2)) for each in (labels[:, None], *ahead)])

    def known_count(self, counts: TokenCounts) -> int | None:
        """Every token but padding is routed, whether its label counts or not."""
        return None if counts.is_masked or len(self._scales) > 1 else counts.tokens

    def begin(self, count: int | Tensor) -> None:
        if isinstance(count, Tensor):
            for scale, value in zip(self._scales, 1 / count.clamp(min=1).double(), strict=True):
                scale.copy_(value)
        else:
            self._scales[0].fill_(1 / max(1, count))
        for tally in self._tallies.values():
            if tally.requires_grad:
                tally.grad = None
            else:
                tally.zero_()

    def finish(self, value: Tensor | None, skipped: Tensor) -> LazyMetrics:
        """A skipped step leaves the biases and the counts as they were."""
        table = self._experts.new_zeros(len(self._layers), self._widest + 2, dtype=torch.float64)
        for layer, tally in self._tallies.items():
            row, figures = table[self._layers.index(layer)], reported(tally)
            row[: len(tally) - 2], row[-2:] = figures[:-2], figures[-2:]
        if dist.get_world_size() > 1:  # each token of each layer was routed on exactly one rank
            dist.all_reduce(table)
        counts, (aux_loss, z_loss) = table[:, :-2].long(), table[:, -2:].sum(0)
        below_the_mean = (counts.sum(1, keepdim=True) - counts * self._experts[:, None]).sign()
        steps = self._rate * below_the_mean.masked_fill(skipped, 0).float()
        loads = counts.sum(0).expand_as(counts) if self._is_pooled else counts  # for the next step's auxiliary loss
        for layer, moe in self._own.items():
            place = self._layers.index(layer), slice(len(moe.expert_bias))
            if moe.router.gate.weight.requires_grad:
                moe.expert_bias.add_(steps[place])
            moe.expert_counts.copy_(torch.where(skipped, moe.expert_counts, loads[place]))
        return ExpertLoad(self._layers, counts, self._experts, aux_loss, z_loss).metrics


def _summed(groups: tuple[str, ...], counts: Tensor) -> Tensor:
    for group in groups:
        counts = all_reduce(counts, "sum", group)
    return counts
