"""The MLP, and the mixture of experts that can take its place. The mixture drops no token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.dispatch import collect, dispatch
from torchtitan.kernels.dropout import Dropout
from torchtitan.kernels.experts import ExpertAdapters, GroupedExperts, Routed, looped, register, run_experts
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.options import Activation
from torchtitan.kernels.wrappable import Forward, Wrappable
from torchtitan.models.layers.router import Replay, Router
from torchtitan.models.specs.decoder import EXPERT_BIAS, EXPERT_COUNTS
from torchtitan.models.specs.lora import adapter_names
from torchtitan.models.specs.mlp import MLPSpec, MoESpec
from torchtitan.models.specs.params import Params


class FeedForward(Wrappable):
    def __init__(self, spec: MLPSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.project, self.pointwise, self.activation = kernels.matmul.project, kernels.pointwise, spec.nonlinearity
        self.w1 = Linear(dim, spec.hidden_dim, kernels.matmul, spec.bias)
        self.w2 = Linear(spec.hidden_dim, dim, kernels.matmul, spec.bias)
        self.w3 = Linear(dim, spec.hidden_dim, kernels.matmul, spec.bias) if self.activation.gated else None
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor) -> Tensor:
        projected = self.project(x, self.w1) if self.w3 is None else self.project(x, self.w1, self.w3)
        return self.dropout(self.w2(self.pointwise.activate(self.activation, *projected)))


class ExpertWeights(nn.Module):
    """Each of its parameters stacks one tensor of every routed expert."""

    stand_ins: Sequence[Tensor] = ()  # as `collect` takes them, while a block runs under `training.bitwise`

    def __init__(self, params: Params) -> None:
        super().__init__()
        self._names = tuple(params)
        for name, param in params.items():
            self.register_parameter(name, nn.Parameter(torch.empty(param.shape)))

    def list_adapters(self, matrices: Sequence[str]) -> tuple[int, ...]:
        """Appends those matrices' adapters to `tensors`, and returns the matrices' places in it."""
        self._names += tuple(name for matrix in matrices for name in adapter_names(matrix))
        return tuple(map(self._names.index, matrices))

    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def forward(self, block: Forward, *args: Any) -> Tensor:
        """As an FSDP unit, it is called around its whole block, so that no hook lies inside what is compiled."""
        return block(*args)


class ApplyExperts(Wrappable):
    def __init__(self, activation: Activation, kernels: Kernels) -> None:
        super().__init__()
        self.activation = activation
        self.grouped = GroupedExperts(activation, kernels.pointwise, kernels.native_experts, kernels.recompute_experts)
        self.key = register(self.grouped) if kernels.grouped_experts else None  # None stands for the plain loop

    def use_adapters(self, matrices: tuple[int, ...], scale: float) -> None:
        self.grouped = replace(self.grouped, adapters=ExpertAdapters(matrices, scale))
        self.key = self.key and register(self.grouped)

    def compute(self, x: Tensor, weights: Tensor, choices: Tensor, *tensors: Tensor) -> Tensor:
        routed = _flattened(x, weights, choices)
        if self.key is None:
            return looped(routed, self.grouped.adapters.merged(tensors), self.activation).view(x.shape)
        return run_experts(self.key, routed, tensors).view(x.shape)


class MoE(Wrappable):
    """It treats each position alone, so under tensor parallelism it runs on the rank's slice of the sequence."""

    expert_bias: Tensor
    expert_counts: Tensor
    dispatcher: str | None = None  # its key, under expert parallelism or `training.bitwise`

    def __init__(self, spec: MoESpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        count = spec.router.n_experts
        self.output_bias = nn.Parameter(torch.empty(count, dim)) if spec.expert.bias else None
        self.router = Router(spec.router, dim, kernels.matmul)
        self.experts = ExpertWeights(spec.routed_tensors(dim, output_std=0.0))
        self.apply_experts = ApplyExperts(spec.expert.nonlinearity, kernels)
        self.shared_experts = FeedForward(spec.shared, dim, kernels, 0.0) if spec.shared else None
        self.shared_expert_gate = Linear(dim, 1, kernels.matmul) if spec.shared and spec.shared_gate else None
        self.dropout = Dropout(dropout)
        self.register_buffer(EXPERT_BIAS, torch.zeros(count, dtype=torch.float32, device="cpu"))
        self.register_buffer(EXPERT_COUNTS, torch.zeros(count, dtype=torch.int64, device="cpu"))

    def compute(self, x: Tensor, replay: Replay | None = None, real: Tensor | None = None) -> Tensor:
        weights, choices = self.router(x, self.expert_bias, self.expert_counts, replay, real)
        out = self._experts(x, weights, choices, self.experts.tensors())
        if self.output_bias is not None:  # a matmul, since the gradient of a lookup would be summed with atomics
            by_expert = weights.new_zeros(*weights.shape[:-1], len(self.output_bias)).scatter(-1, choices, weights)
            out = out + by_expert.to(out.dtype) @ self.output_bias
        return self.dropout(out)

    def _experts(self, x: Tensor, weights: Tensor, choices: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        if self.dispatcher is None:
            out = self.apply_experts(x, weights, choices, *tensors)
            shared = self._shared(x)
        else:
            routed = _flattened(x, weights, choices)
            ticket = dispatch(self.dispatcher, routed)
            shared = self._shared(x)  # while the tokens travel
            out = collect(self.dispatcher, ticket, routed.x.size(0), tensors, self.experts.stand_ins).view(x.shape)
        return out if shared is None else out + shared

    def _shared(self, x: Tensor) -> Tensor | None:
        if self.shared_experts is None:
            return None
        out = self.shared_experts(x)
        return out if self.shared_expert_gate is None else out * self.shared_expert_gate(x).sigmoid()


def _flattened(x: Tensor, weights: Tensor, choices: Tensor) -> Routed:
    return Routed(x.flatten(0, 1), weights.flatten(0, 1), choices.flatten(0, 1))
