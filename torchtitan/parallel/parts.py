"""Finds the parts of a model, or of one stage of it, by its sharding plan."""

from typing import Any

from torch import nn

from torchtitan.models.layers.moe import MoE
from torchtitan.models.plan import ShardingPlan


def blocks_of(model: nn.Module, plan: ShardingPlan) -> dict[int, nn.Module]:
    return {int(layer): block for layer, block in model.get_submodule(plan.blocks).named_children()}


def sparse_layers(model: nn.Module, plan: ShardingPlan) -> dict[int, MoE]:
    found = {layer: child(block, plan.moe) for layer, block in blocks_of(model, plan).items()} if plan.moe else {}
    return {layer: moe for layer, moe in found.items() if moe is not None}


def child(module: nn.Module, name: str) -> Any:
    """None if another stage has it."""
    return getattr(module, name)
