"""Decides whether a resumed job warms its learning rate up again."""

import math
from dataclasses import replace

from torchtitan.checkpoint.state import NEXT_LR, Progress, State
from torchtitan.config.schema import Config, LrSchedulerConfig
from torchtitan.errors import count_of
from torchtitan.log import logger
from torchtitan.optim.schedule import Rewarmup, lr_factor

_MOST_RISE = 2 + 1e-9  # the second step of any warm-up doubles the rate, to rounding


def stored_rewarmup(progress: Progress) -> Rewarmup | None:
    return Rewarmup(**progress.rewarmup) if progress.rewarmup else None


def rewarmup_on_resume(config: Config, state: State, progress: Progress) -> Rewarmup | None:
    """Returns the warm-up that is under way after the checkpoint's step, and announces a new one.

    It follows from the two configurations alone, so a restart decides as the launch before it did.
    """
    settings, done = config.lr_scheduler, progress.scheduled
    stored = stored_rewarmup(progress)
    running = stored if stored and done < stored.after + stored.steps else None
    asked = settings.rewarmup_steps not in (None, state.settings.get("lr_scheduler.rewarmup_steps"))
    steps = settings.warmup_steps if settings.rewarmup_steps is None else settings.rewarmup_steps

    floor = _floor_of_jump(config, state, done, stored)
    if floor is None and not asked:
        return running
    if floor is None and running:
        return replace(running, steps=steps)
    if not steps:
        if floor is not None and settings.rewarmup_steps is None:
            logger.warning("The learning rate more than doubles. To warm up again, set lr_scheduler.rewarmup_steps.")
        return None
    reason = "as lr_scheduler.rewarmup_steps asks" if floor is None else "since it would more than double in one step"
    logger.warning(f"The learning rate warms up again over {count_of(steps, 'step')}, {reason}.")
    return Rewarmup(done, steps, floor or 0.0)


def _floor_of_jump(config: Config, state: State, done: int, stored: Rewarmup | None) -> float | None:
    """Returns the last rate as a share of the peak if the new schedule would more than double it, and else None."""
    if (before := _factors_before(state, done, stored)) is None:
        return None
    last, planned = before
    following = lr_factor(done + 1, config.lr_scheduler, config.training.steps, stored)
    # A higher peak applies at once, and a lower one may make up for the jump.
    lowered = max(1.0, state.settings["optimizer.lr"] / config.optimizer.lr) if config.optimizer.lr else math.inf
    return last * lowered if following / lowered > max(_MOST_RISE * last, planned) else None


def _factors_before(state: State, done: int, stored: Rewarmup | None) -> tuple[float, float] | None:
    """Returns the shares of the peak at the checkpoint's step and at the next one, as its own run had them."""
    settings = state.settings
    if "training.steps" in settings:
        recorded = {name: f"lr_scheduler.{name}" for name in LrSchedulerConfig.model_fields}
        schedule = LrSchedulerConfig(**{name: settings[key] for name, key in recorded.items() if key in settings})
        steps = settings["training.steps"]
        return lr_factor(done, schedule, steps, stored), lr_factor(done + 1, schedule, steps, stored)
    if NEXT_LR in settings and settings["optimizer.lr"]:  # PyTorch's torchtitan records the next rate alone
        planned = settings[NEXT_LR] / settings["optimizer.lr"]
        return planned, planned
    return None
