"""`training.bitwise`: each use of a weight by a microbatch gives one term of its gradient, and the terms sum exactly.

Since the order of the sum no longer matters, FSDP, HSDP and pipelines keep their own collectives, in float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan.errors import RunError
from torchtitan.kernels.exact_sums import GradientGrid, on_grid
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.description import ModelDescription
from torchtitan.models.layers.mlp import ExpertWeights
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.parts import blocks_of, module_at, self_contained, substitute_weights
from torchtitan.parallel.tensor import gradient_placement
from torchtitan.runtime.shards import local


def round_gradients(
    model: nn.Module, description: ModelDescription, grid: GradientGrid, dtype: torch.dtype, fsdp_widens: bool
) -> None:
    """Makes each part compute on this rank's plain weights in `dtype`, and round their gradients to the grid.

    With `fsdp_widens`, a part that is an FSDP unit leaves its terms narrow, since FSDP copies them to float64 anyway.
    A tied weight lies in two parts, so it gives two terms whether or not a pipeline separates them.
    """
    blocks = list(blocks_of(model, description).values())
    ends = [module_at(model, path) for unit in description.units if unit.layer is None for path in unit.modules]
    embedding, head = module_at(model, description.embedding.module), module_at(model, description.head.module)
    units = [*blocks, *self_contained(model, [embedding, head])] if fsdp_widens else []
    for part in (*blocks, *ends):
        if part is not None:
            summed = _stand_in_for_divided_experts(part, dtype)
            others = set(part.parameters()) - summed
            substitute_weights(part, others.__contains__, functools.partial(_used, grid, dtype, part not in units))


def _used(grid: GradientGrid, dtype: torch.dtype, widen: bool, weight: Tensor) -> Tensor:
    if widen and weight.grad_dtype is not None:
        weight.grad_dtype = None  # or autograd would narrow the term again
    return _RoundedGradient.apply(weight, grid, dtype, widen)


class _RoundedGradient(torch.autograd.Function):
    """It must take the parameter itself, since autograd narrows the gradient of any other tensor to its dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, grid: GradientGrid, dtype: torch.dtype, widen: bool) -> Tensor:
        ctx.weight, ctx.grid, ctx.widen = weight, grid, widen
        return local(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _as_gradient_of(ctx.weight, ctx.grid.round(grad, ctx.widen)), None, None, None


def _as_gradient_of(weight: Tensor, term: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return term
    mesh, placements = weight.device_mesh, [gradient_placement(weight)]
    return DTensor.from_local(term, mesh, placements, run_check=False, shape=weight.shape, stride=weight.stride())


def _stand_in_for_divided_experts(part: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """Gives the part's experts stand-ins if expert parallelism has divided them, and then returns their weights.

    Their gradient is a float64 sum of one rounded term for each source rank, which only a float64 tensor can receive.
    """
    experts = next((module for module in part.modules() if isinstance(module, ExpertWeights)), None)
    if experts is None or not all(isinstance(w, DTensor) and w.placements[0].is_shard() for w in experts.parameters()):
        return set()

    def wrapper(forward: Forward) -> Forward:
        def with_stand_ins(*args: Any, **kwargs: Any) -> Any:
            for weight in experts.tensors():
                weight.grad_dtype = None
            experts.stand_ins = [_StandIn.apply(weight) for weight in experts.tensors()]
            try:
                return forward(*args, **kwargs)
            finally:
                experts.stand_ins = ()

        return with_stand_ins

    weights = set(experts.parameters())
    substitute_weights(part, weights.__contains__, lambda weight: local(weight).to(dtype))
    wrap_forward(part, wrapper)
    return weights


class _StandIn(torch.autograd.Function):
    """Gives a float64 tensor of the local weight's shape, which takes no memory and passes its gradient on."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight, own = weight, local(weight)
        return own.new_zeros((), dtype=torch.float64).expand(own.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _as_gradient_of(ctx.weight, grad)


class ExactSums(RunnerWrapper):
    """Keeps the gradients' shards and the loss in float64 during a step, and rounds the gradients once at its end."""

    def __init__(self, inner: Runner, stages: Sequence[nn.Module]) -> None:
        super().__init__(inner)
        self._weights = [weight for stage in stages for weight in stage.parameters()]
        for weight in self._weights:
            weight.grad_dtype = None
        for stage in stages:
            if isinstance(stage, FSDPModule):
                compat.keep_float64_shards(stage)

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        return on_grid(super().run(batch, scale, last, fields))

    def finish(self) -> None:
        super().finish()
        self.narrow()

    def narrow(self) -> None:
        for weight in self._weights:
            if weight.grad is None:
                continue
            if weight.grad.dtype != torch.float64:  # that rests on a private attribute of FSDP
                raise RunError(f"training.bitwise cannot keep its sums in float64 with PyTorch {torch.__version__}.")
            weight.grad = weight.grad.to(weight.dtype)
