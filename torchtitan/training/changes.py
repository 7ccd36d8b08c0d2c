"""Compares a job with the checkpoint that it starts from: what differs, what is kept, and what is refused."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchtitan.checkpoint.state import Progress, State
from torchtitan.checkpoint.tensors import EMA, TensorSource, is_expert_count, weight_shapes
from torchtitan.checkpoint.vocabulary import ExtendedSource
from torchtitan.errors import InputError, shown
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.log import logger
from torchtitan.models.families import describe
from torchtitan.models.resolve import FREE_OPTIONS, differences
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.models.specs.attention import VALUE_EMBEDDINGS
from torchtitan.optim.rules.specs import share_state
from torchtitan.recipe.schedule import keys_in_tokens
from torchtitan.tokenizer.loading import tokenizer_from
from torchtitan.tokenizer.rule import rule_in, without_rule
from torchtitan.training.job import Job
from torchtitan.training.rewarmup import stored_rewarmup
from torchtitan.training.rounding import BITWISE, platform_of, rounding_changes
from torchtitan.training.start import StartingPoint

_NAMED = 3

PRECISION = "training.mixed_precision_param"
_LONGEST_VALUE = 2000
_TOKENIZER = "model.tokenizer_path"


def log_changed_settings(job: Job, state: State) -> None:
    shape, now = job.recipe.shape, job.recipe.settings_on(job.world.device.type)
    # One file may spell out what the other left to the family or to a checkpoint.
    same = {key_of(name) for name in shape.sizes().keys() - differences(shape, state.sizes).keys()}
    if "family" in same:
        same.add("name")
    if state.tokenizer == job.tokenizer.files and None in (now[_TOKENIZER], state.settings.get(_TOKENIZER)):
        same.add("tokenizer_path")
    saved = {BITWISE: False, **state.settings}  # an earlier release had no such mode
    shared = [name for name in now if name in saved and name not in {f"model.{key}" for key in same}]
    after, before = (_by_field({name: settings[name] for name in shared}) for settings in (now, saved))
    for name in after | before:
        if after.get(name) != before.get(name):
            new, old = (shown(values.get(name), _LONGEST_VALUE) for values in (after, before))
            logger.info(f"Changed since the checkpoint: {name} = {new}, was {old}.")


def warn_of_other_bits(job: Job, state: State) -> None:
    """Says so if a bitwise run will round otherwise from here on. All ranks call it together."""
    if not state.settings.get(BITWISE):
        return
    now = job.recipe.settings_on(job.world.device.type) | platform_of(job)
    if changes := rounding_changes({**state.settings, **state.platform}, now):
        logger.warning(f"The bits will no longer be those of an undisturbed run: {'; '.join(changes)}.")


def _by_field(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each field of a list of tables its own entry. A source keeps its label if another is put before it."""
    fields: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in ("data.sources", "validation.sources", "phases", "optimizer.groups"):
            fields[name] = value
            continue
        labels = [table.get("name") or table.get("dataset") or table.get("path") for table in value]
        for at, (label, table) in enumerate(zip(labels, value, strict=True)):
            place = shown(label, _LONGEST_VALUE) if label and labels.count(label) == 1 else at
            fields |= {f"{name}[{place}].{key}": item for key, item in table.items()}
    return fields


def warn_of_late_skips(job: Job, state: State) -> None:
    passed, before = job.step.done, skipped_steps(state.settings.get("data.skip_steps", []))
    for span in before:
        if span.start <= passed:
            passed += len(span)
    added = {*itertools.chain(*skipped_steps(job.recipe.config.data.skip_steps))} - {*itertools.chain(*before)}
    if late := skipped_steps(step for step in added if step <= passed):
        logger.warning(
            f"note: {', '.join(map(as_entry, late))} in data.skip_steps: no effect, since the checkpoint has trained "
            "on those samples. Rewind with checkpoint.load_step."
        )


