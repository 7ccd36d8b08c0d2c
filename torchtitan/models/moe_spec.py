"""How a mixture of experts routes its tokens and balances its load, as data. This file imports no torch."""

from dataclasses import dataclass

from torchtitan.errors import InputError, either
from torchtitan.layout.degrees import divisors


@dataclass(frozen=True)
class RouterSpec:
    """A token goes to the `top_k` experts whose score plus bias is highest. Their weights come from the score alone."""

    n_experts: int
    top_k: int
    score: str = "softmax"  # or `sigmoid`
    normalize: bool = True  # the chosen weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    # Only the experts of the `top_groups` best groups can be chosen. A group scores the sum of its two best.
    n_groups: int = 1
    top_groups: int = 1

    def check(self) -> None:
        experts, groups = self.n_experts, self.n_groups
        if self.top_k > experts:
            raise InputError(f"model.moe.top_k = {self.top_k} is above the {experts} experts. Use 1 to {experts}.")
        if groups > 1 and (experts % groups or groups == experts):
            raise InputError(
                f"model.moe.n_groups = {groups} does not divide the {experts} experts into groups of two or more. "
                f"Use {either(divisors(experts)[:-1] or [1])}."
            )
        fewest = -(-self.top_k * groups // experts)
        if not fewest <= self.top_groups <= groups:
            raise InputError(
                f"model.moe.top_groups = {self.top_groups} does not suit {groups} groups of {experts // groups} "
                f"experts and a top_k of {self.top_k}. Use {fewest} to {groups}."
            )


@dataclass(frozen=True)
class Balancing:
    """It changes how a model trains and not what it computes, so it is no part of a layer's spec."""

    aux_loss_weight: float = 0.0
    aux_loss_scope: str = "sequence"  # or `global`
    z_loss_weight: float = 0.0
    bias_update_rate: float = 0.0
