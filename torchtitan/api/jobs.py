"""Configures and runs a job from Python."""

import gc
import os
import time
from collections.abc import Mapping
from typing import Any

from torchtitan.config.files import read_settings
from torchtitan.config.keys import replace
from torchtitan.config.loading import build_config, refuse_sweep, resolve_settings
from torchtitan.config.schema import Config
from torchtitan.config.settings import make_setting
from torchtitan.errors import InputError, StartAgain
from torchtitan.log import logger, start_logging
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.console import stdout_errors_ignored
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.machine import detect_device

_ORIGIN = "make_config"


def make_config(
    settings: Mapping[str, Any] | None = None, *, file: str | os.PathLike[str] | None = None, ranks: int | None = None
) -> Config:
    """Builds a configuration. `settings` override `file`, or the packaged debug job if there is no file.

    Keys are dotted, `{"training.steps": 10}`, or nested, `{"training": {"steps": 10}}`. `ranks` chooses among the
    file's rules, and defaults to the number that torchrun started, else 1. Wrong input raises `InputError`.
    """
    strongest = read_settings(_plain(settings or {}), _ORIGIN)
    if file is not None:
        strongest["job.config_file"] = make_setting("job.config_file", os.fspath(file), _ORIGIN)
        refuse_sweep([f"--job.config_file={os.fspath(file)}"])
    return build_config(resolve_settings(strongest, ranks or RankInfo.from_environment().ranks, detect_device))


def run_job(config: Config, ranks: int | None = None) -> list[dict[str, Any]]:
    """Trains, and returns the rows of `metrics.jsonl` in order of their steps (on rank 0; elsewhere none).

    A job that has finished already trains nothing. It returns that run's rows if the settings are the same, and no
    rows if they would give another curve.

    With `ranks` above 1 it starts that many local processes, which import the calling script again: call it under
    `if __name__ == "__main__"`. Otherwise it trains in this process, alone or as one of torchrun's ranks.
    """
    began, place = time.time(), RankInfo.from_environment()
    if ranks is not None and (ranks < 1 or place.ranks not in (1, ranks)):
        raise InputError(f"ranks = {ranks} should be at least 1, and under torchrun the {place.ranks} that it started.")
    ranks = ranks or place.ranks
    runnable_recipe(config, ranks)
    while True:
        try:
            return _run(config, ranks, place, began)
        except StartAgain as error:
            if place.ranks > 1:  # the other ranks are torchrun's, and may be waiting in a collective
                raise
            start_logging(0)
            logger.warning(error.announcement)
            config = replace(config, error.changes)
        gc.collect()  # the job that failed


def _run(config: Config, ranks: int, place: RankInfo, began: float) -> list[dict[str, Any]]:
    import torch.distributed as dist

    from torchtitan.launch.ranks import run_ranks
    from torchtitan.runtime.world import join_world

    if ranks != place.ranks:
        return run_ranks(ranks, config.job.device, _train, config, began)[0]
    if dist.is_initialized():
        raise RuntimeError("run_job makes its own process group. Destroy yours first.")
    try:
        with join_world(config.job.device, config.comm) as world:
            return _train(world, config, began)
    finally:
        if place.ranks == 1 and dist.is_initialized():  # after a failure, so that the caller can try again
            dist.destroy_process_group()


def _train(world: Any, config: Config, began: float) -> list[dict[str, Any]]:
    from torchtitan.training.run import train

    with stdout_errors_ignored():
        start_logging(world.rank)
        record = train(world, config, began).record
    return record.curve() if record and world.rank == 0 else []


def _plain(value: Any) -> Any:
    """Returns the value as it would be read from a TOML file."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
