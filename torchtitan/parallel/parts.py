"""Finds the parts of a model, or of one stage of it, by its description, and reaches their weights."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.description import ModelDescription
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.specs.decoder import StageUnit


def blocks_of(model: nn.Module, description: ModelDescription) -> dict[int, nn.Module]:
    return {int(layer): block for layer, block in model.get_submodule(description.blocks).named_children()}


def module_at(model: nn.Module, path: str) -> Any:
    """Returns the module at that path, or None if another pipeline stage holds it."""
    module: Any = model
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def units_of(model: nn.Module, description: ModelDescription, *kinds: str) -> list[tuple[StageUnit, Any]]:
    """Returns each unit of those kinds that the model holds, with its main module, in the model's order."""
    found = ((unit, module_at(model, unit.module)) for unit in description.units if unit.kind in kinds)
    return [(unit, module) for unit, module in found if module is not None]


def sparse_layers(model: nn.Module, description: ModelDescription) -> dict[int, MoE]:
    return {unit.layer: moe for unit, moe in units_of(model, description, "moe") if unit.layer is not None}


def self_contained(model: nn.Module, parts: Iterable[nn.Module | None]) -> list[nn.Module]:
    """Returns the parts that share no parameter with the rest of the model.

    Only those can gather or cast their weights by themselves. A shared parameter is left to the root.
    """

    def count_uses(module: nn.Module) -> collections.Counter[Tensor]:
        return collections.Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    uses = count_uses(model)
    present = (part for part in parts if part is not None)
    return [part for part in present if all(uses[weight] == count for weight, count in count_uses(part).items())]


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
