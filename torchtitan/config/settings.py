"""Turns a name and value, as a user wrote them in a file or flag, into a main key and a typed value."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_origin

import tomli
from pydantic import TypeAdapter, ValidationError

from torchtitan.config.keys import KEYS, PLUGIN_KEYS, bare_type
from torchtitan.config.upstream import ALIASES
from torchtitan.errors import InputError, either, nearest, shown
from torchtitan.redaction import remember_secrets

NAMES = [*KEYS, *ALIASES]
SECTIONS = {name.rsplit(".", depth)[0] for name in NAMES for depth in range(1, name.count(".") + 1)}
_MAX_GUESSES = 2  # a leaf such as `enable` could be any section's
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    written_as: str
    origin: str


def type_of(name: str) -> Any:
    alias = ALIASES.get(name)
    if alias and alias.switch:
        return bool
    return bare_type(KEYS[alias.key if alias else name].annotation)


def unknown_key(name: str, origin: str) -> InputError:
    if name in SECTIONS:
        return InputError(f"{origin}: {name} is a section, not a key. Write [{name}] with its keys below.")
    guess = either(_meant(name))
    fix = f"Did you mean {guess}?" if guess else "`torchtitan config schema` lists the keys."
    return InputError(f"{origin}: unknown key {shown(name)}. {fix}")


def _meant(name: str) -> list[str]:
    """Guesses the keys that a wrong name was meant to be.

    Section and leaf are compared separately, since a long section in common would make any two keys look alike.
    """
    section, _, leaf = name.lower().rpartition(".")
    section = nearest(section, SECTIONS) or section
    siblings = [known.rpartition(".")[2] for known in (*NAMES, *PLUGIN_KEYS) if known.rpartition(".")[0] == section]
    # A right key in the wrong section is as common as a misspelt one.
    if leaf not in siblings and (section in SECTIONS or not section):
        for names in (KEYS, ALIASES) if not nearest(leaf, siblings) else (KEYS,):
            if 0 < len(elsewhere := [known for known in names if known.rpartition(".")[2] == leaf]) <= _MAX_GUESSES:
                return elsewhere
    sibling = nearest(leaf, siblings)
    return [f"{section}.{sibling}".lstrip(".")] if sibling else []


def may_be_plugin_key(name: str) -> bool:
    """Whether a plugin could add this key. Whether one does is known only after the plugins are imported."""
    return name not in NAMES and name.startswith("model.") and name.removeprefix("model.").isidentifier()


def plugin_setting(setting: Setting) -> Setting:
    if setting.key not in PLUGIN_KEYS:
        positive = setting.key.replace(".no_", ".", 1)
        if PLUGIN_KEYS.get(positive) is bool and setting.value == "true":  # a flag with no value
            return replace(setting, key=positive, value=False)
        raise unknown_key(setting.key, setting.origin)
    if setting.value in (None, "None"):
        return replace(setting, value=None)
    kind = PLUGIN_KEYS[setting.key]
    value = setting.value
    if get_origin(bare_type(kind)) is tuple:  # a shape is frozen, so its lists are tuples
        value = coerce(value, list[get_args(bare_type(kind))[0]])  # type: ignore[misc]
    value = coerce(value, bare_type(kind))
    try:
        value = TypeAdapter(kind).validate_python(tuple(value) if isinstance(value, list) else value, strict=True)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ")
        raise InputError(f"{setting.origin}: {setting.key} = {shown(setting.value)} {reason}.") from None
    return replace(setting, value=list(value) if isinstance(value, tuple) else value)


def make_setting(name: str, value: Any, origin: str) -> Setting:
    if may_be_plugin_key(name):
        return Setting(name, value, name, origin)
    if name not in NAMES:
        raise unknown_key(name, origin)
    alias = ALIASES.get(name)
    written, value = value, coerce(value, type_of(name))
    remember_secrets(value)
    # TOML has no null, and this is how torchtitan's flags spell it. A choice called `none` stays that.
    if written == "None" and value != "none" and KEYS[alias.key if alias else name].default is None:
        value = None
    if alias and alias.switch:
        if not isinstance(value, bool):
            raise InputError(f"{origin}: {name} = {shown(value)} should be true or false.")
        value = alias.switch[value]
    return Setting(alias.key if alias else name, value, name, origin)


def coerce(value: Any, kind: Any) -> Any:
    """Reads the unambiguous spellings of a value. What it cannot read it leaves for validation to name."""
    if get_origin(kind) is Literal and value is not None:
        return next((choice for choice in get_args(kind) if choice.lower() == str(value).lower()), value)
    if get_origin(kind) is list:
        items = _split_list(value) if isinstance(value, str) else value
        return [coerce(item, bare_type(get_args(kind)[0])) for item in items] if isinstance(items, list) else value
    if isinstance(value, dict) and (fields := getattr(kind, "model_fields", None)):  # a table in a list
        return {
            name: coerce(item, bare_type(fields[name].annotation)) if name in fields else item
            for name, item in value.items()
        }
    if kind is bool and isinstance(value, str):
        return _BOOLEANS.get(value.lower(), value)
    if kind is str and type(value) is int:
        return str(value)
    if kind in (int, float) and isinstance(value, str):
        value = _number(value)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _number(text: str) -> int | float | str:
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def _split_list(text: str) -> Any:
    """Reads a list written as `a,b`, or as a TOML array, which can nest."""
    if not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        return tomli.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
