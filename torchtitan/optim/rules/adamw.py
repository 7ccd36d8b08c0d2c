"""Adam and AdamW, through PyTorch's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.rules.base import Compute, ParameterShard, ShardRule, UpdateStep


def implementation_of(settings: OptimizerConfig, compute: Compute) -> str:
    return "for-loop" if compute.reference else settings.implementation


class AdamW(ShardRule):
    decouples_decay = True

    def counter_device(self, shard: Tensor) -> torch.device:
        return shard.device if implementation_of(self.settings, self.compute) == "fused" else torch.device("cpu")

    def update_all(self, shards: Sequence[ParameterShard], step: UpdateStep) -> None:
        settings, implementation = self.settings, implementation_of(self.settings, self.compute)
        fused = implementation == "fused"
        # The fused kernel clips and skips on the device. The others need the host to wait for the decision to skip.
        if not fused and step.skip.item():
            return
        if not fused and step.divisor is not None:
            for shard in shards:
                shard.grad.div_(step.divisor)
        adam(
            [shard.weight for shard in shards],
            [shard.grad for shard in shards],
            [shard.state["exp_avg"] for shard in shards],
            [shard.state["exp_avg_sq"] for shard in shards],
            [],
            [shard.state["step"] for shard in shards],
            foreach=implementation == "foreach",
            fused=fused,
            grad_scale=step.divisor if fused else None,
            found_inf=step.skip.float() if fused else None,
            decoupled_weight_decay=self.decouples_decay,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=step.lr,
            weight_decay=step.weight_decay,
            eps=settings.eps * step.eps_scale,
            maximize=False,
        )


class Adam(AdamW):
    decouples_decay = False
