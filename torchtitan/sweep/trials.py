"""Checks a sweep's trials, and names each one's folder by all that decides its result."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchtitan import __version__
from torchtitan.config.files import SweepTable
from torchtitan.config.flags import parse_flags
from torchtitan.config.keys import KEYS, flatten, is_set, replace
from torchtitan.config.loading import Device, build_config, layers_of, merge_layers, overridden
from torchtitan.config.public import public_config, public_settings
from torchtitan.config.schema import Config
from torchtitan.config.settings import Setting
from torchtitan.config.sweep import read_grid
from torchtitan.errors import InputError, shown
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.observe.continuation import shapes_curve
from torchtitan.observe.record import without_none
from torchtitan.observe.sweep_record import SEED, TRIALS, TrialInfo
from torchtitan.recipe.resolve import Recipe
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import digest_of
from torchtitan.storage.locations import is_url, user_path
from torchtitan.sweep.inputs import Inputs

DEFAULT_SEED = 0
_DIGEST_LENGTH, _LABEL_LENGTH, _VALUE_LENGTH = 16, 80, 20
_NO_RESULT = "would leave the trial with no result"
_REFUSED = {
    "checkpoint.create_seed_checkpoint": _NO_RESULT,
    "memory_estimation.enable": _NO_RESULT,
    "training.stop_at_step": _NO_RESULT,
    "checkpoint.load_step": "names a checkpoint of one job",
    "checkpoint.load_only": "names a checkpoint of one job",
    "fault_tolerance.enable": "needs the launcher of `torchtitan train`",
}


@dataclass(frozen=True)
class PlannedTrial:
    info: TrialInfo
    config: Config  # with the trial's own folders
    notes: Sequence[str]
    shape: ModelShape
    global_batch_size: int


class Sweep:
    """A sweep's file and flags, read once, so that the file may be edited while the sweep runs."""

    def __init__(self, flags: Sequence[str], ranks: int, device: Device, table: SweepTable | None = None) -> None:
        self.ranks, self._device, self._inputs = ranks, device, Inputs()
        self._flags = parse_flags(flags)
        self._layers = layers_of(self._flags)
        self._grid = read_grid(self._layers, self._flags, table)
        self._swept = self._grid.trials()
        self._base = merge_layers(self._layers, self._flags, ranks, device)
        self.folder = user_path(build_config(self._pick("job.dump_folder")).job.dump_folder)
        with reported_as(InputError, f"Cannot read job.dump_folder, {self.folder}", catching=OSError):
            names = os.listdir(self.folder / TRIALS) if (self.folder / TRIALS).exists() else []
        # A trial keeps its folder when the grid gains a key, although its label would be another.
        self._existing = {name[-_DIGEST_LENGTH:]: name for name in sorted(names)}

    def _pick(self, key: str) -> dict[str, Setting]:
        return {key: self._base[key]} if key in self._base else {}

    def __len__(self) -> int:
        return len(self._swept)

    @property
    def digest(self) -> str:
        """Identifies the settings of all trials, without resolving any."""
        tables = [self._base, *self._grid.variants]
        axes = {key: [each.value for each in values] for key, values in self._grid.axes.items()}
        return digest_of(__version__, self.ranks, [*map(_values, tables)], public_settings(axes))

    def own_config(self, index: int) -> Config:
        """Returns a trial's configuration as the user gave it, without what the sweep fills in."""
        strongest = overridden(self._flags, self._swept[index])
        return build_config(merge_layers(self._layers, strongest, self.ranks, self._device))

    def plan(self, index: int) -> PlannedTrial:
        """Checks one trial, and raises an error that names it if it cannot run."""
        swept = _values(self._swept[index])
        try:
            config = self.own_config(index)
            recipe, inputs = self._inputs.open(replace(config, _filled_in(config)), self.ranks)
            if fixed := self._fixed_widths(recipe.shape):
                config = replace(config, fixed)
                recipe, inputs = self._inputs.open(replace(config, _filled_in(config)), self.ranks)
            identity = _identity(recipe, swept, inputs)
            info = _info(index, self._existing.get(identity) or _folder_name(swept, identity), swept, recipe)
        except InputError as error:
            raise InputError(f"{describe_trial(index, swept)} cannot run: {error}") from None
        folders = {"job.dump_folder": str(self.folder / TRIALS / info.name)}
        if is_url(shared := config.checkpoint.folder):
            place, mark, query = shared.partition("?")
            folders["checkpoint.folder"] = f"{place.rstrip('/')}/{info.name}{mark}{query}"
        elif not _is_inside(shared):
            folders["checkpoint.folder"] = os.path.abspath(self.folder / user_path(shared) / info.name)
        config = replace(config, _filled_in(config) | folders)
        return PlannedTrial(info, config, recipe.notes(), recipe.shape, recipe.batch.global_size)

    def _fixed_widths(self, shape: ModelShape) -> dict[str, int]:
        """Tells CompleteP which widths stay as they are while the sweep varies `dim`, and so have not grown."""
        varied = {*self._grid.axes, *(key for variant in self._grid.variants for key in variant)}
        assumed = shape.parametrization.assumed if shape.parametrization and "model.dim" in varied else ()
        return {f"model.base_{name}": getattr(shape, name) for name in assumed if f"model.{key_of(name)}" not in varied}

    def check_unchanged(self, trial: PlannedTrial) -> None:
        """Refuses a trial whose inputs have changed since its check, which may have been days ago."""
        self._inputs.refresh()
        if self.plan(trial.info.index).info != trial.info:
            raise InputError(
                f"The data, the tokenizer, a plugin or a model that trial {trial.info.index} reads has changed since "
                "the sweep began, so its loss would not compare with the others. Run the sweep again."
            )

    def plan_all(self) -> list[PlannedTrial]:
        planned: dict[str, PlannedTrial] = {}
        for trial in map(self.plan, range(len(self))):
            first = planned.setdefault(trial.info.name[-_DIGEST_LENGTH:], trial)
            if first is not trial:
                raise InputError(
                    f"{describe_trial(trial.info.index, trial.info.settings)} is the same job as trial "
                    f"{first.info.index}. Take one of them out of [sweep]."
                )
        trials = list(planned.values())
        _check_scored_alike(trials)
        return trials


