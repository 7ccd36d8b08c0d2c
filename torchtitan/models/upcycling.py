"""Divides an MLP among experts, so that the mixture computes the same function.

An MLP's output is a sum over its hidden units. The mixture keeps it if each unit counts once for every token, in the
shared expert or in the routed ones whose weights have a constant sum.
"""

import math
from dataclasses import dataclass
from typing import Self

from torchtitan.errors import InputError
from torchtitan.layout.degrees import divisors
from torchtitan.models.specs.mlp import MLPSpec, MoESpec, output_tensors
from torchtitan.models.specs.params import ParamSpec


@dataclass(frozen=True)
class Origin:
    """Names the hidden units of a stored tensor with which a new one begins."""

    name: str
    axis: int | None  # the stored tensor's dimension that counts hidden units, if it has one
    units: tuple[range, ...]  # the routed experts take these in turn
    scale: float = 1.0  # multiplies the values
    share: float = 1.0  # of the gradient of those units, which each copy can expect
    tokens: float = 1.0  # the share of the tokens that each copy sees


@dataclass(frozen=True)
class NewTensor:
    """A tensor of a grown model. What its origin does not fill is `constant`, or else comes from the seed."""

    origin: Origin | None = None
    constant: float | None = None
    equal_rows: int = 1  # each so many neighbouring rows all start as the first of them


@dataclass(frozen=True)
class Upcycling:
    mlp: MLPSpec
    moe: MoESpec
    shared: range  # the hidden units that go to the shared expert
    routed: tuple[range, ...]  # the others, in slices that neighbouring experts take in turn; empty if there are none

    @classmethod
    def of(cls, mlp: MLPSpec, moe: MoESpec) -> Self:
        """Raises `InputError` if the mixture cannot start as that MLP."""
        router, width, units = moe.router, moe.expert.hidden_dim, range(mlp.hidden_dim)
        shared_width = moe.shared.hidden_dim if moe.shared else 0
        if not (router.normalize or (router.score == "softmax" and router.top_k == router.n_experts)):
            if shared_width < len(units):
                raise InputError(
                    "With model.moe.normalize_weights = false, the weights of a token's experts have no constant sum, "
                    "so the mixture cannot start as the trained MLP. Set it to true, or give the model shared experts "
                    f"that are {len(units)} wide in all."
                )
            return cls(mlp, moe, units, ())
        shared = units[: min(shared_width, max(0, len(units) - width))]
        rest, fewest = units[len(shared) :], math.ceil((len(units) - len(shared)) / width)
        # Neighbours with equal scores are chosen together, so a token must take, and a group hold, whole sets of them.
        possible = divisors(math.gcd(router.top_k, router.n_experts // router.n_groups))
        if possible[-1] < fewest:
            in_groups = " in each of model.moe.n_groups" if router.n_groups > 1 else ""
            raise InputError(
                f"Experts of width {width} cannot start as the trained MLP of width {len(units)}: each token needs all "
                f"of its hidden units. Set model.moe.hidden_dim = {len(units)}, or make model.moe.top_k and the number "
                f"of experts{in_groups} multiples of {fewest}."
            )
        count = next(count for count in possible if count >= fewest)
        slices = (rest[len(rest) * at // count : len(rest) * (at + 1) // count] for at in range(count))
        return cls(mlp, moe, shared, tuple(slices))

    def __str__(self) -> str:
        experts = f"each of the {self.moe.router.n_experts} experts"
        if not self.routed:
            return f"the shared expert is the MLP, and {experts} starts with an output of zero"
        part = "the rest" if self.shared else "the MLP"
        if len(self.routed) > 1:
            part = f"one of {len(self.routed)} slices of {part}"
        first = f"the shared expert has {len(self.shared):,} of the MLP's hidden units, and " if self.shared else ""
        return f"{first}{experts} is a copy of {part}"

    def tensors(self, dim: int, module: str) -> dict[str, NewTensor]:
        """Plans each tensor of the mixture, by its name there. `module` is the path of the stored MLP."""
        origins: dict[str, Origin] = {}
        for name, param in self.mlp.tensors(dim, 0.0).items():
            origins |= self._origins(name, param, f"{module}.{name}")
        zeros = output_tensors(self.moe, dim) + (["shared_expert_gate.weight"] if self.shared else [])
        return {
            name: NewTensor(
                origins.get(name),
                0.0 if name in zeros else None,
                max(1, len(self.routed)) if name.startswith("router.") else 1,
            )
            for name in self.moe.tensors(dim, 0.0)
        }

    def _origins(self, name: str, param: ParamSpec, stored: str) -> dict[str, Origin]:
        """Says where one tensor of the MLP goes. Tensor parallelism splits the dimension of its hidden units."""
        router, axis, is_output = self.moe.router, param.tp_dim, name.startswith("w2.")
        origins = {}
        if self.shared and (axis is not None or not self.routed):
            # The gate starts from weights of zero, so it is one half for every token.
            scale = 2.0 if is_output and self.moe.shared_gate else 1.0
            origins[f"shared_experts.{name}"] = Origin(stored, axis, (self.shared,), scale)
        if self.routed:
            slices = 1 if axis is None else len(self.routed)
            scale = slices / router.scale if is_output else 1.0
            stack = "output_bias" if axis is None else f"experts.{name.removesuffix('.weight').replace('.', '_')}"
            tokens = router.top_k / router.n_experts
            origins[stack] = Origin(stored, axis, self.routed, scale, slices / router.n_experts, tokens)
        return origins
