"""Decides which of a model's dropout modules get masks that do not depend on the layout."""

from collections.abc import Sequence

import torch
from torch import nn

from torchtitan.kernels.dropout import Dropout
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape
from torchtitan.parallel.module_probe import ModuleProbe


def name_dropouts(copies: Sequence[nn.Module], shape: ModelShape, dropout: float, device: torch.device) -> None:
    """Gives the dropout modules in each copy of the whole model their names, from which their masks derive.

    A plugin's `nn.Dropout` gets one only if it runs once in a pass, on [batch, seq, ...]. Otherwise two calls would
    have the same mask, so it keeps to PyTorch's generator.
    """
    modules = copies[0].named_modules()
    names = [name for name, module in modules if type(module) in (nn.Dropout, Dropout) and module.p > 0]
    if names and not describe(shape).is_built_in:
        suited = ModuleProbe(shape, device, dropout=dropout).random_draws().by_sequence
        names = [name for name in names if name in suited]
    for model in copies:
        for name in names:
            module = model.get_submodule(name)
            module.__class__ = Dropout  # in place, since the plugin may hold further references to it
            assert isinstance(module, Dropout)
            module.set_name(name)
