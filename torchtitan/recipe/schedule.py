"""A job's timeline and budgets, and notes wherever its schedule is not what the keys seem to say."""

import math
from typing import Any

from torchtitan.config.keys import DECAY_FORMS, RELATIVE_FORMS, TOKEN_FORMS, is_set, replace, value_of
from torchtitan.config.schema import Config
from torchtitan.data.spec import source_names, training_sources
from torchtitan.errors import InputError
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.layout.timeline import Timeline, resolve_timeline
from torchtitan.optim.schedule import asked_decay, lr_factor

# For whoever takes a job's model and layout, but not its run.
WITHOUT_TIMELINE: dict[str, Any] = {
    "phases": [],
    "data.sources": [],
    "data.skip_steps": [],
    **dict.fromkeys([*TOKEN_FORMS.values(), *RELATIVE_FORMS.values()]),
}


def timeline_of(config: Config, global_batch_size: int) -> Timeline:
    skipped_steps(config.data.skip_steps)
    weights = {name: spec.weight for name, spec in zip(source_names(config), training_sources(config), strict=True)}
    return resolve_timeline(config, global_batch_size, weights)


def with_budgets_in_steps(config: Config, timeline: Timeline, parameters: int) -> Config:
    if None not in (value_of(config, name) for name in DECAY_FORMS):
        raise InputError(f"{' and '.join(DECAY_FORMS)} both give the length of the decay. Keep one of them.")
    changes = {}
    for in_steps, in_tokens in TOKEN_FORMS.items():
        if (tokens := value_of(config, in_tokens)) is None:
            continue
        changes[in_steps] = steps = timeline.steps_for(tokens)
        if is_set(config, in_steps) and value_of(config, in_steps) != steps:
            raise InputError(
                f"{in_steps} = {value_of(config, in_steps)} contradicts {in_tokens} = {tokens}, which takes {steps:,} "
                "steps. Keep one of them."
            )
        if steps > 2**40:
            raise InputError(f"{in_tokens} = {tokens} takes {steps:,} steps, more than the limit of {2**40:,}.")
    # These two replace any steps. An earlier check may have derived those, before it knew the tokenizer's size.
    if ratio := config.training.tokens_per_parameter:
        changes["training.steps"] = steps = timeline.steps_for(max(1, math.ceil(round(ratio * parameters, 3))))
        if steps > 2**40:
            raise InputError(
                f"training.tokens_per_parameter = {ratio:g} takes {steps:,} steps, more than the limit of {2**40:,}."
            )
    if (share := config.lr_scheduler.warmup_ratio) is not None:
        horizon = config.lr_scheduler.total_steps or changes.get("training.steps", config.training.steps)
        changes["lr_scheduler.warmup_steps"] = math.ceil(round(share * horizon, 6))
    return replace(config, changes) if changes else config


def keys_in_tokens(config: Config) -> list[str]:
    """Names the keys that are set and count in tokens."""
    phases = [f"phases[{at}].start_tokens" for at, phase in enumerate(config.phases) if phase.start_tokens]
    budgets = [*TOKEN_FORMS.values(), "training.tokens_per_parameter"]
    return [name for name in budgets if value_of(config, name)] + phases


def schedule_notes(config: Config, timeline: Timeline) -> list[str]:
    return [*_learning_rate_notes(config), *_phase_notes(config, timeline), *_late_notes(config)]


def _learning_rate_notes(config: Config) -> list[str]:
    settings, steps, notes = config.lr_scheduler, config.training.steps, []
    horizon, warmup = settings.total_steps or steps, settings.warmup_steps
    if warmup > horizon:
        notes.append(
            f"the warm-up of {warmup:,} steps is longer than the schedule, so it is shortened to {horizon:,} and the "
            "learning rate never decays. Lower it, or set lr_scheduler.total_steps to the whole run's length."
        )
    elif (decay := asked_decay(settings, horizon) or 0) > horizon - warmup:
        name = next(name for name in DECAY_FORMS if value_of(config, name))
        notes.append(
            f"{name} = {value_of(config, name)} asks for {decay:,} steps of decay, but the warm-up "
            f"leaves {horizon - warmup:,}, so the decay is shortened to that."
        )
    if settings.decay_steps and steps < horizon:
        notes.append(
            f"lr_scheduler.decay_steps counts back from lr_scheduler.total_steps = {horizon}, but the run ends with "
            f"step {steps:,}. For a whole cool-down, give both the same value."
        )
    if steps > horizon:
        notes.append(
            f"the schedule ends with lr_scheduler.total_steps = {horizon}, so the {steps - horizon:,} steps after it "
            f"run at its last learning rate, {config.optimizer.lr * lr_factor(steps, settings, steps):.3g}."
        )
    return notes


def _phase_notes(config: Config, timeline: Timeline) -> list[str]:
    steps, notes = config.training.steps, []
    reached = timeline.phases[: timeline.index_at(steps) + 1]
    if late := timeline.phases[len(reached) :]:
        origins = ", ".join(plan.origin for plan in late[:6])
        notes.append(
            f"{origins}: no effect, since the run ends with step {steps:,}, before step {late[0].first_step:,}."
        )
    if config.phases and (first := timeline.phases[0]).origin != "training":
        for name in ("global_batch_size", "local_batch_size", "seq_len"):
            if is_set(config, f"training.{name}") and getattr(config.training, name) != getattr(first, name):
                notes.append(f"training.{name}: no effect on the steps, since phases[0] replaces it from step 1.")
    names = source_names(config)
    if idle := [name for at, name in enumerate(names) if not any(plan.weights[at] for plan in reached)]:
        notes.append(f"{', '.join(idle)}: never trained on, since the weight is 0 throughout.")
    return notes


def _late_notes(config: Config) -> list[str]:
    training, notes, last = config.training, [], config.training.steps
    for span in skipped_steps(config.data.skip_steps):
        if span.start > last:
            notes.append(f"data.skip_steps: no effect from {as_entry(span)} on, since the run ends before it.")
            break
        last += len(span)
    if training.tokens_per_parameter and config.lr_scheduler.total_steps:
        notes.append("lr_scheduler.total_steps keeps the schedule from following training.tokens_per_parameter.")
    if (training.stop_at_step or 0) > training.steps:
        notes.append(f"training.stop_at_step: no effect, since the run ends with step {training.steps:,}.")
    if training.ema_decay and training.ema_start_step > training.steps:
        notes.append("training.ema_decay: no effect, since the run ends before training.ema_start_step.")
    return notes
