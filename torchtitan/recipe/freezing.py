"""Applies `training.freeze` to a model's shape, and checks that it names parameters and leaves some to train."""

import dataclasses
import re

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape


def with_frozen_parameters(shape: ModelShape, config: Config) -> ModelShape:
    """Returns the shape whose description has the job's frozen parameters. It must already have all its parameters."""
    if not (patterns := tuple(config.training.freeze)):
        return shape
    for pattern in patterns:
        _check_pattern(pattern, describe(shape))
    shape = dataclasses.replace(shape, freeze_patterns=patterns)
    check_something_trains(describe(shape))
    return shape


def _check_pattern(pattern: str, description: ModelDescription) -> None:
    names = list(description.unique_params)
    if any(re.search(pattern, name) for name in names):
        return
    setting = f"training.freeze: {shown(pattern)}"
    for second, first in description.tied.items():
        if re.search(pattern, second):
            raise InputError(
                f"{setting} matches only {second}, which is the same parameter as {first}. Name that to freeze both."
            )
    raise InputError(f"{setting} matches no parameter. Their names are such as {', '.join(names[:3])}.")


def check_something_trains(description: ModelDescription) -> None:
    if any(param.trainable for param in description.params.values()):
        return
    shape = description.shape
    if shape.freeze_patterns:
        raise InputError(
            f"training.freeze = {shown(list(shape.freeze_patterns))} leaves no parameter that trains. Narrow it."
        )
    raise InputError(f"model.name = {shown(shape.family)} has no parameter that trains. Leave some unfrozen.")
