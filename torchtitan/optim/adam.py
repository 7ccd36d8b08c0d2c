"""Adam and AdamW through PyTorch's kernels, on each rank's local shards, with the state kept by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan.config.optimizer import Optimizer, OptimizerGroup
from torchtitan.optim.groups import group_of
from torchtitan.runtime.device import synchronize
from torchtitan.runtime.shards import local


class Moments(NamedTuple):
    """The two moments have the shape of this rank's shard."""

    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


class Adam:
    def __init__(self, weights: Mapping[str, Tensor], settings: Optimizer, reference: bool = False) -> None:
        self.weights = weights
        self.implementation = "for-loop" if reference else settings.implementation
        self._settings = settings
        self._groups = {name: group_of(name, settings.groups) for name in weights}
        self.state = {name: self._zeros(local(weight), self._groups[name]) for name, weight in weights.items()}
        # Sees each parameter's name and gradient just before they are used, and before clipping.
        self.observer: Callable[[str, Tensor], None] | None = None

    def _zeros(self, shard: Tensor, group: OptimizerGroup) -> Moments:
        def moment() -> Tensor:
            if group.offload_state and shard.is_cuda:
                return torch.zeros(shard.shape, dtype=shard.dtype, pin_memory=True)
            return torch.zeros_like(shard)

        step = torch.zeros((), device=shard.device if self.implementation == "fused" else "cpu")
        return Moments(moment(), moment(), step)

    def update(self, names: Sequence[str], lr: float, skip: Tensor, divisor: Tensor | None = None) -> None:
        """Uses and frees the gradients of `names`, divided by `divisor`. If `skip` is true, nothing else changes."""
        by_group: dict[OptimizerGroup, dict[str, Tensor]] = {}
        for name in names:
            weight = self.weights[name]
            assert weight.grad is not None, f"{name} took no part in the loss"
            grad = by_group.setdefault(self._groups[name], {})[name] = local(weight.grad)
            weight.grad = None
            if self.observer:
                self.observer(name, grad)

        # The fused kernel clips and skips on the device. The others need the host to wait for the decision to skip.
        if self.implementation != "fused" and skip.item():
            return
        for group, grads in by_group.items():
            device = next(iter(grads.values())).device  # the host, if FSDP offloads
            verdict = skip.to(device), None if divisor is None else divisor.to(device)
            if not group.offload_state:
                self._apply(grads, [self.state[name] for name in grads], group, lr, *verdict)
                continue
            # One parameter's moments at a time visit the device.
            for name, grad in grads.items():
                *home, step = self.state[name]
                first, second = (moment.to(device, non_blocking=True, copy=True) for moment in home)
                self._apply({name: grad}, [Moments(first, second, step)], group, lr, *verdict)
                home[0].copy_(first, non_blocking=True)
                home[1].copy_(second, non_blocking=True)
            synchronize(device)  # a checkpoint may read them next

    def _apply(
        self,
        grads: dict[str, Tensor],
        state: list[Moments],
        group: OptimizerGroup,
        lr: float,
        skip: Tensor,
        divisor: Tensor | None,
    ) -> None:
        settings, fused = self._settings, self.implementation == "fused"
        if not fused and divisor is not None:
            for grad in grads.values():
                grad /= divisor
        adam(
            [local(self.weights[name]) for name in grads],
            list(grads.values()),
            [moments.exp_avg for moments in state],
            [moments.exp_avg_sq for moments in state],
            [],
            [moments.step for moments in state],
            foreach=self.implementation == "foreach",
            fused=fused,
            grad_scale=divisor if fused else None,
            found_inf=skip.float() if fused else None,
            decoupled_weight_decay=settings.name == "AdamW",
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=lr * group.lr_scale,
            weight_decay=settings.weight_decay if group.weight_decay is None else group.weight_decay,
            eps=settings.eps,
            maximize=False,
        )
