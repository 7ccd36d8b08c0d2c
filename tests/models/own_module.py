"""A plugin whose module has buffers, a key of its own and its own loss. It takes a built-in family's name too."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from examples import gpt2
from torchtitan import Flavor, ModelShape, register_model


@dataclass(frozen=True)
class Shape(ModelShape):
    z_weight: float = 0.0
    plain_head: bool = False
    counts_logits: bool = False  # so that only the last stage updates `calls`


class Model(gpt2.GPT2):
    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.z_weight, self.counts_logits = shape.z_weight, shape.counts_logits
        if shape.plain_head:
            self.lm_head = nn.Linear(shape.dim, shape.vocab_size)
        self.register_buffer("temperature", torch.linspace(0.5, 2, shape.vocab_size), persistent=False)
        self.register_buffer("offset", torch.randn(shape.vocab_size))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, positions=None, labels=None):
        if self.training and not (self.counts_logits and self.lm_head is None):
            self.calls += 1
        if self.wte is not None:
            x = self.wte(x) + self.wpe(positions)
        for block in self.h.values():
            x = block(x, positions)
        if self.lm_head is None:
            return x
        logits = self.lm_head(self.ln_f(x)).float() * self.temperature + self.offset
        if labels is None:
            return logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return loss + self.z_weight * logits.logsumexp(-1).square().sum()


for name in ("own", "qwen3"):
    flavors, plan = {"debugmodel": Flavor(128, 4, 4)}, gpt2.PLAN
    register_model(name, Model, flavors=flavors, init=gpt2.init, plan=plan, shape_type=Shape)
