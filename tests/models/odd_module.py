"""A plugin whose module departs from the usual in the way that `model.oddity` names."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from examples import gpt2
from torchtitan import Flavor, Init, ModelShape, register_model

FROZEN = ("wte.", "wpe.", "h.0.", "h.1.attn.query.", "h.1.mlp.project.bias", "ln_f.weight")


@dataclass(frozen=True)
class Shape(ModelShape):
    oddity: str = "none"


def with_previous(x, positions=None):
    """With `positions`, it starts afresh in each document."""
    previous = F.pad(x, (0, 0, 1, -1))
    return x + (previous if positions is None else previous * (positions > 0)[..., None])


class Attention(gpt2.Attention):
    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.oddity = shape.oddity
        if self.oddity == "convolution":
            self.conv = nn.Conv1d(shape.dim, shape.dim, 3, padding=2, groups=shape.dim)
        if self.oddity == "head_gains":
            self.gains = nn.Parameter(torch.empty(shape.n_heads * shape.head_dim))
        if self.oddity == "running_mean":
            self.attend = None

    def forward(self, x, positions):
        if self.oddity == "convolution":
            x = x + self.conv(x.mT)[..., :-2].mT
        if self.oddity == "careful_shift":
            x = with_previous(x, positions)
        if self.oddity == "running_mean":
            return self.project((self.query(x) + self.key(x) * self.value(x)).cumsum(1) / (positions[..., None] + 1))
        if self.oddity == "head_gains":
            return super().forward(x, positions) + F.linear(self.query(x) * self.gains, self.project.weight)
        if self.oddity == "twice":
            return super().forward(x, positions) - super().forward(x.tanh(), positions) / 2
        return super().forward(x, positions) + (x if self.oddity == "bypass" else 0)


class Block(gpt2.Block):
    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.attn, self.oddity = Attention(shape, kernels, dropout), shape.oddity
        if self.oddity == "block_gain":
            self.gain = nn.Parameter(torch.empty(shape.dim))

    def forward(self, x, positions):
        x = super().forward(with_previous(x) if self.oddity == "block_shift" else x, positions)
        return x * self.gain if self.oddity == "block_gain" else x


class Model(gpt2.GPT2):
    """Only its last block is odd."""

    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.oddity = shape.oddity
        self.h[str(shape.n_layers - 1)] = Block(shape, kernels, dropout)
        if self.oddity in ("root_gain", "scalar"):
            self.gain = nn.Parameter(torch.empty(() if self.oddity == "scalar" else shape.dim))
        if self.oddity in ("late_gain", "detached_gain", "kernel_gain"):
            self.gain = nn.Parameter(torch.empty(shape.dim))
        if self.oddity == "shared":
            self.h["1"].mlp.expand.weight = self.h["0"].mlp.expand.weight
        if self.oddity == "no_mlp":
            del self.h["1"].mlp
        for name, weight in self.named_parameters():
            weight.requires_grad_(not (self.oddity == "frozen" and name.startswith(FROZEN)))

    def forward(self, x, positions=None, labels=None):
        output = super().forward(x, None if self.oddity == "own_positions" else positions, labels)
        if self.oddity == "own_term" and labels is not None:
            return output + super().forward(x, positions).square().sum()
        if self.oddity == "kernel_gain":
            with torch._C.DisableTorchFunction():  # as in a compiled extension
                return output * self.gain.mean()
        if self.oddity == "late_gain" and x.size(1) > 32:
            return output * self.gain.mean()
        return output * self.gain.detach().mean() if self.oddity == "detached_gain" else output


def init(name, shape, depth_init):
    return Init(mean=1.0) if "gain" in name else gpt2.init(name, shape, depth_init)


register_model("odd", Model, flavors={"debugmodel": Flavor(128, 4, 4)}, init=init, plan=gpt2.PLAN, shape_type=Shape)
