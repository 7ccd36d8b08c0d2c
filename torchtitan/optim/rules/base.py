"""The two kinds of update rule. Clipping, skipping, offload and the ranks are handled around them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.config.schema import OptimizerConfig
from torchtitan.kernels.linear import Matmul

State = dict[str, Tensor]  # a weight's slots and counters, by name


class Compute(NamedTuple):
    """The dtype, kernels and device with which the job computes."""

    dtype: torch.dtype = torch.float32
    matmul: Matmul = Matmul()
    reference: bool = False  # as `debug.reference_kernels`
    on_cpu: bool = True  # whether the job's device is a CPU, whatever is offloaded
    bitwise: bool = False  # as `training.bitwise`


class ParameterShard(NamedTuple):
    """This rank's part of one parameter, all on one device."""

    weight: Tensor
    grad: Tensor
    state: State


class UpdateStep(NamedTuple):
    """The settings of one update, for the parameters that share them."""

    lr: float
    weight_decay: float
    skip: Tensor  # if true, nothing may change. The gradients may then be NaN
    divisor: Tensor | None  # the gradients are divided by it, to clip them
    eps_scale: float = 1.0  # multiplies `optimizer.eps`


class Rule:
    def __init__(self, settings: OptimizerConfig, compute: Compute) -> None:
        self.settings, self.compute = settings, compute

    def counter_device(self, shard: Tensor) -> torch.device:
        return shard.device


class ShardRule(Rule, ABC):
    """A rule that can update any part of a parameter without the rest."""

    @abstractmethod
    def update_all(self, shards: Sequence[ParameterShard], step: UpdateStep) -> None: ...


class ElementwiseRule(ShardRule):
    """A rule that treats each element alone, and so gives the same result however a parameter is sharded."""

    @abstractmethod
    def update(self, weight: Tensor, grad: Tensor, state: State, lr: float, weight_decay: float) -> None:
        """Changes `weight` and the tensors of `state` in place. `grad` is clipped, and may be overwritten."""

    def update_all(self, shards: Sequence[ParameterShard], step: UpdateStep) -> None:
        for weight, grad, state in shards:
            with _unless(step.skip, state) as new_state, _unless(step.skip, {"": weight}) as new:
                self.update(new[""], _clipped(grad, step), new_state, step.lr, step.weight_decay)


class MatrixRule(Rule, ABC):
    """A rule with a part that needs whole matrices: W <- W * (1 - lr * weight_decay) - lr * scale * transform(U)."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the matrices travel and are transformed."""
        return torch.float32

    @abstractmethod
    def direction(self, grad: Tensor, state: State) -> Tensor:
        """Returns a shard of U, element by element, and updates `state`. `grad` is clipped, and may be overwritten."""

    @abstractmethod
    def transform(self, matrices: Tensor) -> Tensor:
        """Transforms each matrix of [count, rows, columns] alone, keeping the shape. The input may be overwritten."""

    def scale(self, rows: int, columns: int) -> float:
        return 1.0

    def begin(self, shard: ParameterShard, step: UpdateStep) -> Tensor:
        with _unless(step.skip, shard.state) as state:
            return self.direction(_clipped(shard.grad, step), state)

    def finish(self, weight: Tensor, transformed: Tensor, shape: Sequence[int], step: UpdateStep) -> None:
        """Applies the update. Both tensors are shards of matrices of that `shape`."""
        new = weight * (1 - step.lr * step.weight_decay)
        new.add_(transformed, alpha=-step.lr * self.scale(*shape))
        torch.where(step.skip, weight, new, out=weight)


def _clipped(grad: Tensor, step: UpdateStep) -> Tensor:
    return grad if step.divisor is None else grad.div_(step.divisor)


@contextlib.contextmanager
def _unless(skip: Tensor, tensors: State) -> Iterator[State]:
    """Lends copies, and keeps their new values unless `skip` is true. The device decides, so the host need not wait."""
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    yield copies
    for name, tensor in tensors.items():
        torch.where(skip, tensor, copies[name], out=tensor)
