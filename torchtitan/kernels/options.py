"""What the kernels offer: back ends, activations and chunk sizes. Checks and the planner read it without torch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from torchtitan.errors import InputError, either, shown

ATTENTION_NAMES = ("auto", "native", "sdpa", "cudnn", "flex", "reference")
PLUGGED_IN: set[str] = set()  # by `register_attention`
WITH_MASKS = ("auto", "native", "sdpa", "flex", "reference")


def check_attention(name: str, masked: bool, context_parallel: bool, windowed: bool = False) -> None:
    setting, name = f"model.attention = {shown(name)}", name.lower()
    if name not in (known := (*ATTENTION_NAMES, *sorted(PLUGGED_IN))):
        raise InputError(f"{setting} is unknown. Use {either(known)}, or name a plugin that adds it in job.plugins.")
    if masked and name not in WITH_MASKS:
        raise InputError(f"{setting} cannot honour data.document_masking. Use {either(WITH_MASKS)}.")
    if windowed and name not in WITH_MASKS:
        raise InputError(f"{setting} cannot honour model.sliding_window. Use {either(WITH_MASKS)}.")
    if context_parallel and name not in ATTENTION_NAMES:
        raise InputError(
            f"{setting} cannot attend block by block, as parallelism.context_parallel_degree needs. "
            f"Use {either(ATTENTION_NAMES)}."
        )


ActivationName = Literal["silu", "gelu_tanh", "relu2"]


@dataclass(frozen=True)
class Activation:
    """What lies between an MLP's linears: f(gate) * (up + `up_offset`), or f(gate) alone if it is not `gated`."""

    function: ActivationName = "silu"  # `relu2` is the square of ReLU
    gated: bool = True
    alpha: float = 1.0  # makes SiLU x * sigmoid(alpha * x)
    limit: float | None = None  # first, the gate is clamped from above, and `up` from both sides
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in get_args(ActivationName):
            raise ValueError(f"The activation {self.function!r} is unknown. Use {either(get_args(ActivationName))}.")
        if self.alpha <= 0 or (self.alpha != 1 and self.function != "silu") or (self.up_offset and not self.gated):
            raise ValueError(f"{self}: only silu takes an alpha, which is above 0, and only a gate takes an up_offset.")
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise ValueError(f"{self}: the limit should be above 0 and finite, or None for no limit.")

    @property
    def has_native_kernel(self) -> bool:
        return self.gated and self.function != "relu2"


# Logits held at once. A GPU needs large matmuls to stay busy; a CPU gains from staying in its cache.
_CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**28}
# Each chunk rereads the whole weight and its gradient, so very few rows would be bound by memory traffic.
_MIN_CHUNK_ROWS = 256
_WIDENED_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}


def divergence_rows(vocab: int, device_type: str) -> int:
    """Returns how many tokens' logits distillation widens to float32 at once, where it is not compiled."""
    return max(1, _WIDENED_ELEMENTS.get(device_type, 0) // vocab)


def chunk_rows(vocab: int, device_type: str) -> int:
    """Returns how many tokens' logits the chunked loss holds at once."""
    return max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS.get(device_type, 0) // vocab // 64 * 64)
