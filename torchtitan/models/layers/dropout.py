"""Dropout that tensor parallelism can wrap."""

from torch import Tensor, nn

from torchtitan.kernels.wrappable import Wrappable


class Dropout(Wrappable, nn.Dropout):
    def compute(self, x: Tensor) -> Tensor:
        return nn.Dropout.forward(self, x)
