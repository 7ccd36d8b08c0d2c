"""When a file's `[[rules]]` apply."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchtitan.config.settings import Setting, coerce
from torchtitan.errors import InputError, either, shown

CONDITIONS = {"device": str, "min_ranks": int, "max_ranks": int}
_MAX_PATTERN = 200


@dataclass(frozen=True)
class When:
    device: str | None = None
    min_ranks: int = 1
    max_ranks: int | None = None

    def holds(self, ranks: int, device: Callable[[], str]) -> bool:
        """`device` is asked last, since naming a GPU costs an import of torch."""
        if ranks < self.min_ranks or ranks > (self.max_ranks or ranks):
            return False
        return self.device is None or device_matches(self.device, device())


@dataclass(frozen=True)
class Layer:
    """Settings that override those of earlier layers, if `when` holds."""

    settings: dict[str, Setting]
    when: When | None = None


def device_matches(pattern: str, name: str) -> bool:
    """Matches whole words, so that `A10` does not match an A100."""
    words = f" {_words(name)} "
    return any(fnmatch.fnmatchcase(words, f"* {_words(option)} *") for option in pattern.split("|"))


def _words(text: str) -> str:
    return " ".join(re.split(r"[\s_-]+", text.strip().lower()))


def read_when(table: Any, origin: str) -> When:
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
    when = When(**values)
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
