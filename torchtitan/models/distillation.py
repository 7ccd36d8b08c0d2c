"""Distillation's term of the objective."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.errors import InputError
from torchtitan.kernels.divergence import Divergence, SoftTargets
from torchtitan.models.layers.head import Head
from torchtitan.models.objective import LossTerm, TokenCounts

TEACHER_KEYWORD = "teacher_hidden"  # under which the student's stages get the input of the teacher's output layer

OWN_LOSS = (
    "distillation.teacher needs a student whose output layer is torchtitan's Head, called with the labels. This one "
    "computes its own loss. Let the Head do that, or leave the key out."
)


class DistillationLoss(LossTerm):
    """The mean KL(teacher ‖ student) at the temperature. The head blends its gradient with the cross-entropy's."""

    name = "distillation_loss"

    def __init__(self, weight: float, temperature: float, tp: DeviceMesh, device: torch.device, exact: bool) -> None:
        self.weight, self._tp, self._scale = weight, tp, 1.0
        total = torch.zeros((), dtype=torch.float64 if exact else torch.float32, device=device)
        self.kernel = Divergence(weight, temperature, total, exact_scale=torch.zeros_like(total) if exact else None)
        self._head: Head | None = None

    def attach(self, stages: Sequence[nn.Module], head: Head, targets: SoftTargets) -> None:
        """Call it on the rank whose last stage has the student's `head`. `targets` has no hidden states yet."""
        self._head, self._targets = head, targets
        for stage in stages:
            stage.register_forward_pre_hook(functools.partial(self._begin_pass, stage is stages[-1]), with_kwargs=True)
        stages[-1].register_forward_hook(self._end_pass, always_call=True)

    def _begin_pass(self, is_last: bool, stage: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        hidden = kwargs.pop(TEACHER_KEYWORD, None)  # validation has none
        if is_last and hidden is not None:
            assert self._head is not None
            self._head.soft_targets = self._targets._replace(hidden=self._whole_sequence(hidden).flatten(0, 1))
        return args, kwargs

    def _end_pass(self, *_: Any) -> None:
        assert self._head is not None
        self._head.soft_targets = None

    def _whole_sequence(self, hidden: Tensor) -> Tensor:
        if self._tp.size() == 1:
            return hidden
        slices = [hidden.new_empty(hidden.shape) for _ in range(self._tp.size())]
        dist.all_gather(slices, hidden.contiguous(), group=self._tp.get_group())
        return torch.cat(slices, dim=1)

    def known_count(self, counts: TokenCounts) -> int:
        return counts.labels

    def begin(self, count: int | Tensor) -> None:
        self._scale = 1 / max(1, int(count))
        self.kernel.total.zero_()
        if self.kernel.exact_scale is not None:
            self.kernel.exact_scale.fill_(self._scale)
            self._scale = 1.0

    def local_value(self) -> Tensor:
        value = self.kernel.total * self._scale
        if self._head is not None:
            if not self.kernel.used:
                raise InputError(OWN_LOSS)
            if self._head.fused_loss and self._head.fused_loss.shard:
                dist.all_reduce(value, group=self._tp.get_group())
        return value