def check_schedule(job: Job, progress: Progress) -> None:
    """Checks that the timeline agrees with the steps already trained. Call it once the counts are restored."""
    step, timeline = job.step, job.recipe.timeline
    planned = timeline.tokens_after(step.done)
    if planned != step.tokens and (keys := keys_in_tokens(job.recipe.config)):
        raise InputError(
            f"This run has trained on {step.tokens:,} tokens in {step.done:,} steps, but the file's batch sizes and "
            f"lengths make that {planned:,}, so {keys[0]} would fall on the wrong step. Keep the earlier sizes, and "
            f"give the new ones in a phase with start_step = {step.done + 1}; or count in steps."
        )
    ran_at, now = (progress.row or {}).get("lr"), step.lr_at(step.scheduled, step.done, stored_rewarmup(progress))
    goes_on = (step.scheduled, step.done) == (progress.scheduled, progress.step)
    if goes_on and ran_at is not None and not math.isclose(now, ran_at):
        logger.warning(
            f"The schedule has changed: step {step.done:,} ran at a learning rate of {ran_at:.4g}, where this job "
            f"has {now:.4g}."
        )


@dataclass(frozen=True)
class KeptTensors:
    """Which of a checkpoint's trained tensors a job keeps, and which it discards. All ranks have the same."""

    source: ExtendedSource
    keeps_average: bool
    discarded: Sequence[str]
    forbidden: Sequence[str]  # those of them that `checkpoint.reinitialize` does not name

    def refusal(self, checkpoint: str, patterns: Sequence[str]) -> str:
        """Says what would be lost, and what allows it."""
        wanted = ", ".join(f"'{each}'" if "\\" in each else f'"{each}"' for each in [*patterns, *self._patterns()])
        lost, keep = [], ""
        if weights := [name for name in self.forbidden if not name.startswith(EMA)]:
            lost.append(f"the trained {_first_few(weights)}")
        if len(weights) < len(self.forbidden):
            lost.append("the running average of the weights")
            keep = " To keep it, leave training.ema_decay and ema_start_step as they were, and load train_state."
        return (
            f"This job would discard {', and '.join(lost)}, which {checkpoint} holds.{keep} To train without what is "
            f"lost, set checkpoint.reinitialize = [{wanted}]."
        )

    def _patterns(self) -> list[str]:
        """Returns few, short patterns: one for the layers discarded whole, and one for each other discarded part."""
        others = weight_shapes(self.source).keys() - set(self.discarded)
        kept = {_layer_of(name) for name in others if not is_expert_count(name)}
        whole: dict[str, set[int]] = {}
        patterns = []
        for name in self.forbidden:
            if name.startswith(EMA):
                patterns.append(EMA.rstrip("."))
            elif (layer := _layer_of(name)) is None:
                patterns.append(name)
            elif layer in kept:
                patterns.append(f"{layer[0]}.*.{name.removeprefix(f'{layer[0]}.{layer[1]}.').partition('.')[0]}")
            else:
                whole.setdefault(layer[0], set()).add(layer[1])
        layers = [f"{blocks}.({'|'.join(map(str, sorted(indices)))})[.]" for blocks, indices in whole.items()]
        return [*layers, *dict.fromkeys(patterns)]


def _layer_of(name: str) -> tuple[str, int] | None:
    match = re.match(r"(.+?)\.(\d+)\.", name)
    return (match[1], int(match[2])) if match else None


def _first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def choose_kept_tensors(job: Job, start: StartingPoint, progress: Progress | None, keeps_step: bool) -> KeptTensors:
    """Decides which tensors to keep. All ranks call it together. `progress` is None if only weights are taken."""
    config, stored = job.recipe.config, start.checkpoint.tensors
    # The ranks of a pipeline hold different tensors.
    needed = job.world.merge({name: each.shape for name, each in (*job.model.weights.items(), *job.model.buffers())})

    def is_named(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in config.checkpoint.reinitialize)

    origins = {name: origin for name, origin in _vocabulary_origins(job, stored, needed).items() if not is_named(name)}
    source = ExtendedSource(stored, origins, needed)
    dropped, displaced = _dropped_depths(job, start), _displaced_blocks(job, start)
    weights = {name: shape for name, shape in weight_shapes(source).items() if not name.startswith(dropped)}
    unfit = (name for name, shape in weights.items() if needed.get(name) != shape or name.startswith(displaced))
    discarded = [name for name in unfit if not is_expert_count(name)]

    has_average = progress is not None and progress.ema_shares > 0
    is_averaging = progress is not None and keeps_step and progress.step >= config.training.ema_start_step
    keeps_average = has_average and is_averaging and job.step.ema is not None
    if has_average and not keeps_average and config.checkpoint.saves:
        discarded += [EMA + name for name in weights if EMA + name in source.shapes]
    discarded.sort()
    unread = tuple(prefix + block for prefix in ("", EMA) for block in dropped + displaced)
    source.shapes = {name: shape for name, shape in source.shapes.items() if not name.startswith(unread)}
    return KeptTensors(source, keeps_average, discarded, [name for name in discarded if not is_named(name)])


