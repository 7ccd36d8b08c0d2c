"""The schema seen as a flat table of dotted keys."""

import functools
import math
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from torchtitan.config.fields import Section
from torchtitan.config.schema import Config


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS: Mapping[str, FieldInfo] = dict(_walk(Config, ""))
TOKEN_FORMS = {"training.steps": "training.total_tokens", "lr_scheduler.warmup_steps": "lr_scheduler.warmup_tokens"}
RELATIVE_FORMS = {
    "training.steps": "training.tokens_per_parameter",
    "lr_scheduler.warmup_steps": "lr_scheduler.warmup_ratio",
}
DECAY_FORMS = ("lr_scheduler.decay_ratio", "lr_scheduler.decay_steps")
# Each entry lists the keys that give one length in different units.
LENGTH_FORMS = (*((name, TOKEN_FORMS[name], RELATIVE_FORMS[name]) for name in TOKEN_FORMS), DECAY_FORMS)
PLUGIN_KEYS: dict[str, Any] = {}  # those that plugins have added to `[model]`, with their types


def bare_type(annotation: Any) -> Any:
    """Returns the type without its range and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, types.UnionType):
        return bare_type(get_args(annotation)[0])
    return annotation


def value_of(config: Config, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), config)


def derived_lengths(given: Callable[[str], Any]) -> list[str]:
    """Names the lengths in steps that follow from another key. `given` returns a key's value."""
    return [name for name in TOKEN_FORMS if (given(TOKEN_FORMS[name]), given(RELATIVE_FORMS[name])) != (None, None)]


def is_set(config: Config, name: str) -> bool:
    *sections, leaf = name.split(".")
    return leaf in functools.reduce(getattr, sections, config).model_fields_set


def flatten(config: Config) -> dict[str, Any]:
    """Returns the configuration's plain values by dotted key."""
    document = config.model_dump()
    names = [*KEYS, *(f"model.{leaf}" for leaf in config.model.model_extra or ())]
    return {name: functools.reduce(dict.__getitem__, name.split("."), document) for name in names}


def fewest_ranks(config: Config) -> int:
    degrees = [value for name, value in config.parallelism if name.endswith("_degree") and "expert" not in name]
    ranks, settings = math.prod(max(1, degree) for degree in degrees), config.parallelism
    if settings.data_parallel_shard_degree != -1:
        return ranks
    # FSDP takes the ranks that are left, and expert parallelism needs enough of them.
    inner = settings.context_parallel_degree * settings.tensor_parallel_degree
    return ranks // inner * math.lcm(inner, settings.expert_parallel_degree)


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        table = document
        for section in sections:
            table = table.setdefault(section, {})
        table[leaf] = value
    return document


def replace(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns a copy with those values changed. An unset key stays unset, since a checkpoint may yet supply it."""
    kept = {name: value for name, value in flatten(config).items() if is_set(config, name)}
    return Config.model_validate(nest({**kept, **changes}))
