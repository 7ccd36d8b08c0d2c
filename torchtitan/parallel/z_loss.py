"""Gives a model's output layer the z-loss, and collects each step's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchtitan.errors import InputError
from torchtitan.kernels.loss import ZLoss
from torchtitan.models.layers.head import Head
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import child

_OWN_LOSS = (
    "training.z_loss_weight needs a model whose output layer is torchtitan's Head, called with the labels. This one "
    "computes its own loss: add the z-loss there, and set the key to 0."
)


class OutputZLoss:
    def __init__(self, weight: float, stages: Sequence[nn.Module], plan: ShardingPlan, device: torch.device) -> None:
        self._loss = ZLoss(weight, torch.zeros((), device=device))
        self._heads = [head for stage in stages if (head := child(stage, plan.head)) is not None]
        for head in self._heads:
            if not isinstance(head, Head):
                raise InputError(_OWN_LOSS)
            head.add_z_loss(self._loss)

    def begin(self) -> None:
        self._loss.total.zero_()

    def finish(self) -> Tensor:
        """Summed over this rank's tokens since `begin`; 0 on an earlier pipeline stage."""
        if self._heads and not self._loss.used:
            raise InputError(_OWN_LOSS)
        return self._loss.total
