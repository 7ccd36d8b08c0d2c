"""Builds any family's module, with its parameters on the meta device."""

from typing import Any

import torch
from torch import nn

from torchtitan.kernels.choice import Kernels, choose_kernels
from torchtitan.models.decoder import Decoder
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.models.shape import ModelShape


def build_module(shape: ModelShape, kernels: Kernels | None = None, dropout: float = 0.0, seed: int = 0) -> nn.Module:
    """Its buffers are in host memory, with the values that its constructor gave them. `seed` is for random ones."""
    kernels = kernels or choose_kernels(torch.device("cpu"), reference=True)
    handwritten = family_of(shape).handwritten
    with torch.device("meta"):
        if handwritten is None:
            assert isinstance(shape, DecoderShape)
            return Decoder(shape.spec, kernels, dropout)
        module = handwritten.build(shape, kernels, dropout)
    if next(module.buffers(), None) is None:
        return module
    # Once more, and this time only the parameters go to the meta device, each as soon as it is made.
    hook: Any = _to_meta
    with nn.modules.module.register_module_parameter_registration_hook(hook), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return handwritten.build(shape, kernels, dropout)


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
    return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


def allocate(model: nn.Module, device: torch.device, buffer_device: torch.device | None = None) -> None:
    """As `to_empty`, but the buffers keep their values and a tied weight stays tied."""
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
    """Those that were not registered with `persistent=False`."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
