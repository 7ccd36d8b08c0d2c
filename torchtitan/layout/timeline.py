"""Gives every step's batch, length, mixture and learning-rate scale, as a pure function of the configuration."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torchtitan.config.schema import Config, PhaseConfig
from torchtitan.errors import InputError, either, shown

MAX_PHASES = 1000


@dataclass(frozen=True)
class StepPlan:
    """Holds the settings that all the steps of one phase share."""

    first_step: int
    tokens_before: int
    global_batch_size: int
    local_batch_size: int
    seq_len: int
    lr_scale: float
    weights: tuple[float, ...]  # in the order of the sources
    origin: str = "training"  # for messages

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.seq_len


@dataclass(frozen=True)
class Timeline:
    phases: tuple[StepPlan, ...]  # the first starts at step 1; the last has no end

    def index_at(self, step: int) -> int:
        return max(0, bisect.bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1)

    def at(self, step: int) -> StepPlan:
        return self.phases[self.index_at(step)]

    def stretches(self, done: int, step: int) -> Iterator[tuple[StepPlan, int]]:
        """Yields the phases after step `done` and up to `step`, each with its last step."""
        if step > done:
            last = self.index_at(step)
            for index in range(self.index_at(done + 1), last):
                yield self.phases[index], self.phases[index + 1].first_step - 1
            yield self.phases[last], step

    def tokens_after(self, step: int) -> int:
        phase = self.at(step)
        return phase.tokens_before + (step - phase.first_step + 1) * phase.tokens_per_step

    def steps_for(self, tokens: int) -> int:
        """Returns the fewest steps that train on so many tokens."""
        phase = self.phases[max(0, bisect.bisect_left(self.phases, tokens, key=lambda each: each.tokens_before) - 1)]
        return phase.first_step - 1 - (phase.tokens_before - tokens) // phase.tokens_per_step


def resolve_timeline(config: Config, global_batch_size: int, weights: Mapping[str, float]) -> Timeline:
    """Lists the phases. The batch size and `weights`, by source name, hold until a phase changes them."""
    if len(config.phases) > MAX_PHASES:
        raise InputError(f"phases has {len(config.phases):,} entries, more than the limit of {MAX_PHASES:,}.")
    training = config.training
    sizes = global_batch_size, training.local_batch_size, training.seq_len
    plans = [StepPlan(1, 0, *sizes, 1.0, tuple(weights.values()))]
    for index, phase in enumerate(config.phases):
        origin, before, so_far = f"phases[{index}]", plans[-1], Timeline(tuple(plans))
        first = _first_step(phase, so_far, origin)
        if index and first <= before.first_step:
            raise InputError(
                f"{origin} starts at step {first:,}, but {before.origin} starts at step {before.first_step:,}. List "
                "the phases in order, each at least one step after the one before."
            )
        changes = phase.model_dump(exclude_none=True, exclude={"start_step", "start_tokens", "weights"})
        plan = replace(
            before,
            first_step=first,
            tokens_before=so_far.tokens_after(first - 1),
            weights=_reweighted(list(weights), before.weights, phase.weights or {}, origin),
            origin=origin,
            **changes,
        )
        plans = [plan] if first == 1 else [*plans, plan]
    for plan in plans:
        if not any(plan.weights):
            where = "data.sources" if plan.origin == "training" else plan.origin
            raise InputError(f"In {where}, every source has a weight of 0. Give at least one a positive weight.")
    return Timeline(tuple(plans))


def _first_step(phase: PhaseConfig, so_far: Timeline, origin: str) -> int:
    if phase.start_tokens is None:
        if phase.start_step is None:
            raise InputError(f"{origin} does not say when it starts. Give it start_step or start_tokens.")
        return phase.start_step
    first = so_far.steps_for(phase.start_tokens) + 1
    if phase.start_step not in (None, first):
        raise InputError(
            f"{origin} has start_step = {phase.start_step}, but its start_tokens = {phase.start_tokens} means step "
            f"{first}. Keep one of them."
        )
    return first


def _reweighted(
    names: Sequence[str], before: Sequence[float], given: Mapping[str, float], origin: str
) -> tuple[float, ...]:
    if unknown := [name for name in given if name not in names]:
        known = either([shown(name) for name in names[:20]]) + (", among others" if len(names) > 20 else "")
        raise InputError(f"{origin}.weights names {shown(unknown[0])}, which is not a source. Use {known}.")
    return tuple(given.get(name, weight) for name, weight in zip(names, before, strict=True))
