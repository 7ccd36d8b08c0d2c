"""Applies `training.freeze` to a model's shape, checks it, and says what it freezes."""

import dataclasses
import re

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape
from torchtitan.optim.groups import group_of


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


def describe_frozen(description: ModelDescription) -> str:
    params, is_sized = description.params, description.shape.vocab_size > 0
    ends = () if is_sized else (description.embedding, description.head)
    counted = [param for name, param in description.unique_params.items() if description.unit_of(name) not in ends]
    frozen, trained = (sum(param.numel for param in counted if param.trainable == trains) for trains in (False, True))
    text = f"{frozen:,} parameters, and {trained:,} train{'' if is_sized else ', besides the vocabulary'}"
    for second, first in description.tied.items():
        text += f"; {second} is {first}, and {'trains' if params[first].trainable else 'is frozen'} with it"
    lowest = next(unit for unit in description.units if unit.name not in description.forward_only_units)
    return f"{text}; backward ends in {lowest.name}"


def freezing_notes(config: Config, description: ModelDescription) -> list[str]:
    """Names the settings that reach only frozen parameters."""
    shape, params, groups, notes = description.shape, description.unique_params, config.optimizer.groups, []
    for group in groups:
        members = [param for name, param in params.items() if group_of(name, groups) is group]
        if members and not any(param.trainable for param in members):
            notes.append(f"optimizer.groups: match = {shown(group.match)}: no effect, since its parameters are frozen.")
    routers = [param.trainable for name, param in params.items() if name.endswith(".router.gate.weight")]
    if isinstance(shape, DecoderShape) and shape.balancing.bias_update_rate and routers and not any(routers):
        notes.append("model.moe.bias_update_rate: no effect, since every router is frozen.")
    return notes
