"""Applies `[lora]` to a model's shape, and checks that each of its targets names a linear."""

import dataclasses
import re

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.lora import LoraSpec, linear_weights


def with_adapters(shape: ModelShape, config: Config) -> ModelShape:
    """Returns the shape whose description has the job's adapters, and in which nothing else trains."""
    settings = config.lora
    if not settings.rank:
        return shape
    if (spec := describe(shape).spec) is None:
        raise InputError(
            f"lora.rank needs a family of layer specs, and model.name = {shown(shape.family)} is a hand-written "
            "module. Set lora.rank = 0, and train a part of it with training.freeze."
        )
    if config.model.converters:
        raise InputError("lora.rank cannot be combined with model.converters, whose linears take no adapter.")
    if config.checkpoint.create_seed_checkpoint:
        raise InputError("checkpoint.create_seed_checkpoint writes a base, which has no adapters. Set lora.rank = 0.")
    params = spec.tensors(with_tied=True)
    linears = linear_weights(params)
    for pattern in settings.targets:
        if not any(re.search(pattern, name) for name in linears):
            kinds = dict.fromkeys(re.sub(r"^layers\.\d+\.", "layers.N.", name) for name in linears)
            raise InputError(f"lora.targets: {shown(pattern)} matches no linear. This model has {', '.join(kinds)}.")
    if settings.targets:
        weights = [weight for name, weight in linears.items() if any(re.search(p, name) for p in settings.targets)]
    else:
        weights = [weight for weight in linears.values() if params[weight].is_matrix]
    return dataclasses.replace(shape, lora=LoraSpec(settings.rank, settings.alpha or settings.rank, tuple(weights)))
