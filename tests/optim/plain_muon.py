"""Muon as its description reads, one matrix at a time and in float64."""

import torch

from torchtitan import Init, ParamSpec

STANDARD = [(3.4445, -4.7750, 2.0315)] * 5


def as_matrices(weights, names):
    """Returns specs that give those of the weights to a rule for whole matrices."""
    return {name: ParamSpec(tuple(weights[name].shape), Init(), "matrix") for name in names}


def orthogonalised(matrix, steps=STANDARD, margin=1.0):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (margin * values.norm()).clamp(min=1e-7)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


class PlainMuon(torch.optim.Optimizer):
    def __init__(self, weights, lr, weight_decay=0.1, momentum=0.95, nesterov=True, **iteration):
        """A weight's matrices are `matrices(weight)`."""
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "matrices": lambda weight: [weight]})
        self.momentum, self.nesterov, self.iteration = momentum, nesterov, iteration

    @torch.no_grad()
    def step(self):
        mu = self.momentum
        for group in self.param_groups:
            for weight in group["params"]:
                buffer = mu * self.state[weight].get("momentum_buffer", 0) + (1 - mu) * weight.grad
                self.state[weight]["momentum_buffer"] = buffer
                direction = (1 - mu) * weight.grad + mu * buffer if self.nesterov else buffer
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                for matrix, own in zip(group["matrices"](weight), group["matrices"](direction), strict=True):
                    matrix -= group["lr"] * 0.2 * max(own.shape) ** 0.5 * orthogonalised(own, **self.iteration).float()