def _depths(job: Job, state: State) -> tuple[range, range]:
    """Returns the indices of the blocks of multi-token prediction, in this job and in the checkpoint."""
    cost = job.recipe.cost
    first = state.sizes.get("n_layers", cost.n_layers)
    return range(cost.n_layers, len(cost.layers)), range(first, first + state.sizes.get("mtp_depth", 0))


def _prefixes(blocks: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"layers.{index}." for index in blocks)


def _dropped_depths(job: Job, start: StartingPoint) -> tuple[str, ...]:
    """Names the depths of its initial weights that the job drops, as its lower `model.mtp.depth` asks."""
    now, before = _depths(job, start.checkpoint.state)
    return _prefixes(before[len(now) :]) if start.step is None else ()


def _displaced_blocks(job: Job, start: StartingPoint) -> tuple[str, ...]:
    """Names the blocks that another `model.n_layers` would turn from a depth into a layer, or the other way."""
    now, before = _depths(job, start.checkpoint.state)
    return _prefixes((*now, *before)) if now.start != before.start else ()


def _vocabulary_origins(job: Job, stored: TensorSource, needed: Mapping[str, torch.Size]) -> dict[str, str]:
    """Maps each embedding or head tensor that the checkpoint has in another shape to its name there."""
    model, shapes = describe(job.recipe.shape), stored.shapes
    embedding, head, bias = (
        f"{model.embedding.module}.weight",
        f"{model.head.module}.weight",
        f"{model.head.module}.bias",
    )
    origins = {embedding: embedding, head: head if head in shapes else embedding, bias: bias}
    origins |= {name: name for name in needed if name.endswith(f".attention.{VALUE_EMBEDDINGS}")}
    return {
        name: origin
        for name, origin in origins.items()
        if name in needed and origin in shapes and shapes.get(name) != needed[name]
        if shapes[origin][1:] == needed[name][1:] and shapes[origin][0] <= needed[name][0]
    }


def accept_changes(
    job: Job, start: StartingPoint, progress: Progress | None, skipped: set[str], tensors: KeptTensors
) -> set[str]:
    """Refuses a job that differs from its checkpoint in a way that its settings do not allow.

    Returns the words of `checkpoint.accept_changes` for what has changed.
    """
    config = job.recipe.config
    changes = _changes(job, start, progress if "dataloader" not in skipped else None)
    if progress and "optimizer" not in skipped and (before := replaced_optimizer(job, start)):
        changes["optimizer"] = f"optimizer: optimizer.name is {shown(config.optimizer.name)}, not {shown(before)}"
    if progress and _has_another_teacher(job, start.checkpoint.state):
        changes["teacher"] = (
            f"teacher: distillation.teacher = {shown(config.distillation.teacher, 200)} is another model"
        )
    settings, refusals = config.checkpoint, []
    if changes.keys() - set(settings.accept_changes):
        wanted = ", ".join(f'"{name}"' for name in changes)
        refusals.append(
            f"This job differs from {start.checkpoint.name} in its {'; and in its '.join(changes.values())}. "
            f"If that is on purpose, set checkpoint.accept_changes = [{wanted}]."
        )
    if tensors.forbidden:
        refusals.append(tensors.refusal(start.checkpoint.name, settings.reinitialize))
    if refusals:
        raise InputError(" ".join(refusals))
    for change in changes.values():
        logger.warning(f"Accepting a change in the {change}.")
    if tensors.discarded:
        logger.warning(f"Discarding {_first_few(tensors.discarded)}, as checkpoint.reinitialize allows.")
    elif settings.reinitialize and not start.in_memory:
        logger.warning("note: checkpoint.reinitialize: no effect, since every trained tensor fits and is kept.")
    return set(changes)


