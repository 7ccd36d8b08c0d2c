"""Gives `verify` a small teacher, which has the real one's family and layers, and random weights."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator

from torchtitan.checkpoint.select import store_of
from torchtitan.config.keys import replace
from torchtitan.log import logger
from torchtitan.training.seed_checkpoint import write_seed_checkpoint
from torchtitan.verify.trial import VerifyTrial


@contextlib.contextmanager
def with_small_teacher(trial: VerifyTrial) -> Iterator[VerifyTrial]:
    if trial.teacher is None:
        yield trial
        return
    with tempfile.TemporaryDirectory(prefix="torchtitan-verify-") as folder:
        config = replace(trial.teacher, {"job.dump_folder": folder})
        was_disabled, logger.disabled = logger.disabled, True  # its advice is for a checkpoint that stays
        try:
            write_seed_checkpoint(config)
        finally:
            logger.disabled = was_disabled
        keys = {"distillation.teacher": str(store_of(config)[0]), "distillation.teacher_digest": None}
        yield dataclasses.replace(trial, layout=replace(trial.layout, keys), reference=replace(trial.reference, keys))
