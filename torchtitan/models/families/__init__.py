"""The registry of model families. Each built-in one is a file here, and imports no torch."""

import dataclasses
import typing
from collections.abc import Collection, Mapping
from typing import Any

from torchtitan.config.keys import PLUGIN_KEYS
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import either
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    olmo_hybrid,
    olmoe,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
    smollm3,
)
from torchtitan.models.family import Family, Flavor
from torchtitan.models.shape import SECTION_FIELDS, ModelShape

# An export that its own family's architecture cannot express tries the others in this order.
_BUILT_IN = (
    llama.LLAMA3,
    llama.LLAMA2,
    mistral.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    smollm3.FAMILY,
    gemma3.FAMILY,
    olmo2.FAMILY,
    mixtral.FAMILY,
    olmoe.FAMILY,
    deepseek_v3.FAMILY,
    olmo3.FAMILY,
    gpt_oss.FAMILY,
    qwen3_5.FAMILY,
    qwen3_next.FAMILY,
    olmo_hybrid.FAMILY,
    glm4_moe.FAMILY,
)

FAMILIES = {family.name: family for family in _BUILT_IN}
LLAMAS = ("llama2", "llama3")


def family_of(shape: ModelShape) -> Family:
    return FAMILIES[shape.family]


def describe(shape: ModelShape, depth_init: bool = True) -> ModelDescription:
    """`depth_init` changes only the parameters' initial values."""
    return family_of(shape).describe(shape, depth_init)


def replaces_built_in(name: str) -> bool:
    return any(family.name == name and family is not FAMILIES[name] for family in _BUILT_IN)


def register_family(
    name: str,
    shape_type: type[DecoderShape] = DecoderShape,
    *,
    flavors: Mapping[str, Flavor],
    defaults: Mapping[str, Any] | None = None,
    huggingface: Architecture | None = None,
    unused_keys: Collection[str] = (),
) -> None:
    """Adds a family that layer specs describe, for `model.name` to choose.

    `shape_type` turns the options into specs, and each field that it adds becomes a key of `[model]`.
    `defaults` are the family's values for keys that neither the job nor the flavor sets.
    `huggingface` maps it to a `transformers` architecture, for import and export.
    `unused_keys` are keys of `[model]` that the family does not read. A job that sets one is refused.
    """
    if not issubclass(shape_type, DecoderShape):
        raise TypeError(f"The shape of {name} should be a DecoderShape. For a module of your own, use register_model.")
    add(Family(name.lower(), dict(flavors), shape_type, dict(defaults or {}), huggingface, tuple(unused_keys)))


def add(family: Family) -> None:
    """Replaces any family of that name except a Llama, so a plugin keeps working when its name becomes built in."""
    name = family.name
    if name in LLAMAS:
        raise ValueError(f"{name} is a built-in family. Register yours under another name.")
    if not family.flavors:
        raise ValueError(f"{name} needs at least one flavor.")
    if unknown := [key for key in family.unused_keys if key not in ModelConfig.model_fields]:
        raise ValueError(f"unused_keys of {name}: [model] has no {either(unknown)}.")
    given = {*family.defaults, *(key for flavor in family.flavors.values() for key in flavor.options)}
    if unknown := sorted(given - {each.name for each in dataclasses.fields(family.shape_type)}):
        raise ValueError(f"The defaults or flavors of {name} set {either(unknown)}, which its shape lacks.")
    if own := [option for option in family.options if option not in (*ModelConfig.model_fields, *SECTION_FIELDS)]:
        types = typing.get_type_hints(family.shape_type, include_extras=True)
        PLUGIN_KEYS.update({f"model.{option}": types[option] for option in own})
    FAMILIES[name] = family
