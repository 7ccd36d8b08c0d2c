"""Grows the checkpoint that a job starts from, if the job has more layers or has experts, and has asked for that."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan.checkpoint.grown import GrownSource
from torchtitan.checkpoint.interop.hf_config import architecture_for
from torchtitan.checkpoint.tensors import weight_shapes
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, count_of, shown
from torchtitan.log import logger
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.models.growth import GrowthPlan, GrowthPlanner, growing_sizes
from torchtitan.models.resolve import continued_lists, given_keys
from torchtitan.models.shape import key_of
from torchtitan.models.specs.lora import adapter_names
from torchtitan.optim.rules.specs import ADAM, spec_of
from torchtitan.recipe.resolve import Recipe
from torchtitan.training.changes import differing_sizes
from torchtitan.training.start import StartingPoint


class Growth(NamedTuple):
    start: StartingPoint  # as if the grown model had saved it
    report: Sequence[str] = ()  # a sentence for each kind of growth; empty if there is none


def grow(start: StartingPoint, recipe: Recipe, given: Config) -> Growth:
    """Reads no tensor, and decides the same on every rank. `given` is the configuration as the user wrote it."""
    config, shape, opened = recipe.config, recipe.shape, start.checkpoint
    grown, stacks = growing_sizes(shape.sizes(), opened.state.sizes), config.checkpoint.grow_layers == "stack"
    if stacks and start.step is None and "n_layers" not in grown:
        logger.warning(f"note: checkpoint.grow_layers: no effect, since the job adds no layer to {opened.name}.")
    if not grown:
        return Growth(start)
    if opened.state.adapters:
        raise InputError(
            f"{opened.name} has adapters, which cannot grow. Grow its merged weights: give it as "
            "checkpoint.initial_load_path to a job with a new job.dump_folder and lora.rank = 0."
        )
    _check_intent(start, recipe, given, grown)

    def may_discard(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in config.checkpoint.reinitialize)

    model = describe(shape, config.model.depth_init)
    if not isinstance(shape, DecoderShape):
        added = range(opened.state.sizes["n_layers"], shape.n_layers)
        if not all(may_discard(name) for name in model.params if model.layer_of(name) in added):
            raise InputError(
                f"Only a family of layer specs can grow, and model.name = {shown(shape.family)} has a module of its "
                f'own. To start the new layers from the seed, add "{model.blocks}.({"|".join(map(str, added))})[.]" to '
                'checkpoint.reinitialize, and "model" to checkpoint.accept_changes.'
            )
        return Growth(start)

    plan = GrowthPlanner(shape, opened.state.sizes, weight_shapes(opened.tensors), may_discard).plan(stacks)
    if not stacks:
        _check_new_layers_can_learn(plan, model)
    rules = (ADAM, spec_of(config.optimizer))
    state_keys = {key: key in rule.slots for rule in rules for key in (*rule.slots, *rule.counters)}
    assert config.debug.seed is not None
    tensors = GrownSource(opened.tensors, plan, model.params, config.debug.seed, state_keys)
    checkpoint = replace(opened, state=replace(opened.state, sizes=plan.sizes), tensors=tensors)
    report = _report(plan, opened.state.sizes["n_layers"], stacks)
    report += _pattern_notes(shape, opened.state.sizes) + _export_notes(shape)
    return Growth(replace(start, checkpoint=checkpoint), report)


def _check_intent(start: StartingPoint, recipe: Recipe, given: Config, grown: Sequence[str]) -> None:
    """A job asks for growth by setting the size itself, beside `initial_load_path`, or by accepting a change."""
    settings, name = recipe.config.checkpoint, start.checkpoint.name
    here, changes = recipe.shape.sizes(), ", ".join(differing_sizes(recipe.shape, start.checkpoint.state).values())
    elsewhere = "give that checkpoint as checkpoint.initial_load_path, with a new job.dump_folder"
    if "model" not in settings.accept_changes:
        if start.step is not None:
            raise InputError(
                f"This job differs from {name} in its model: {changes}. To grow the model, {elsewhere}. To grow it in "
                'this folder, set checkpoint.accept_changes = ["model"].'
            )
        if unsaid := [size for size in grown if size not in given_keys(given.model)]:
            raise InputError(
                f"This job differs from {name} in its model: {changes}. A family or flavor alone does not grow a "
                f"model. To grow it, set {' and '.join(f'model.{key_of(size)} = {here[size]}' for size in unsaid)}."
            )
    if start.step is not None and settings.keep_latest_k and settings.saves:
        raise InputError(
            f"This job would grow {name} ({changes}), and checkpoint.keep_latest_k would then delete every checkpoint "
            f"of the smaller model. Instead, {elsewhere}."
        )


def _check_new_layers_can_learn(plan: GrowthPlan, model: ModelDescription) -> None:
    """While the last factor of an appended branch is zero, nothing before it gets a gradient."""
    branches: dict[str, list[str]] = defaultdict(list)
    for name, param in model.params.items():
        if model.layer_of(name) in plan.layers and param.role != "bias" and (unit := model.unit_of(name)):
            branches[unit.name].append(name)
    for names in branches.values():
        trained = {name for name in names if model.params[name].trainable}
        zeros = [name for name in names if name in plan.new and plan.new[name].constant is not None]
        if trained and zeros and trained.isdisjoint([*zeros, *(adapter_names(name).b for name in zeros)]):
            raise InputError(
                f"An appended layer could never learn: it adds nothing until {zeros[0]} changes, which this job does "
                'not train. Change training.freeze or [lora] so that it does, or set checkpoint.grow_layers = "stack".'
            )


def _pattern_notes(shape: DecoderShape, parent: Mapping[str, Any]) -> list[str]:
    """Names the lists of layers that end with the parent's layers, as those in its `config.toml` do."""
    notes = []
    for name, continued in continued_lists(parent, shape.n_layers).items():
        listed = getattr(shape, name, None)
        if listed and continued and max(listed) < parent["n_layers"] <= max(continued):
            notes.append(
                f"note: model.{key_of(name)} names none of the new layers. To continue the checkpoint's pattern, set "
                f"it to {continued}."
            )
    return notes


def _export_notes(shape: DecoderShape) -> list[str]:
    """Some families have no mixture of experts in `transformers`. That should not first show after the training."""
    try:
        architecture_for(replace(shape, lora=None))
    except InputError as error:
        return [f"note: the grown model trains, but `checkpoint export` will refuse it. {error}"]
    return []


def _report(plan: GrowthPlan, count: int, stacks: bool) -> list[str]:
    report = []
    if plan.layers:
        how = f"Layer i is a copy of layer i mod {count}" if stacks else "They add nothing until they are trained"
        report.append(
            f"Growing from {count} to {plan.sizes['n_layers']} layers, by {'stacking' if stacks else 'appending'} "
            f"{count_of(len(plan.layers), 'layer')}. {how}."
        )
    if plan.upcycled:
        how = str(next(iter(plan.upcycled.values())))
        report.append(f"Growing {count_of(len(plan.upcycled), 'MLP')} into experts: {how}.")
    return report
