"""A mixture of experts, which takes the place of a layer's MLP. It drops no token."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.dispatch import collect, dispatch
from torchtitan.kernels.experts import GroupedExperts, Routed, looped, register, run_experts
from torchtitan.kernels.wrappable import Forward, Wrappable
from torchtitan.models.layers.dropout import Dropout
from torchtitan.models.layers.mlp import FeedForward
from torchtitan.models.layers.router import Replay, Router
from torchtitan.models.spec import EXPERT_BIAS, EXPERT_COUNTS, MoESpec


class ExpertWeights(nn.Module):
    """Each of the three holds one matrix for every routed expert."""

    def __init__(self, count: int, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.w1 = nn.Parameter(torch.empty(count, hidden_dim, dim))
        self.w2 = nn.Parameter(torch.empty(count, dim, hidden_dim))
        self.w3 = nn.Parameter(torch.empty(count, hidden_dim, dim))

    def forward(self, block: Forward, *args: Any) -> Tensor:
        """As an FSDP unit, it is called around its whole block, so that no hook lies inside what is compiled."""
        return block(*args)


class ApplyExperts(Wrappable):
    def __init__(self, activation: str, kernels: Kernels) -> None:
        super().__init__()
        self.activation = activation
        self.grouped = GroupedExperts(activation, kernels.pointwise, kernels.native_experts, kernels.recompute_experts)
        # Of the implementation; None for the plain loop.
        self.key = register(self.grouped) if kernels.grouped_experts else None

    def compute(self, x: Tensor, weights: Tensor, choices: Tensor, *matrices: Tensor) -> Tensor:
        routed = Routed(*(each.flatten(0, 1) for each in (x, weights, choices)))
        out = looped(routed, matrices, self.activation) if self.key is None else run_experts(self.key, routed, matrices)
        return out.view(x.shape)


class MoE(Wrappable):
    """It treats each position alone, so under tensor parallelism it runs on the rank's slice of the sequence."""

    expert_bias: Tensor
    expert_counts: Tensor
    dispatcher: str | None = None  # its key, under expert parallelism

    def __init__(self, spec: MoESpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        count = spec.router.n_experts
        self.router = Router(spec.router, dim, kernels.matmul)
        self.experts = ExpertWeights(count, dim, spec.expert.hidden_dim)
        self.apply_experts = ApplyExperts(spec.expert.activation, kernels)
        self.shared_experts = FeedForward(spec.shared, dim, kernels, 0.0) if spec.shared else None
        self.dropout = Dropout(dropout)
        self.register_buffer(EXPERT_BIAS, torch.zeros(count, dtype=torch.float32, device="cpu"))
        self.register_buffer(EXPERT_COUNTS, torch.zeros(count, dtype=torch.int64, device="cpu"))

    def compute(self, x: Tensor, replay: Replay | None = None, real: Tensor | None = None) -> Tensor:
        weights, choices = self.router(x, self.expert_bias, self.expert_counts, replay, real)
        matrices = self.experts.w1, self.experts.w2, self.experts.w3
        if self.dispatcher is None:
            out = self.apply_experts(x, weights, choices, *matrices)
            return self.dropout(out if self.shared_experts is None else out + self.shared_experts(x))
        routed = Routed(*(each.flatten(0, 1) for each in (x, weights, choices)))
        ticket = dispatch(self.dispatcher, routed)
        shared = None if self.shared_experts is None else self.shared_experts(x)  # while the tokens travel
        out = collect(self.dispatcher, ticket, routed.x.size(0), matrices).view(x.shape)
        return self.dropout(out if shared is None else out + shared)
