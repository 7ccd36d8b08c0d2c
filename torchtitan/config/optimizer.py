"""The keys of `[optimizer]`."""

import contextlib
import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from torchtitan.config.fields import BelowOne, Name, NonNegative, Positive, Section, key


def _built_in_spelling(name: str) -> str:
    return {known.lower(): known for known in ("AdamW", "Adam", "Muon")}.get(name.lower(), name)


def _name_or_three_numbers(value: Any) -> Any:
    if value in ("standard", "polar_express"):
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        items = value.strip("[] ").split(",") if isinstance(value, str) else value
        numbers = [float(item) for item in items if not isinstance(item, bool)]
        if len(numbers) == len(items) == 3 and all(map(math.isfinite, numbers)):
            return numbers
    raise PydanticCustomError("coefficients", 'should be "standard", "polar_express" or three numbers')


class OptimizerGroup(Section):
    match: str = key(..., "A regular expression on the parameter's name.")
    weight_decay: NonNegative | None = key(None, "Replaces `optimizer.weight_decay`.")
    lr_scale: NonNegative = key(1.0, "Multiplies the learning rate.")
    offload_state: bool = key(False, "Keep the optimizer's state in host memory.")


class Muon(Section):
    momentum: BelowOne = key(0.95, "Decay of the momentum.")
    nesterov: bool = key(True, "Mix the gradient into the momentum once more before it is orthogonalised.")
    ns_steps: Annotated[int, Field(ge=1, le=99)] = key(5, "Steps of the Newton-Schulz iteration.")
    coefficients: Annotated[
        Literal["standard", "polar_express"] | list[float], BeforeValidator(_name_or_three_numbers)
    ] = key("standard", "Of the iteration. `standard` is `torch.optim.Muon`'s; a list gives your own a, b and c.")
    precision: Literal["auto", "bfloat16", "float32"] = key("auto", "Of the iteration; `auto` is the compute dtype.")


class Optimizer(Section):
    name: Annotated[Name, AfterValidator(_built_in_spelling)] = key(
        "AdamW", "`AdamW`; `Adam`, which adds the decay to the gradient; `Muon`; or a plugin's rule."
    )
    lr: NonNegative = key(8e-4, "Peak learning rate.")
    beta1: BelowOne = key(0.9, "Decay of Adam's first moment.")
    beta2: BelowOne = key(0.95, "Decay of Adam's second moment.")
    eps: Positive = key(1e-8, "Added to Adam's denominator.")
    weight_decay: NonNegative = key(0.1, "On every parameter.")
    implementation: Literal["fused", "foreach", "for-loop"] = key("fused", "Which of PyTorch's Adam kernels.")
    early_step_in_backward: bool = key(False, "Update each parameter as its gradient arrives; cannot clip.")
    groups: list[OptimizerGroup] = key([], "Settings for the parameters that match; the first match wins.")
    muon: Muon = Muon()
