"""Compares the weights that a resumed job freezes with those that its checkpoint's run froze."""

import dataclasses

from torchtitan.checkpoint.state import State
from torchtitan.errors import count_of
from torchtitan.log import logger
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.training.job import Job


def _frozen(description: ModelDescription) -> set[str]:
    return {name for name, param in description.unique_params.items() if not param.trainable}


def _frozen_before(job: Job, state: State) -> set[str]:
    patterns = tuple(state.settings.get("training.freeze", ()))
    return _frozen(describe(dataclasses.replace(job.recipe.shape, freeze_patterns=patterns)))


def thawed_weights(job: Job, state: State) -> set[str]:
    """Names the whole model's weights that a change of `training.freeze` lets train again."""
    return _frozen_before(job, state) - _frozen(job.recipe.description)


def log_freezing(job: Job, state: State) -> None:
    before, now = _frozen_before(job, state), _frozen(job.recipe.description)
    if frozen := sorted(now - before):
        logger.warning(
            f"Freezing {count_of(len(frozen), 'more weight')}, from {frozen[0]} on. Later checkpoints hold no "
            "optimizer state for what is frozen."
        )
    if thawed := sorted(before - now):
        logger.warning(f"Thawing {count_of(len(thawed), 'weight')}, from {thawed[0]} on.")
