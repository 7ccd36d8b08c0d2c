"""Runs `eval` or `generate` on its ranks. It imports torch late, so that wrong flags are reported in a moment."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchtitan.config.flags import parse_flags
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.log import logger, start_logging
from torchtitan.runtime.environment import RankInfo
from torchtitan.storage.locations import user_path

T = TypeVar("T")
# What scoring a checkpoint's tasks reads, besides its length.
TASK_KEYS = ("parallelism.", "checkpoint.accept_changes", "validation.local_batch_size")
_ONLY_IN_TRAINING = ("model.dropout", "model.depth_init", "model.parametrization", "model.converters")


def rank_count(asked: int | None, needed: int) -> int:
    """Returns torchrun's rank count, or else `--ranks`, or else what the degrees need."""
    started = RankInfo.from_environment().ranks
    if started > 1 and asked not in (None, started):
        raise InputError(f"--ranks {asked} is not the {started} ranks that torchrun started. Leave it out.")
    return started if started > 1 else asked or needed


def note_idle_flags(flags: Sequence[str], used: tuple[str, ...], command: str, computes: bool = True) -> None:
    """Prints a note on the flags that have no effect. `used` has the prefixes of the keys that do.

    A training file's other keys pass quietly, but a flag was meant for this run.
    """
    used = ("job.config_file", "job.plugins", "model.", "lora.base_path", "comm.init", *used)
    if computes:
        used = ("job.device", "training.mixed_precision_param", "debug.deterministic", "debug.reference", *used)
        used += ("data.special_tokens",)
    idle = [key for key in parse_flags(flags) if not key.startswith(used) or key in _ONLY_IN_TRAINING]
    if idle and RankInfo.from_environment().rank == 0:
        print(f"note: {', '.join(idle)}: no effect on {command}.", file=sys.stderr)


def run_on_ranks(ranks: int, work: Callable[..., T], config: Config, *arguments: Any) -> T | None:
    """Returns rank 0's result of `work(world, config, *arguments)`, or None on torchrun's other ranks."""
    from torchtitan.launch.ranks import run_ranks
    from torchtitan.runtime.world import join_world

    if ranks != RankInfo.from_environment().ranks:
        return run_ranks(ranks, config.job.device, _logged, work, config, *arguments, comm=config.comm)[0]
    with join_world(config.job.device, config.comm) as world:
        result = _logged(world, work, config, *arguments)
    return None if world.rank else result


def _logged(world: Any, work: Callable[..., T], config: Config, *arguments: Any) -> T:
    from torchtitan.watchdog.monitor import Watchdog

    start_logging(world.rank)
    for handler in logger.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)  # standard output is reserved for the result
    if world.size == 1:  # there is no other rank to wait for, and its reader may leave the output in a pager
        return work(world, config, *arguments)
    with Watchdog(world, config, user_path(config.job.dump_folder), lambda: "inference").watching():
        return work(world, config, *arguments)
