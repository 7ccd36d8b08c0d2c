"""The gated MLP."""

from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.dropout import Dropout
from torchtitan.models.spec import MLPSpec


class FeedForward(Wrappable):
    def __init__(self, spec: MLPSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.project = kernels.matmul.project
        self.gate = kernels.pointwise.gated(spec.activation)
        self.w1 = Linear(dim, spec.hidden_dim, kernels.matmul)
        self.w2 = Linear(spec.hidden_dim, dim, kernels.matmul)
        self.w3 = Linear(dim, spec.hidden_dim, kernels.matmul)
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor) -> Tensor:
        gate, up = self.project(x, self.w1, self.w3)
        return self.dropout(self.w2(self.gate(gate, up)))