def differing_sizes(shape: ModelShape, state: State) -> dict[str, str]:
    """Describes each option of the model that has another value in the checkpoint."""
    return {
        name: f"model.{'name' if name == 'family' else key_of(name)} is {shown(now)}, not {shown(size)}"
        for name, (now, size) in differences(shape, state.sizes).items()
    }


def _changes(job: Job, start: StartingPoint, progress: Progress | None) -> dict[str, str]:
    """Describes each change, keyed by the word of `checkpoint.accept_changes` that accepts it."""
    state, changes = start.checkpoint.state, {}
    differing = differing_sizes(job.recipe.shape, state)
    if job.recipe.config.checkpoint.initial_load_path and start.step is None:
        for name in differing.keys() & set(FREE_OPTIONS):
            logger.warning(f"{differing.pop(name)} as in {start.checkpoint.name}.")
        if "mtp_depth" in differing:
            fate = "are dropped" if _dropped_depths(job, start) else "start afresh"
            logger.warning(f"{differing.pop('mtp_depth')} as in {start.checkpoint.name}, so the further depths {fate}.")
    if mismatches := list(differing.values()) or _shape_mismatches(job, start):
        changes["model"] = f"model: {', '.join(mismatches[:6])}"
        if len(mismatches) > 6:
            changes["model"] += ", and more"
    other_files = state.tokenizer and without_rule(state.tokenizer) != without_rule(job.tokenizer.files)
    if other_files and not tokenizer_from(state.tokenizer).gives_same_ids(job.tokenizer):
        changes["tokenizer"] = f"tokenizer: model.tokenizer_path is {shown(job.recipe.config.model.tokenizer_path)}"
    elif progress and state.tokenizer and _changes_special_tokens(job, state):
        changes["tokenizer"] = f"tokenizer: data.special_tokens is {shown(job.recipe.config.data.special_tokens)}"
    if progress and progress.dataset not in (None, job.feed.fingerprint):
        changes["dataset"] = f"dataset, which is now {job.feed.description}"
    return changes


def _has_another_teacher(job: Job, state: State) -> bool:
    now, before = job.recipe.config.distillation, state.settings
    both_distil = now.teacher and before.get("distillation.teacher")
    return bool(both_distil) and now.teacher_digest != before.get("distillation.teacher_digest")


def _changes_special_tokens(job: Job, state: State) -> bool:
    """Whether `data.special_tokens` gives text other ids than it had in the checkpoint's run."""
    before = job.tokenizer.with_rule(rule_in(state.tokenizer))
    return job.recipe.config.data.special_tokens is not None and before.spelled != job.tokenizer.spelled


def replaced_optimizer(job: Job, start: StartingPoint) -> str | None:
    """Returns the checkpoint's `optimizer.name` if this job's optimizer cannot use that state, and else None."""
    before = start.checkpoint.state.settings.get("optimizer.name", "AdamW")  # torchtitan's do not record it
    goes_on = share_state(before, job.recipe.config.optimizer.name)
    return before if start.checkpoint.has_optimizer and not goes_on else None


def _shape_mismatches(job: Job, start: StartingPoint) -> list[str]:
    stored = weight_shapes(start.checkpoint.tensors)
    # The ranks of a pipeline hold different weights; the rest hold the same names.
    tensors = [*job.model.weights.items(), *((name, buffer) for name, buffer in job.model.buffers() if name in stored)]
    needed = job.world.merge({name: tensor.shape for name, tensor in tensors})
    if start.checkpoint.state.adapters is None:  # a job adds them to any weights
        needed = {name: shape for name, shape in needed.items() if name not in job.recipe.description.adapters}
    now, before = _depths(job, start.checkpoint.state)
    further = _prefixes({*now} ^ {*before})  # `_changes` has dealt with a change of depth
    return [
        *(f"{name} is not in the checkpoint" for name in needed if name not in stored and not name.startswith(further)),
        *(f"{name} is not in the model" for name in stored if name not in needed and not name.startswith(further)),
        *(
            f"{name} is {list(shape)}, not {list(stored[name])}"
            for name, shape in needed.items()
            if stored.get(name, shape) != shape
        ),
    ]
