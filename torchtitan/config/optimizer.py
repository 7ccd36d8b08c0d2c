"""The keys of `[optimizer]`."""

from typing import Literal

from torchtitan.config.fields import BelowOne, NonNegative, Positive, Section, key


class OptimizerGroup(Section):
    match: str = key(..., "A regular expression on the parameter's name.")
    weight_decay: NonNegative | None = key(None, "Replaces `optimizer.weight_decay`.")
    lr_scale: NonNegative = key(1.0, "Multiplies the learning rate.")
    offload_state: bool = key(False, "Keep Adam's moments in host memory.")


class Optimizer(Section):
    name: Literal["AdamW", "Adam"] = key("AdamW", "Adam adds the decay to the gradient; AdamW decouples it.")
    lr: NonNegative = key(8e-4, "Peak learning rate.")
    beta1: BelowOne = key(0.9, "Decay of the first moment.")
    beta2: BelowOne = key(0.95, "Decay of the second moment.")
    eps: Positive = key(1e-8, "Added to the denominator.")
    weight_decay: NonNegative = key(0.1, "On every parameter.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Which PyTorch kernel to use.")
    early_step_in_backward: bool = key(False, "Update each parameter as its gradient arrives; cannot clip.")
    groups: list[OptimizerGroup] = key([], "Settings for the parameters that match; the first match wins.")
