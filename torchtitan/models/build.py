"""Builds any family's module, with its parameters on the meta device."""

import torch
from torch import nn

from torchtitan.kernels.choice import Kernels, choose_kernels
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape


def build_module(shape: ModelShape, kernels: Kernels | None = None, dropout: float = 0.0, seed: int = 0) -> nn.Module:
    """Its buffers are in host memory, with the values that its constructor gave them. `seed` is for random ones."""
    description = describe(shape)
    model = description.build(kernels or choose_kernels(torch.device("cpu"), reference=True), dropout, seed)
    for name, weight in model.named_parameters():
        weight.requires_grad_(description.params[name].trainable)
    return model


def allocate(model: nn.Module, device: torch.device, buffer_device: torch.device | None = None) -> None:
    """Works as `to_empty` does, but the buffers keep their values and a tied weight stays tied."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if type(weight) is nn.Parameter:  # FSDP keeps its own tied
            names.setdefault(weight, []).append(name)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    moved = {buffer: buffer.to(buffer_device or device) for buffer in buffers.values()}
    for name, buffer in buffers.items():
        _assign(model, name, moved[buffer])
    for first, *others in names.values():
        for other in others:
            _assign(model, other, model.get_parameter(first))


def _assign(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def saved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers that were not registered with `persistent=False`."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
