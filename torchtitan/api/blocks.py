"""The repeated blocks of any module: the unit of activation checkpointing, compilation and sharding."""

from collections.abc import Iterable

from torch import nn


def find_blocks(model: nn.Module, given: Iterable[nn.Module] | None = None) -> list[nn.Module]:
    """By default, the members that have weights in each outermost `ModuleList`, `ModuleDict` or `Sequential`."""
    if given is None:
        return list(dict.fromkeys(_members(model)))
    blocks, inside = list(dict.fromkeys(given)), set(model.modules())
    if not inside.issuperset(blocks):
        raise ValueError("Each of `blocks` must be a submodule of the model.")
    return blocks


def _members(module: nn.Module) -> Iterable[nn.Module]:
    for member in module.children():
        if not _is_container(module) or isinstance(member, nn.ModuleList | nn.ModuleDict):  # those have no forward
            yield from _members(member)
        elif next(member.parameters(), None) is not None:
            yield member


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
