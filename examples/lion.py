"""A plugin that adds the Lion optimizer (arXiv 2302.06675), which keeps half as much state as AdamW.

torchtitan train --job.plugins examples/lion.py --optimizer.name Lion --optimizer.lr 2e-4 --optimizer.beta2 0.99
"""

from torch import Tensor

from torchtitan import ElementwiseRule, register_update_rule


class Lion(ElementwiseRule):
    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], lr: float, weight_decay: float) -> None:
        direction = state["momentum"].lerp(grad, 1 - self.settings.beta1).sign_()
        weight.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr)
        state["momentum"].lerp_(grad, 1 - self.settings.beta2)


register_update_rule("Lion", Lion, slots=["momentum"])
