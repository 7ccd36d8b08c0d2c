"""The gradient norm of the whole model, however it is sharded over the ranks."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.kernels.exact_sums import norm_of, summed_squares
from torchtitan.runtime import compat
from torchtitan.runtime.shards import is_first_replica, local


class GlobalGradNorm:
    """Computes the norm of all gradients. Each element counts on one rank, so one sum serves every layout."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device, is_sharded: bool = True) -> None:
        """Without `is_sharded`, this process holds the whole model, and needs no process group."""
        self._is_sharded = is_sharded
        self._weights = [weight for weight in weights if local(weight).numel()]
        # A replica's term is multiplied by zero, not left out, so that its NaN still shows.
        self._counted = torch.tensor([float(is_first_replica(weight)) for weight in self._weights], device=device)

    def __call__(self) -> Tensor:
        grads = self._gradients()
        # With offload, the gradients are in host memory.
        norms = _norms(grads).to(self._counted.device) if grads else self._counted
        return self._over_ranks((norms.double().square() * self._counted).sum()).sqrt().float()

    def _gradients(self) -> list[Tensor]:
        grads = []
        for weight in self._weights:
            assert weight.grad is not None, "a parameter took no part in the loss"
            grads.append(local(weight.grad))
        return grads

    def _over_ranks(self, total: Tensor) -> Tensor:
        if self._is_sharded and dist.get_world_size() > 1:
            dist.all_reduce(total)
        return total


class ExactGradNorm(GlobalGradNorm):
    """Gives the same bits however the gradients are sharded, provided that on a CPU no row is cut."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device, compiled: bool = False) -> None:
        super().__init__(weights, device)
        self._compiled = compiled
        self._is_first_replica = [is_first_replica(weight) for weight in self._weights]

    def __call__(self) -> Tensor:
        device, pairs = self._counted.device, zip(self._gradients(), self._is_first_replica, strict=True)
        counted = [grad for grad, is_first in pairs if is_first]  # an exact sum leaves the replicas equal
        if device.type == "cpu":  # its kernel sums each row in one order, where a GPU's follows the shape
            rows = (torch.linalg.vector_norm(grad, dim=-1).flatten() if grad.ndim > 1 else grad for grad in counted)
            parts = summed_squares(torch.cat([torch.zeros(0), *rows]))
        else:
            each = (summed_squares(grad.to(device, non_blocking=True), self._compiled) for grad in counted)
            parts = sum(each, summed_squares(torch.zeros(0, device=device)))
        return norm_of(self._over_ranks(parts))


def _norms(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cuda:
        return torch.stack(compat.foreach_norm(grads))
    # Row by row: the CPU's kernel keeps one running sum, which drifts over millions of elements.
    return torch.stack([torch.linalg.vector_norm(torch.linalg.vector_norm(grad, dim=-1).double()) for grad in grads])


def clip_divisor(norm: Tensor, max_norm: float) -> Tensor:
    """Returns the number by which the gradients are divided to clip them."""
    return ((norm + 1e-6) / max_norm).clamp(min=1.0) if max_norm else torch.ones_like(norm)
