"""Gives a model's modules the adapters that its description lists."""

import torch
from torch import nn

from torchtitan.errors import InputError
from torchtitan.kernels.linear import Linear
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.specs.lora import LoraSpec, adapter_names
from torchtitan.models.specs.params import Params


def add_adapters(model: nn.Module, lora: LoraSpec, params: Params) -> None:
    """The new parameters are on the meta device."""
    adapted_experts: dict[str, list[str]] = {}
    for weight in lora.weights:
        path, _, attribute = weight.rpartition(".")
        module = model.get_submodule(path)
        for name in adapter_names(weight):
            factor = nn.Parameter(torch.empty(params[name].shape, device="meta"))
            module.register_parameter(name.rpartition(".")[2], factor)
        if params[weight].routed:
            adapted_experts.setdefault(path.rpartition(".")[0], []).append(attribute)
        elif isinstance(module, Linear):
            module.lora_scale = lora.scale
        else:
            raise InputError(
                f"lora.targets: {path} is a {type(module).__name__}, and only torchtitan's own Linear takes an "
                "adapter. Name other targets."
            )
    for path, matrices in adapted_experts.items():
        moe = model.get_submodule(path)
        assert isinstance(moe, MoE)
        moe.apply_experts.use_adapters(moe.experts.list_adapters(matrices), lora.scale)
