"""Finds the parts of a model, or of one stage of it, by its sharding plan, and reaches their weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.plan import ShardingPlan


def blocks_of(model: nn.Module, plan: ShardingPlan) -> dict[int, nn.Module]:
    return {int(layer): block for layer, block in model.get_submodule(plan.blocks).named_children()}


def sparse_layers(model: nn.Module, plan: ShardingPlan) -> dict[int, MoE]:
    found = {layer: child(block, plan.moe) for layer, block in blocks_of(model, plan).items()} if plan.moe else {}
    return {layer: moe for layer, moe in found.items() if moe is not None}


def child(module: nn.Module, name: str) -> Any:
    """None if another stage has it."""
    return getattr(module, name)


def substitute_weights(part: nn.Module, chosen: Callable[[Tensor], bool], convert: Callable[[Any], Tensor]) -> None:
    """While the part runs, each of its parameters that is now `chosen` reads as what `convert` makes of it."""
    slots: list[tuple[Any, str]] = [
        (module._parameters, name)
        for module in part.modules()
        for name, weight in module.named_parameters(recurse=False)
        if chosen(weight)
    ]
    if not slots:
        return

    def wrapper(forward: Forward) -> Forward:
        def substituted(*args: Any, **kwargs: Any) -> Any:
            # Read anew on each call: FSDP swaps its gathered parameters into the same slots.
            weights = [owner[name] for owner, name in slots]
            converted = {weight: convert(weight) for weight in dict.fromkeys(weights)}
            try:
                for (owner, name), weight in zip(slots, weights, strict=True):
                    owner[name] = converted[weight]
                return forward(*args, **kwargs)
            finally:
                for (owner, name), weight in zip(slots, weights, strict=True):
                    owner[name] = weight

        return substituted

    wrap_forward(part, wrapper)
