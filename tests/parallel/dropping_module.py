"""GPT-2 with dropout in more places. With `careless`, some of it cannot follow the sequences."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples import gpt2
from torchtitan import Flavor, ModelShape, register_model


@dataclass(frozen=True)
class Shape(ModelShape):
    careless: str = ""


class MLP(gpt2.MLP):
    def __init__(self, shape, dropout):
        super().__init__(shape, dropout)
        self.careless = shape.careless

    def forward(self, x):
        if self.careless == "twice":
            x = self.dropout(x)
        if self.careless == "functional":
            x = F.dropout(x, self.dropout.p, self.training)
        # The pass for the weights' gradients, if a pipeline splits it off, draws the mask again.
        return self.project(checkpoint(self._hidden, x, self.expand.weight, self.expand.bias, use_reentrant=False))

    def _hidden(self, x, weight, bias):
        x = self.dropout(x.transpose(0, 1)).transpose(0, 1) if self.careless == "time_first" else self.dropout(x)
        return F.gelu(F.linear(x, weight, bias))


class Block(gpt2.Block):
    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.mlp, self.on_stream = MLP(shape, dropout), nn.Dropout(dropout, inplace=True)

    def forward(self, x, positions):
        x = super().forward(x, positions)
        return x if self.mlp is None else self.on_stream(x)


def build(shape, kernels, dropout):
    model = gpt2.GPT2(shape, kernels, dropout)
    model.h = nn.ModuleDict({layer: Block(shape, kernels, dropout) for layer in model.h})
    return model


flavors = {"debugmodel": Flavor(128, 4, 4)}
register_model("custom", build, flavors=flavors, init=gpt2.init, plan=gpt2.PLAN, shape_type=Shape)
