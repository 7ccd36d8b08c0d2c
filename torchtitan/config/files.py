"""Reads a TOML file, the files that it extends and their `[[rules]]`, as layers of settings."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchtitan.config.schema import Config
from torchtitan.config.settings import NAMES, SECTIONS, Setting, coerce, make_setting
from torchtitan.config.support import NO_OWN_KEYS
from torchtitan.config.upstream import PLACEHOLDERS
from torchtitan.errors import InputError, either, nearest, shown
from torchtitan.storage.text import read_small_text

CONDITIONS = {"device": str, "min_ranks": int, "max_ranks": int}
SWEEP_KEYS = ("grid", "variants")
_MAX_PATTERN = 200

MAX_FILE_BYTES = 2**20
MAX_FILES = 64  # a file counts each time that it is extended


@dataclass(frozen=True)
class RuleCondition:
    """The `when` of a rule."""

    device: str | None = None
    min_ranks: int = 1
    max_ranks: int | None = None

    def holds(self, ranks: int, device: Callable[[], str]) -> bool:
        """Whether the rule applies. `device` is called last, since naming a GPU costs an import of torch."""
        if ranks < self.min_ranks or ranks > (self.max_ranks or ranks):
            return False
        return self.device is None or device_matches(self.device, device())


@dataclass(frozen=True)
class SweepTable:
    """A file's `[sweep]`, as it was written. It belongs to no single job, so it is no part of a `Config`."""

    entries: Mapping[str, Any]
    origin: str


@dataclass(frozen=True)
class SettingsLayer:
    """Settings that override those of earlier layers, if `when` holds."""

    settings: dict[str, Setting]
    when: RuleCondition | None = None
    sweep: SweepTable | None = None


def read_layers(path: str | Path) -> list[SettingsLayer]:
    """Returns the layers weakest first: the extended files with their rules, this file, and then its own rules."""
    layers: list[SettingsLayer] = []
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
        sweep = _sweep(document.pop("sweep"), str(file)) if "sweep" in document else None
        layers.append(SettingsLayer(_own_settings(document, str(file)), sweep=sweep))
        layers.extend(_rules(rules, file))

    read([Path(path)])
    return layers


def read_settings(table: Mapping[str, Any], origin: str) -> dict[str, Setting]:
    """Returns a table's settings by main key. It takes nested tables, dotted names or a mixture."""
    settings: dict[str, Setting] = {}
    for name, value in dotted_entries(table, origin):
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
    """Reads a file's settings. If it names a module that adds keys, an error says that this is not supported."""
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


def _sweep(table: Any, origin: str) -> SweepTable:
    if not isinstance(table, dict):
        raise InputError(f"{origin}: sweep is a section. Write [sweep], with grid or variants below it.")
    for name in table.keys() - SWEEP_KEYS:
        raise InputError(f"{origin}: unknown key {shown(f'sweep.{name}')}. [sweep] has only grid and variants.")
    return SweepTable(table, origin)


def _rules(rules: Any, file: Path) -> Iterator[SettingsLayer]:
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise InputError(f"{file}: each rule starts with [[rules]], in double brackets.")
    for number, rule in enumerate(rules, 1):
        origin = f"{file}, rule {number}"
        if rule.keys() != {"when", "set"} or not isinstance(rule["set"], dict):
            raise InputError(f"{origin} has {shown(list(rule))}. A rule has two tables, when and set.")
        settings = read_settings(rule["set"], origin)
        if "job.device" in settings:
            raise InputError(f"{origin} sets job.device, by which rules are chosen. Set it outside the rules.")
        yield SettingsLayer(settings, read_when(rule["when"], origin))


def dotted_entries(table: Mapping[str, Any], origin: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for leaf, value in table.items():
        name = prefix + leaf.replace("-", "_")
        if name in NAMES or not isinstance(value, dict):
            yield name, value
        elif name in SECTIONS:
            yield from dotted_entries(value, origin, name + ".")
        else:
            guess = nearest(name.lower(), [*SECTIONS, "sweep"])
            fix = f"Did you mean [{guess}]?" if guess else f"Use {either(Config.model_fields)}."
            raise InputError(f"{origin}: unknown section [{name}]. {fix}")


def device_matches(pattern: str, name: str) -> bool:
    """Matches whole words, so that `A10` does not match an A100."""
    words = f" {_words(name)} "
    return any(fnmatch.fnmatchcase(words, f"* {_words(option)} *") for option in pattern.split("|"))


def _words(text: str) -> str:
    return " ".join(re.split(r"[\s_-]+", text.strip().lower()))


def read_when(table: Any, origin: str) -> RuleCondition:
    if not isinstance(table, dict):
        raise InputError(f'{origin}: when = {shown(table)} should be a table, such as {{ device = "H100" }}.')
    values = {}
    for written, value in table.items():
        name = written.replace("-", "_")
        if name not in CONDITIONS:
            raise InputError(f"{origin}: unknown condition {shown(written)}. Use {either(CONDITIONS)}.")
        values[name] = value = coerce(value, CONDITIONS[name])
        if name != "device" and (type(value) is not int or value < 1):
            raise InputError(f"{origin}: when.{name} = {shown(value)} should be a whole number from 1.")
    when = RuleCondition(**values)
    if when.device is not None and not _is_pattern(when.device):
        raise InputError(
            f'{origin}: when.device = {shown(when.device)} should be words of a device\'s name, such as "cpu", '
            f'"H100|H200" or "RTX 40*": not a regular expression, and at most {_MAX_PATTERN} characters.'
        )
    if when.max_ranks and when.min_ranks > when.max_ranks:
        raise InputError(f"{origin}: no rank count is from {when.min_ranks} to {when.max_ranks}. Swap the two.")
    return when


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value.strip()) <= _MAX_PATTERN and not re.search(r"\.\*|[\^$\\(+]", value)