def _check_scored_alike(trials: Sequence[PlannedTrial]) -> None:
    """Refuses batches that would give the trials different held-out sets, which only their results would show."""
    firsts: dict[int, PlannedTrial] = {}
    for trial in trials:
        validation = trial.config.validation
        first = firsts.setdefault(validation.steps, trial) if validation.enable and validation.steps > 0 else trial
        if first.global_batch_size != trial.global_batch_size:
            raise InputError(
                f"{describe_trial(trial.info.index, trial.info.settings)} has another batch than trial "
                f"{first.info.index}, so validation.steps = {validation.steps} would score it on other data, and their "
                "losses would not compare. Set validation.steps = -1, or give each batch its own in sweep.variants, "
                "so that steps times batch stays the same."
            )


def describe_trial(index: int, settings: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key} = {shown(value, 60)}" for key, value in settings.items())
    return f"Trial {index} ({listed or 'the file as it is'})"


def _values(settings: Mapping[str, Setting]) -> dict[str, Any]:
    return public_settings({key: setting.value for key, setting in settings.items()})


def _is_inside(folder: str) -> bool:
    path = user_path(folder)
    return not path.is_absolute() and ".." not in path.parts


def _filled_in(config: Config) -> dict[str, Any]:
    """Returns the settings in which a trial differs from a single job, and refuses those that it cannot have."""
    values = flatten(config)
    for key, reason in _REFUSED.items():
        if values[key] != KEYS[key].default:
            raise InputError(f"{key} = {shown(values[key])} {reason}. Leave it out of a sweep.")
    settings: dict[str, Any] = {}
    if config.debug.seed is None:  # or trials would differ by chance, and none would repeat
        settings[SEED] = DEFAULT_SEED
    saving = config.checkpoint
    if saving.enable is None and not (saving.last_save_model_only or saving.last_save_in_hf):
        settings["checkpoint.enable"] = False  # thousands of last saves would fill a disk
    return settings


def _identity(recipe: Recipe, swept: Mapping[str, Any], inputs: str) -> str:
    """Hashes what decides the result. It leaves defaults out, so that a release which adds a key reruns nothing."""
    config = public_config(recipe.config)
    values = flatten(config) | {"training.global_batch_size": recipe.batch.global_size}

    def counts(key: str) -> bool:
        if not shapes_curve(key):
            return key in swept
        # A model's unset key takes its value from the family.
        return is_set(config, key) if key.startswith("model.") else values[key] != KEYS[key].default

    decisive = {key: without_none(value) for key, value in values.items() if value is not None and counts(key)}
    return digest_of(json.dumps(decisive, sort_keys=True), inputs)[:_DIGEST_LENGTH]


def _folder_name(swept: Mapping[str, Any], identity: str) -> str:
    """Returns a short name in lower-case ASCII. Only its digest has to tell trials apart."""

    def word(text: str) -> str:
        return re.sub(r"[^a-z0-9.+-]+", "-", text.lower())[-_VALUE_LENGTH:].strip(".-")

    scalars = {key: value for key, value in swept.items() if not isinstance(value, list | dict)}
    label = "_".join(f"{word(key.rpartition('.')[2])}-{word(str(value))}" for key, value in scalars.items())
    return f"{label[:_LABEL_LENGTH] or 'trial'}_{identity}"


def _info(index: int, name: str, swept: dict[str, Any], recipe: Recipe) -> TrialInfo:
    steps, description = recipe.config.training.steps, recipe.description
    tokens = recipe.timeline.tokens_after(steps)

    def elements(role: str) -> int:
        return sum(param.numel for param in description.unique_params.values() if param.role == role)

    return TrialInfo(
        index=index,
        name=name,
        settings=swept,
        parameters=recipe.cost.parameters,
        active_parameters=recipe.cost.active_parameters,
        embedding_parameters=elements("embedding"),
        head_parameters=elements("head"),
        steps=steps,
        tokens=tokens,
        flops=tokens * recipe.flops_per_token(0, steps),
    )
