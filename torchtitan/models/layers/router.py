"""Chooses each token's experts, in float32, and adds the losses that keep their load even."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.kernels.exact_sums import on_grid
from torchtitan.kernels.linear import Linear, Matmul
from torchtitan.kernels.saved_ops import kept
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.specs.mlp import Balancing, RouterSpec

PADDING = -101  # a sparse model's label for a token of padding, which counts neither in the loss nor in the balancing


@dataclass(frozen=True)
class Balancer:
    """What a training job gives each router."""

    settings: Balancing
    scale: Tensor  # that of the step's summed loss
    # Float64 [experts + 2]. It gets the sums of each expert's tokens, the auxiliary loss and the z-loss.
    tally: Tensor
    sum_over_sequence: Callable[[Tensor], Tensor]  # over the ranks that share the sequences
    tp_rank: int = 0  # which slice of the sequence the router sees
    exact: bool = False  # whether the tally is summed on a grid


class Replay(NamedTuple):
    """Lets one run repeat another's routing for a comparison, since rounding can flip a near tie."""

    choices: Tensor | None  # [batch, seq, top_k], to use in place of the router's own
    # [batch, seq, top_k + 1]. It gets the router's own choices, and the margin by which they won.
    probe: Tensor


class Router(Wrappable):
    balancer: Balancer | None = None
    round_robin = False  # as `debug.moe_force_load_balance`

    def __init__(self, spec: RouterSpec, dim: int, matmul: Matmul | None = None) -> None:
        super().__init__()
        self.matmul = matmul or Matmul()
        self.spec, self.gate = spec, Linear(dim, spec.n_experts, self.matmul, spec.logit_bias)

    def compute(
        self, x: Tensor, bias: Tensor, earlier_counts: Tensor, replay: Replay | None, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the weights and the indices of the experts of x [batch, seq, dim], both [batch, seq, top_k].

        `real` [batch, seq] is false at padding. Under tensor parallelism it covers the slices of all the ranks.
        """
        spec, wide = self.spec, torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = self.matmul.linear(x.to(wide), self.gate.merged_weight(wide))
        if spec.logit_bias:
            logits = logits + self.gate.bias.to(wide)
        scores = logits.softmax(-1) if spec.score == "softmax" else logits.sigmoid()
        choices, margin = self._choose(scores.detach(), bias, with_margin=replay is not None)
        if replay is not None:
            assert margin is not None
            scores = _reporting(scores, replay.probe, torch.cat([choices, margin], dim=-1).float())
            choices = choices if replay.choices is None else replay.choices
        choices = kept(choices)  # or a near tie could send a gradient to an expert that never saw the token
        weights = scores.gather(-1, choices)
        if spec.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if self.balancer is not None and self.training and torch.is_grad_enabled():
            if real is None:
                real = torch.ones_like(choices[..., 0], dtype=torch.bool)
            else:
                real = real.narrow(1, self.balancer.tp_rank * x.size(1), x.size(1))
            weights = self._balanced(weights, logits, scores, choices, earlier_counts, real)
        return weights * spec.scale, choices

    def _choose(self, scores: Tensor, bias: Tensor, with_margin: bool) -> tuple[Tensor, Tensor | None]:
        """The margin is how far the closest decision was from a tie, as a share of the token's best score."""
        spec, biased = self.spec, scores + bias
        decisions = []
        if spec.n_groups > 1:
            grouped = biased.unflatten(-1, (spec.n_groups, -1))
            group_scores = grouped.topk(2).values.sum(-1)
            decisions.append((group_scores, groups := top_k(group_scores, spec.top_groups)))
            dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, groups, False)
            biased = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
        decisions.append((biased, choices := top_k(biased, spec.top_k)))
        if self.round_robin:
            choices = in_turn(choices.numel() // spec.top_k, spec, choices.device).view(choices.shape)
        if not with_margin:
            return choices, None
        gaps = [
            each.gather(-1, won[..., -1:]) - each.scatter(-1, won, -torch.inf).amax(-1, True) for each, won in decisions
        ]
        return choices, torch.stack(gaps).amin(0) / scores.amax(-1, keepdim=True)

    def _balanced(
        self, weights: Tensor, logits: Tensor, scores: Tensor, choices: Tensor, earlier: Tensor, real: Tensor
    ) -> Tensor:
        """Given the counts, each loss is a sum over tokens, so the ranks' shares add up as the cross-entropy's do."""
        assert self.balancer is not None
        settings, scale, experts = self.balancer.settings, self.balancer.scale, self.spec.n_experts
        chosen, counted = choices.flatten(1), real[..., None].expand_as(choices).flatten(1).long()
        counts = chosen.new_zeros(len(chosen), experts).scatter_add(1, chosen, counted)
        aux_loss = z_loss = scores.new_zeros(())
        if settings.aux_loss_weight:
            if settings.aux_loss_scope == "sequence":
                load = self.balancer.sum_over_sequence(counts)
            else:  # before the first step there are no counts, and the load is taken as even
                load = (earlier + (earlier.sum() == 0))[None]
            probabilities = scores if self.spec.score == "softmax" else scores / (scores.sum(-1, keepdim=True) + 1e-20)
            shares = load / load.sum(-1, keepdim=True).clamp(min=1)
            summed = probabilities.where(real[..., None], 0).sum(1)
            aux_loss = settings.aux_loss_weight * experts * (shares * summed).sum()
        if settings.z_loss_weight:
            z_loss = settings.z_loss_weight * logits.logsumexp(-1).square().where(real, 0).sum()
        if settings.aux_loss_weight or settings.z_loss_weight:
            weights = WithGradient.apply(weights, aux_loss + z_loss, scale)
        figures = torch.cat([counts.sum(0).double(), torch.stack([aux_loss, z_loss]).detach().double() * scale])
        return _reporting(weights, self.balancer.tally, on_grid(figures) if self.balancer.exact else figures)


def top_k(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the best, in order. A tie goes to the lower index, which `torch.topk` does not ensure."""
    chosen = [scores.argmax(-1, keepdim=True)]
    for _ in range(count - 1):
        scores = scores.scatter(-1, chosen[-1], -torch.inf)
        chosen.append(scores.argmax(-1, keepdim=True))
    return torch.cat(chosen, dim=-1)


def in_turn(tokens: int, spec: RouterSpec, device: torch.device) -> Tensor:
    """A token's experts lie as far apart as they can, so that it travels to as many ranks as any could."""
    apart = torch.arange(spec.top_k, device=device) * spec.n_experts // spec.top_k
    return (torch.arange(tokens, device=device)[:, None] + apart) % spec.n_experts


def _reporting(x: Tensor, receiver: Tensor, figures: Tensor) -> Tensor:
    """Passes `x` on, and adds the figures to what `reported` returns for the receiver.

    In a block that has no backward pass, the receiver needs no gradient. Such a block is never recomputed, so its
    forward pass can add them.
    """
    if receiver.requires_grad:
        return WithGradient.apply(x, receiver, figures)
    receiver.add_(figures)
    return x


def reported(receiver: Tensor) -> Tensor:
    """Returns the sum of what a router has reported to a tally or a probe, which began as zeros."""
    figures = receiver.grad if receiver.requires_grad else receiver
    assert figures is not None, "a router took no part in the loss"
    return figures


class WithGradient(torch.autograd.Function):
    """Passes `x` on. When backward comes to it, `target` gets `gradient`.

    A loss joins the objective this way from inside its layer, so a pipeline stage returns nothing more. Figures leave
    this way too: backward runs once for each token that is trained on, however often forward is recomputed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.saved_tensors[0].clone(), None
