"""One rank's part of a trial: it claims the trial, trains it, and records its result."""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from torchtitan.config.schema import Config
from torchtitan.errors import Diverged, RunError
from torchtitan.log import logger, start_logging
from torchtitan.observe.record import Row, RunRecord
from torchtitan.observe.report.history import number
from torchtitan.observe.sweep_record import RESULT, TrialResult, write_stored
from torchtitan.recipe.from_checkpoint import saved_row
from torchtitan.runtime.console import ignore_stdout_errors
from torchtitan.runtime.processes import handled_stop_signals
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import digest_of, exists
from torchtitan.storage.locations import user_path
from torchtitan.storage.locks import LockHeldError, WriterLease, writing_alone
from torchtitan.training.run import train

_LOCK = ".trial-lock"

# `ended` says that the trial has a result, `busy` that another process runs it, and `stopped` that a signal came.
Outcome = Literal["ended", "busy", "stopped"]


class TrialJob(NamedTuple):
    config: Config
    steps: int
    waits: bool  # for another process that runs the trial
    shows_log: bool  # on standard error. The trial's `log.txt` has it in any case.


def run_forked(world: World, job: TrialJob) -> Outcome:
    """Runs a rank that the sweep has just forked."""
    os.setsid()  # a terminal's Ctrl-C then comes only through the sweep
    for each in handled_stop_signals():  # the fork server ignores them
        signal.signal(each, signal.SIG_DFL)
    os.dup2(2, 1)  # standard output is for the sweep's results
    ignore_stdout_errors()
    return run_trial(world, job)


def run_trial(world: World, job: TrialJob) -> Outcome:
    """All ranks call it together. It trains only if no other process has trained the trial, or is doing so."""
    folder = user_path(job.config.job.dump_folder)
    with contextlib.ExitStack() as stack:
        start_logging(world.rank, sys.stderr if job.shows_log else open(os.devnull, "w"))  # noqa: SIM115
        claim: WriterLease | Outcome = "busy"
        with world.raise_on_all_ranks():
            if world.rank == 0:
                claim = stack.enter_context(_claimed(folder, job.waits))
        if refusal := world.broadcast(claim if isinstance(claim, str) else None):
            return refusal
        diverged = False
        try:
            train(world, job.config)
        except Diverged as error:
            logger.warning(f"The trial has diverged: {error}")
            diverged = True
        outcome: Outcome = "stopped"
        with world.raise_on_all_ranks():
            if isinstance(claim, WriterLease) and (result := _result(job, RunRecord(folder), diverged)):
                claim.check()
                with reported_as(RunError, f"Cannot write {folder / RESULT}", catching=OSError):
                    write_stored(folder / RESULT, result)
                outcome = "ended"
        return world.broadcast(outcome)


@contextlib.contextmanager
def _claimed(folder: Path, waits: bool) -> Iterator[WriterLease | Outcome]:
    claim: WriterLease | Outcome
    with contextlib.ExitStack() as stack:
        with reported_as(RunError, f"Cannot write to {folder}", catching=OSError):
            folder.mkdir(parents=True, exist_ok=True)
            lock = writing_alone(folder / _LOCK, folder if waits else None, lambda: exists(str(folder / RESULT)))
            try:
                lease = stack.enter_context(lock)
                claim = lease or "ended"
            except LockHeldError:
                claim = "busy"
        yield claim


def _result(job: TrialJob, record: RunRecord, diverged: bool) -> TrialResult | None:
    """Reads the result from the run's record. Returns None if the run was stopped before its last step."""
    row = record.last_row()
    if not diverged and row.get("step", 0) < job.steps:  # a kill may have come between the last save and its row
        row = saved_row(job.config)
        if row.get("step", 0) < job.steps:
            return None
    sets = record.info.launches[-1].held_out if record.info else {}
    is_held_out = job.config.validation.enable
    return TrialResult(
        loss=None if diverged else _finite(row, "val_loss" if is_held_out else "loss"),
        loss_kind="held_out" if is_held_out else "training",
        bits_per_byte=None if diverged else _finite(row, "val_bits_per_byte"),
        held_out=digest_of(sorted(each.model_dump_json() for each in sets.values())) if sets else None,
        step=row.get("step", 0),
    )


def _finite(row: Row, name: str) -> float | None:
    return None if math.isnan(value := number(row.get(name))) else value
