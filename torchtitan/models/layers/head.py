"""The output projection, which also computes the loss so that the two can be fused."""

from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.loss import cross_entropy
from torchtitan.kernels.score import score_in_chunks, score_logits


class Head(Linear):
    def __init__(self, dim: int, vocab_size: int, kernels: Kernels) -> None:
        super().__init__(dim, vocab_size, kernels.matmul)
        self.fused_loss = kernels.loss
        self.scoring = False

    def logits(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        """Logits; or with labels, the loss summed over tokens; or while scoring, [loss, right guesses, tokens]."""
        if labels is None:
            return self.logits(input)
        if self.scoring:
            return self._score(input, labels)
        if self.fused_loss is None:
            return cross_entropy(self.logits(input), labels)
        return self.fused_loss(input, self.weight, labels)

    def _score(self, hidden: Tensor, labels: Tensor) -> Tensor:
        if self.fused_loss is None:
            return score_logits(self.logits(hidden), labels)
        return score_in_chunks(hidden, self.weight, labels, self.matmul, self.fused_loss.shard)
