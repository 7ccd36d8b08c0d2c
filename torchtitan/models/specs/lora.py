"""Low-rank adapters as data. An adapted matrix W acts as W + alpha / rank * B @ A, and only A and B train."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchtitan.models.specs.params import Init, Params, ParamSpec

_ADAPTER = re.compile(r"[._]lora_[ab]$")


class AdapterNames(NamedTuple):
    a: str  # [rank, inputs]
    b: str  # [outputs, rank]


def adapter_names(weight: str) -> AdapterNames:
    """A linear holds its adapter beside its weight. The module of the routed experts holds one for each matrix."""
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return AdapterNames(f"{stem}lora_a", f"{stem}lora_b")


def is_adapter(name: str) -> bool:
    return bool(_ADAPTER.search(name))


def linear_weights(params: Mapping[str, ParamSpec]) -> dict[str, str]:
    """Returns the name of each linear's weight, by the name that `lora.targets` knows the linear by."""
    return {
        name.removesuffix(".weight"): name
        for name, param in params.items()
        if param.is_linear and (param.routed or name.endswith(".weight")) and not is_adapter(name)
    }


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    weights: tuple[str, ...]  # the names of the adapted matrices

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def added_to(self, params: Params) -> Params:
        """Returns the parameters with each adapter after its matrix."""
        adapted, result = set(self.weights), {}
        for name, param in params.items():
            result[name] = param
            if name in adapted:
                result |= zip(adapter_names(name), self._factors(param), strict=True)
        return result

    def _factors(self, matrix: ParamSpec) -> tuple[ParamSpec, ParamSpec]:
        """Tensor parallelism splits the factor that has the matrix's split dimension, and replicates the other.

        A starts with the variance that `peft` gives it, and B at zero, so that the model starts as its base.
        """
        *experts, outputs, inputs = matrix.shape
        role = matrix.role if matrix.is_matrix else "other"
        a = ParamSpec((*experts, self.rank, inputs), Init((3 * inputs) ** -0.5, stacked=matrix.routed), role)
        b = ParamSpec((*experts, outputs, self.rank), Init(), role, rope_rows=matrix.rope_rows)
        splits_outputs = matrix.tp_dim == len(experts)
        return (
            replace(a, tp_dim=None if splits_outputs else matrix.tp_dim, routed=matrix.routed),
            replace(b, tp_dim=matrix.tp_dim if splits_outputs else None, routed=matrix.routed),
        )
