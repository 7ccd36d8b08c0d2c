"""Finds the parts of a model, or of one stage of it, by its sharding plan."""

from typing import Any

from torch import nn

from torchtitan.models.plan import ShardingPlan


def blocks_of(model: nn.Module, plan: ShardingPlan) -> dict[int, nn.Module]:
    return {int(layer): block for layer, block in model.get_submodule(plan.blocks).named_children()}


def child(module: nn.Module, name: str) -> Any:
    """None if another stage has it."""
    return getattr(module, name)
