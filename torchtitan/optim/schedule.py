"""The learning rate as a function of the step, and of the step at which a resume warmed it up again."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torchtitan.config.schema import LrSchedulerConfig

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Rewarmup:
    """A warm-up that a resume began. A checkpoint stores it."""

    after: int  # the step of the schedule at which the job resumed
    steps: int
    floor: float  # the rate before it, as a share of the peak


def lr_factor(step: int, settings: LrSchedulerConfig, training_steps: int, again: Rewarmup | None = None) -> float:
    """Returns the share of the peak learning rate at `step`, counted from 1: warm-up, a plateau, then decay."""
    factor = _scheduled(step - 1, settings, settings.total_steps or training_steps)
    if again and again.after < step <= again.after + again.steps:
        return min(factor, max(again.floor, factor * (step - again.after) / (again.steps + 1)))
    return factor


def asked_decay(settings: LrSchedulerConfig, total: int) -> int | None:
    """Returns the steps of decay that the settings ask for in a schedule of `total` steps, if they say."""
    return settings.decay_steps if settings.decay_ratio is None else round(total * settings.decay_ratio)


def _scheduled(done: int, settings: LrSchedulerConfig, total: int) -> float:
    warmup = min(settings.warmup_steps, total)
    if done < warmup:
        return (done + 1) / (warmup + 1)
    decay = total - warmup
    if (asked := asked_decay(settings, total)) is not None:
        decay = min(decay, asked)
    progress = min(1.0, max(0.0, (done - total + decay) / max(1, decay)))
    floor = settings.min_lr_factor
    return floor + (1 - floor) * _DECAYS[settings.decay_type](progress)
