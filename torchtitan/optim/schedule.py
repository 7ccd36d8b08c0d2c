"""The learning rate as a function of the step, so that it has no state to lose."""

import math
from collections.abc import Callable

from torchtitan.config.schema import LrSchedulerConfig

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def lr_factor(step: int, settings: LrSchedulerConfig, training_steps: int) -> float:
    """Returns the share of the peak learning rate at `step`, counted from 1: warm-up, a plateau, then decay."""
    done, total = step - 1, settings.total_steps or training_steps
    warmup = min(settings.warmup_steps, total)
    if done < warmup:
        return (done + 1) / (warmup + 1)
    decay = total - warmup
    if settings.decay_ratio is not None:
        decay = min(decay, round(total * settings.decay_ratio))
    progress = min(1.0, max(0.0, (done - total + decay) / max(1, decay)))
    floor = settings.min_lr_factor
    return floor + (1 - floor) * _DECAYS[settings.decay_type](progress)
