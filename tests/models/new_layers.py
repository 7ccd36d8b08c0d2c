"""A plugin of layer specs with a mixer of one buffer and no rules, other kinds of experts, and frozen parameters."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from torchtitan import (
    Activation,
    DecoderShape,
    Flavor,
    Init,
    Linear,
    Mixer,
    MixerCost,
    MLPSpec,
    ParamSpec,
    linear_params,
    register_family,
)

MLPS = {
    "usual": ("silu", False),
    "ungated": (Activation("relu2", gated=False), True),
    "clamped": (Activation("silu", alpha=1.702, limit=0.1, up_offset=1.0), True),
}


class ShiftModule(nn.Module):
    def __init__(self, dim, kernels):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(dim))
        self.out = Linear(dim, dim, kernels.matmul)
        self.register_buffer("share", torch.rand(dim))

    def forward(self, x, inputs):
        return self.out(self.share * x + self.gain * x.roll(1, 1).masked_fill(inputs.document_starts[..., None], 0))


@dataclass(frozen=True)
class Shift(Mixer):
    """Adds the token before to each token."""

    def tensors(self, dim, output_std):
        gain = ParamSpec((dim,), Init(function=lambda uniform, index: np.log(index + 1 + uniform)))
        return {"gain": gain, **linear_params("out", dim, dim, output_std, tp_dim=None)}

    def cost(self, dim):
        return MixerCost(weights=dim * dim)

    def module(self, dim, kernels, dropout):
        return ShiftModule(dim, kernels)


@dataclass(frozen=True)
class Shape(DecoderShape):
    mlp_kind: str = "usual"
    has_shift: bool = False  # in layer 1, which then has no MLP
    frozen_prefix: str = "nothing"

    def layer(self, index):
        layer = super().layer(index)
        return replace(layer, attention=Shift(), mlp=None) if self.has_shift and index == 1 else layer

    def mlp(self, width):
        return MLPSpec(width, *MLPS[self.mlp_kind])

    def router(self):
        return replace(super().router(), logit_bias=self.mlp_kind == "clamped")

    def configure_parameter(self, name, param):
        if param.role == "bias":  # at zero, one that is added twice would not show
            param = replace(param, init=Init(std=0.05))
        return replace(param, trainable=False) if name.startswith(self.frozen_prefix) else param


register_family("new_layers", Shape, flavors={"debugmodel": Flavor(64, 2, 4)})
