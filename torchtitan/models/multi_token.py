"""Multi-token prediction: what each depth reads and predicts, and its term of the objective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan.kernels.loss import IGNORE, DepthLosses
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.layers.head import Head
from torchtitan.models.objective import CrossEntropy, LossTerm


def shift_for_depths(
    tokens: np.ndarray, labels: np.ndarray, opens: np.ndarray | None, depth: int, padding: int
) -> list[np.ndarray]:
    """Returns each depth's tokens, and then each one's labels. At position i, depth k has the trunk's at i + k.

    `tokens` and `labels` are whole sequences [batch, seq]. Where documents are masked, `opens` [batch, seq + 1] is true
    at the first token of each, the sample's last token included. A position whose token would come from beyond its
    document or its row keeps its own token, and gets the label `padding`. A target beyond them is ignored.
    """
    rows, length = tokens.shape
    documents = np.zeros((rows, length + 1), np.int32) if opens is None else opens.cumsum(1, dtype=np.int32)
    all_tokens, all_labels = [], []
    for shift in range(1, depth + 1):
        own_tokens, own_labels = tokens.copy(), np.full(labels.shape, padding)
        kept = slice(max(0, length - shift))
        has_token = documents[:, shift:length] == documents[:, kept]
        has_target = documents[:, shift + 1 :] == documents[:, kept]
        np.copyto(own_tokens[:, kept], tokens[:, shift:], where=has_token)
        ahead = labels[:, shift:]
        np.copyto(own_labels[:, kept], ahead, where=has_token)
        own_labels[:, kept][has_token & ~has_target & (ahead != padding)] = IGNORE
        all_tokens.append(own_tokens)
        all_labels.append(own_labels)
    return all_tokens + all_labels


class MultiTokenLoss(LossTerm):
    """The mean over the depths of each one's mean cross-entropy, which is 0 for a depth with no target in the step.

    The head adds its gradient to that of the trunk's cross-entropy. Its metric leaves out the weight.
    """

    name = "mtp_loss"
    fields = ("mtp_labels",)

    def __init__(
        self, shape: DecoderShape, trunk: CrossEntropy, heads: Sequence[nn.Module], device: torch.device, exact: bool
    ) -> None:
        """`heads` is empty on a rank that holds no last pipeline stage."""
        self.weight, self._trunk = shape.mtp_loss_weight, trunk
        factors, shares = (torch.zeros(shape.mtp_depth, dtype=torch.float32, device=device) for _ in range(2))
        total = torch.zeros((), dtype=torch.float64 if exact else torch.float32, device=device)
        self._kernel = DepthLosses(factors, shares, total)
        for head in heads:
            assert isinstance(head, Head)
            head.depths = self._kernel

    def count(self, *fields: Tensor) -> Tensor:
        (labels,) = fields
        return (labels >= 0).sum((0, 2))

    def begin(self, count: int | Tensor) -> None:
        assert isinstance(count, Tensor)
        shares = 1 / (len(count) * count.clamp(min=1).double())
        self._kernel.shares.copy_(shares)
        self._kernel.factors.copy_(shares * (self.weight / self._trunk.scale))  # backward starts from that scale
        self._kernel.total.zero_()

    def local_value(self) -> Tensor:
        return self._kernel.total
