"""Pretraining of language models in which the layout changes speed and memory, never the result."""

import importlib
from typing import Any

__version__ = "0.1.0"

# The public names, by module. Each loads when first used, so that checking a configuration does not import torch.
_PUBLIC = {
    "api.jobs": ("make_config", "run_job"),
    "api.sharding": ("shard",),
    "api.steps": ("StepOutput", "make_train_step"),
    "config.schema": ("Config",),
    "data.registry": ("register_dataset",),
    "errors": ("InputError", "RunError"),
    "kernels.attention": ("register_attention",),
    "kernels.choice": ("Kernels",),
    "kernels.linear": ("Linear",),
    "kernels.options": ("Activation",),
    "kernels.recurrence": ("SequencePieces", "chunk_decays"),
    "layout.model_cost": ("MixerCost",),
    "models.architecture": ("Architecture", "read_windows", "write_windows"),
    "models.decoder_shape": ("DecoderShape",),
    "models.families": ("register_family",),
    "models.family": ("Flavor",),
    "models.handwritten": ("ShardingPlan", "Sublayer", "register_model"),
    "models.layers.head": ("Head",),
    "models.objective": ("HiddenStateLoss",),
    "models.layers.norm": ("ProjectionNorm",),
    "models.shape": ("ModelShape",),
    "models.specs.attention": (
        "AttentionSpec",
        "LinearScaling",
        "Llama3Scaling",
        "QKNormSpec",
        "RopeSpec",
        "YarnScaling",
    ),
    "models.specs.decoder": ("DecoderSpec", "LayerSpec"),
    "models.specs.mixer": ("Mixer", "MixerInputs"),
    "models.specs.mlp": ("MLPSpec",),
    "models.specs.params": ("Init", "NormSpec", "ParamSpec", "linear_params"),
    "optim.rules.base": ("ElementwiseRule", "MatrixRule"),
    "optim.rules.registry": ("register_update_rule",),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
