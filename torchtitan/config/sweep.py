"""Expands a file's `[sweep]` into the settings of each trial."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtitan.config.files import SettingsLayer, SweepTable, dotted_entries, read_settings
from torchtitan.config.keys import KEYS, LENGTH_FORMS
from torchtitan.config.loading import build_config
from torchtitan.config.settings import Setting, make_setting
from torchtitan.errors import InputError, shown

MAX_TRIALS = 10_000
_OF_THE_SWEEP = ("job.config_file", "job.dump_folder", "job.device")
_GRID_EXAMPLE = '{ "optimizer.lr" = [1e-3, 3e-3] }'


@dataclass(frozen=True)
class Grid:
    """The variants, crossed with the values of each key. The variant changes slowest, and the last key fastest."""

    variants: list[dict[str, Setting]]
    axes: dict[str, list[Setting]]

    def __len__(self) -> int:
        return len(self.variants) * math.prod(map(len, self.axes.values()))

    def trials(self) -> list[dict[str, Setting]]:
        points = [dict(zip(self.axes, point, strict=True)) for point in itertools.product(*self.axes.values())]
        return [variant | point for variant in self.variants for point in points]


def read_grid(layers: Sequence[SettingsLayer], flags: Mapping[str, Setting], given: SweepTable | None = None) -> Grid:
    """Reads the sweep. As with any key, a file's `grid` or `variants` replaces that of a file which it extends."""
    tables = [table for table in (*(layer.sweep for layer in layers), given) if table]
    sources = {name: table for table in tables for name in table.entries}
    axes = _axes(sources["grid"]) if "grid" in sources else {}
    variants = _variants(sources["variants"]) if "variants" in sources else []
    file = flags["job.config_file"].value if "job.config_file" in flags else "The debug job"
    if not (axes or variants):
        raise InputError(f"{file} has nothing to sweep. Add [sweep], with variants or a grid such as {_GRID_EXAMPLE}.")
    count = max(1, len(variants)) * math.prod(map(len, axes.values()))
    if count > MAX_TRIALS:
        raise InputError(f"{file}: the sweep has {count:,} trials, more than the limit of {MAX_TRIALS:,}. Divide it.")
    varied = {key for variant in variants for key in variant}
    for key in sorted(varied & axes.keys()):
        raise InputError(f"{file}: both sweep.grid and sweep.variants set {key}. Keep it in one of them.")
    for key in [*axes, *sorted(varied)]:
        if key in _OF_THE_SWEEP:
            raise InputError(f"{file}: {key} holds for the whole sweep, and cannot be swept. Set it outside [sweep].")
        for other in next((forms for forms in LENGTH_FORMS if key in forms), [key]):
            if other in flags:
                raise InputError(
                    f"--{flags[other].written_as} would replace {key}, which the sweep varies. Leave it out."
                )
    for settings in (*variants, *({each.key: each} for values in axes.values() for each in values)):
        build_config({key: each for key, each in settings.items() if key in KEYS})  # a wrong value is named at once
    return Grid(variants or [{}], axes)


def _axes(table: SweepTable) -> dict[str, list[Setting]]:
    grid, origin = table.entries["grid"], f"{table.origin}, sweep.grid"
    if not isinstance(grid, dict):
        raise InputError(f"{origin} = {shown(grid)} should be a table, such as {_GRID_EXAMPLE}.")
    axes: dict[str, list[Setting]] = {}
    for name, values in dotted_entries(grid, origin):
        if re.search(r"\[|\.\d|^(phases|optimizer\.groups|\w+\.sources)\.", name):
            raise InputError(f"{origin}: {shown(name)} lies inside a list. Give the whole list in sweep.variants.")
        key = make_setting(name, values[0] if isinstance(values, list) and values else values, origin).key
        if not (isinstance(values, list) and values):
            raise InputError(f"{origin}: {name} = {shown(values)} should be a list of at least one value.")
        if key in axes:
            raise InputError(f"{origin} lists {key} twice. Keep one of them.")
        axes[key] = [make_setting(name, value, origin) for value in values]
    return axes


def _variants(table: SweepTable) -> list[dict[str, Setting]]:
    variants: Any = table.entries["variants"]
    if not isinstance(variants, list) or not all(isinstance(each, dict) for each in variants):
        raise InputError(f"{table.origin}: sweep.variants should be a list of tables, each under [[sweep.variants]].")
    return [read_settings(each, f"{table.origin}, sweep.variants[{at}]") for at, each in enumerate(variants)]
