"""The two times at which the optimizer can run: after the backward pass, or inside it."""

import functools
from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.optim.clipping import GlobalGradNorm, clip_divisor
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.runtime.shards import local


class UpdateResult(NamedTuple):
    """What an update found. Both are on the device, and the same on every rank."""

    grad_norm: Tensor | None
    skipped: Tensor


class Update(Protocol):
    def before_last_backward(self, lr: float) -> None: ...

    def finish(self, bad_loss: Tensor) -> UpdateResult:
        """Call once the gradients are complete. `bad_loss` is true if the loss alone is a reason to skip the step."""


class AfterBackward:
    def __init__(self, optimizer: ModelOptimizer, max_norm: float, norm: GlobalGradNorm) -> None:
        self._optimizer, self._max_norm, self._lr = optimizer, max_norm, 0.0
        self._norm = norm

    def before_last_backward(self, lr: float) -> None:
        self._lr = lr

    def finish(self, bad_loss: Tensor) -> UpdateResult:
        self._optimizer.check_gradients(self._optimizer.weights)
        norm = self._norm()
        skip = bad_loss | ~norm.isfinite()
        self._optimizer.update(list(self._optimizer.weights), self._lr, skip, clip_divisor(norm, self._max_norm))
        return UpdateResult(norm, skip)


class InBackward:
    """Updates each parameter as its gradient arrives, and frees the gradient.

    No whole norm exists by then, so there is no clipping, and a non-finite gradient holds back only its own shard.
    """

    def __init__(self, optimizer: ModelOptimizer, deferred: Collection[str]) -> None:
        """The weights in `deferred` are updated in `finish`, since their gradients are complete only then."""
        self._optimizer = optimizer
        self._lr: float | None = None  # set only in the last accumulation step; earlier ones only accumulate
        self._is_non_finite: dict[str, Tensor] = {}
        for name, weight in optimizer.weights.items():
            if name not in deferred:
                weight.register_post_accumulate_grad_hook(functools.partial(self._update, name))

    def before_last_backward(self, lr: float) -> None:
        self._lr = lr

    def _update(self, name: str, weight: Tensor) -> None:
        if self._lr is None:
            return
        assert weight.grad is not None and name not in self._is_non_finite, (
            f"{name} must get one gradient per backward pass"
        )
        grad = local(weight.grad)
        if grad.is_cpu and grad.is_pinned():
            # Offloaded. PyTorch 2.11 calls this hook while the current stream is still copying it from the GPU.
            torch.cuda.current_stream().synchronize()
        self._is_non_finite[name] = ~grad.sum().isfinite()
        self._optimizer.update([name], self._lr, self._is_non_finite[name])

    def finish(self, bad_loss: Tensor) -> UpdateResult:
        self._optimizer.check_gradients(name for name in self._optimizer.weights if name not in self._is_non_finite)
        for name, weight in self._optimizer.weights.items():
            if name not in self._is_non_finite:
                self._update(name, weight)
        bad = bad_loss.long()
        if self._is_non_finite:  # with offload, they are in host memory
            bad = bad + torch.stack(list(self._is_non_finite.values())).sum().to(bad_loss.device)
        self._lr, self._is_non_finite = None, {}
        if dist.get_world_size() > 1:
            dist.all_reduce(bad)
        return UpdateResult(None, bad > 0)
