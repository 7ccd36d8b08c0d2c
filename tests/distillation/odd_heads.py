"""A plugin: GPT-2 with a plain output layer that has a bias, and with logits that are scaled before or after it."""

import dataclasses
import runpy
from pathlib import Path

import torch.nn.functional as F
from torch import nn

from torchtitan import Flavor, register_model
from torchtitan.models.specs.params import Init

gpt2 = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))


@dataclasses.dataclass(frozen=True)
class Shape(gpt2["Shape"]):
    before: float = 1.0
    after: float = 1.0


class OddHead(gpt2["GPT2"]):
    def __init__(self, shape, kernels, dropout):
        super().__init__(shape, kernels, dropout)
        self.before, self.after, self.lm_head = shape.before, shape.after, nn.Linear(shape.dim, shape.vocab_size)

    def forward(self, x, positions=None, labels=None):
        if self.wte is not None:
            x = self.wte(x) + self.wpe(positions)
        for block in self.h.values():
            x = block(x, positions)
        if self.lm_head is None:
            return x
        logits = self.lm_head(self.ln_f(x) * self.before)
        logits = logits if self.after == 1 else logits * self.after
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def init(name, shape, depth_init):
    return Init(std=0.5) if name.startswith("lm_head") else gpt2["init"](name, shape, depth_init)


register_model(
    "odd_head", OddHead, flavors={"debugmodel": Flavor(48, 2, 4)}, init=init, plan=gpt2["PLAN"], shape_type=Shape
)
