"""Reads a TOML file, the files that it extends and their rules, as layers of settings."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli

from torchtitan.config.rules import Layer, read_when
from torchtitan.config.schema import Config
from torchtitan.config.settings import NAMES, SECTIONS, Setting, make_setting
from torchtitan.config.support import NO_OWN_KEYS
from torchtitan.config.upstream import PLACEHOLDERS
from torchtitan.errors import InputError, either, nearest, shown
from torchtitan.text_files import read_small_text

MAX_FILE_BYTES = 2**20
MAX_FILES = 64  # a file counts each time that it is extended


def read_layers(path: str | Path) -> list[Layer]:
    """Weakest first: the extended files, each with its rules; then this file; then its own rules."""
    layers: list[Layer] = []
    opened = 0

    def read(chain: list[Path]) -> None:
        nonlocal opened
        *extending, file = chain
        if os.path.realpath(file) in map(os.path.realpath, extending):
            raise InputError(f"extends goes in a circle: {' -> '.join(map(str, chain))}. Remove one of these links.")
        if (opened := opened + 1) > MAX_FILES:
            raise InputError(f"{path} extends more than the limit of {MAX_FILES} files.")
        document = _parse(file, f"the file that {extending[-1]} extends," if extending else "the configuration file")
        bases, rules = document.pop("extends", []), document.pop("rules", [])
        for base in _bases(bases, file):
            read([*chain, base])
        layers.append(Layer(_own_settings(document, str(file))))
        layers.extend(_rules(rules, file))

    read([Path(path)])
    return layers


def read_settings(table: Mapping[str, Any], origin: str) -> dict[str, Setting]:
    """By main key, from nested tables, dotted names or a mixture."""
    settings: dict[str, Setting] = {}
    for name, value in _entries(table, "", origin):
        if name == "job.config_file":
            if value in (None, "None", ""):
                continue
            raise InputError(f"{origin}: job.config_file works only as a flag. To build on a file, use extends.")
        if name not in NAMES and name.rpartition(".")[2] == "extends":
            raise InputError(f"{origin}: {name} belongs at the top of the file, above the first [section].")
        setting = make_setting(name, value, origin)
        earlier = settings.setdefault(setting.key, setting)
        if earlier.value is None or (_is_placeholder(earlier) and setting.value is not None):
            settings[setting.key] = setting
        elif earlier is not setting and earlier.value != setting.value and not _is_placeholder(setting):
            raise InputError(f"{origin}: {earlier.written_as} and {name} are one key, but disagree. Keep one of them.")
    return settings


def _is_placeholder(setting: Setting) -> bool:
    return setting.value is None or setting.value == PLACEHOLDERS.get(setting.written_as)


def _own_settings(document: Mapping[str, Any], origin: str) -> dict[str, Setting]:
    """If the file names a module that adds keys, that unsupported setting is why they are unknown."""
    try:
        return read_settings(document, origin)
    except InputError as error:
        for section, leaf in (("job", "custom_config_module"), ("experimental", "custom_args_module")):
            if isinstance(table := document.get(section), dict) and table.get(leaf):
                refusal = f"This version does not support {section}.{leaf} = {shown(table[leaf])}: {NO_OWN_KEYS}."
                raise InputError(f"{error} {refusal}") from None
        raise


def _parse(path: Path, what: str) -> dict[str, Any]:
    text = read_small_text(path, what, MAX_FILE_BYTES)
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid TOML: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: a value is too long or nested too deeply.") from None


def _bases(value: Any, file: Path) -> list[Path]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name and "\0" not in name for name in names):
        raise InputError(f"{file}: extends = {shown(value)} should be the name of a TOML file, or a list of them.")
    return [file.parent / os.path.expanduser(name) for name in names]


def _rules(rules: Any, file: Path) -> Iterator[Layer]:
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise InputError(f"{file}: each rule starts with [[rules]], in double brackets.")
    for number, rule in enumerate(rules, 1):
        origin = f"{file}, rule {number}"
        if rule.keys() != {"when", "set"} or not isinstance(rule["set"], dict):
            raise InputError(f"{origin} has {shown(list(rule))}. A rule has two tables, when and set.")
        settings = read_settings(rule["set"], origin)
        if "job.device" in settings:
            raise InputError(f"{origin} sets job.device, by which rules are chosen. Set it outside the rules.")
        yield Layer(settings, read_when(rule["when"], origin))


def _entries(table: Mapping[str, Any], prefix: str, origin: str) -> Iterator[tuple[str, Any]]:
    for leaf, value in table.items():
        name = prefix + leaf.replace("-", "_")
        if name in NAMES or not isinstance(value, dict):
            yield name, value
        elif name in SECTIONS:
            yield from _entries(value, name + ".", origin)
        else:
            guess = nearest(name.lower(), SECTIONS)
            fix = f"Did you mean [{guess}]?" if guess else f"Use {either(Config.model_fields)}."
            raise InputError(f"{origin}: unknown section [{name}]. {fix}")
