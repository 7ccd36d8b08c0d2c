"""The output layer, which also computes the loss so that the two can be fused."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.divergence import SoftTargets
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.loss import (
    IGNORE,
    DepthLosses,
    ZLoss,
    counted_rows,
    cross_entropy,
    soft_capped,
    teachers_logits,
)
from torchtitan.kernels.score import score_in_chunks, score_logits


class Head(Linear):
    # Under tensor parallelism: from this rank's logits to those of the whole vocabulary.
    gather_logits: Callable[[Tensor], Tensor] | None = None
    # A hand-written module does not pass on the arguments of these names, so its adapter sets them here.
    scoring = False
    at: Tensor | None = None
    z_loss: ZLoss | None = None
    depths: DepthLosses | None = None
    soft_targets: SoftTargets | None = None  # during a pass that distils

    def __init__(self, dim: int, vocab_size: int, kernels: Kernels, softcap: float | None = None) -> None:
        super().__init__(dim, vocab_size, kernels.matmul)
        self.softcap = softcap
        self.fused_loss = dataclasses.replace(kernels.loss, softcap=softcap) if kernels.loss else None
        self._skips_ignored = bool(kernels.loss and kernels.loss.mostly_ignored)

    def add_z_loss(self, z_loss: ZLoss) -> None:
        self.z_loss = z_loss
        self.fused_loss = dataclasses.replace(self.fused_loss, z_loss=z_loss) if self.fused_loss else None

    def logits(self, hidden: Tensor) -> Tensor:
        own = soft_capped(super().compute(at_positions(hidden, self.at)), self.softcap)
        return own if self.gather_logits is None else self.gather_logits(own)

    def compute(
        self,
        input: Tensor,
        labels: Tensor | None = None,
        scoring: bool = False,
        at: Tensor | None = None,
        with_depths: bool = False,
    ) -> Tensor:
        """Returns the logits of [batch, seq, dim], or with `at` [batch] those of that one position in each row.

        With labels, returns the loss summed over the tokens, or while `scoring`, what `kernels/score.py` says.
        `with_depths`, the trunk's rows are followed by those of each depth of multi-token prediction.
        """
        if labels is None:
            return self.logits(at_positions(input, at))
        assert self.depths or not with_depths, "the objective has no term for multi-token prediction"
        scoring, depths = scoring or self.scoring, self.depths if with_depths else None
        if not self._skips_ignored or torch.compiler.is_compiling():
            return self._loss(input, labels, scoring, depths, self.soft_targets)
        parts = depths.parts if depths else 1
        rows = counted_rows(labels, parts)
        counted = input.flatten(0, -2).index_select(0, rows).unflatten(0, (parts, -1))
        soft = self.soft_targets and self.soft_targets.of_rows(rows.chunk(parts)[0])
        result = self._loss(counted, labels.flatten()[rows].view(parts, -1), scoring, depths, soft)
        if not scoring:
            return result
        return result.new_zeros(2, labels.numel()).index_copy_(1, rows, result[:, 0]).view(2, *labels.shape)

    def _loss(
        self, input: Tensor, labels: Tensor, scoring: bool, depths: DepthLosses | None, soft: SoftTargets | None
    ) -> Tensor:
        if self.fused_loss is None:
            if depths:
                logits, targets = self.logits(input).chunk(depths.parts), labels.chunk(depths.parts)
                return self._plain_loss(logits[0], targets[0], soft) + depths.gradient_only(logits[1:], targets[1:])
            logits_of_all = self.logits(input)
            return score_logits(logits_of_all, labels) if scoring else self._plain_loss(logits_of_all, labels, soft)
        weight, fused = self.weight, self.fused_loss
        if self.lora_scale:  # the adapter's channels widen the one matmul of each chunk
            input = torch.cat([input, self.matmul.linear(input, self.lora_a) * self.lora_scale], -1)
            weight = torch.cat([weight, self.lora_b], 1)
            fused = dataclasses.replace(fused, frozen_columns=self.in_features)
        if scoring:
            return score_in_chunks(input, weight, labels, self.matmul, fused.shard, self.softcap)
        return (dataclasses.replace(fused, soft_targets=soft) if soft else fused)(input, weight, labels, depths)

    def _plain_loss(self, logits: Tensor, labels: Tensor, soft: SoftTargets | None) -> Tensor:
        loss = (self.z_loss.cross_entropy if self.z_loss else cross_entropy)(logits, labels)
        if soft is None:
            return loss
        plain = cross_entropy(logits, labels) if self.z_loss else loss
        theirs, counted = teachers_logits(soft, self.matmul), labels.flatten() != IGNORE
        return loss + soft.divergence.gradient_only(logits.flatten(0, -2), theirs, counted, plain)


def at_positions(x: Tensor, at: Tensor | None) -> Tensor:
    """Picks one position in each row of [batch, seq, width], which gives [batch, 1, width]."""
    return x if at is None else x[torch.arange(len(at), device=at.device), at][:, None]
