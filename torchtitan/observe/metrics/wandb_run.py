"""Reports to Weights & Biases, in one run for all the attempts of a job."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.observe.metrics.row import StepReport
from torchtitan.observe.outputs import BestEffortOutput
from torchtitan.progress import advance
from torchtitan.redaction import public_values
from torchtitan.runtime.console import unredacted_streams

_WAIT_SECONDS = 60  # for the server, at the start and at the end: less than the watchdog's timeouts


@contextlib.contextmanager
def wandb_sink(folder: Path, run_id: str, config: dict[str, Any]) -> Iterator[Callable[[StepReport], None]]:
    # On a full disk, each line of W&B's own debug log would print a traceback.
    before, logging.raiseExceptions = logging.raiseExceptions, False
    command, sys.argv = sys.argv, public_values(sys.argv)  # W&B records it, and has no setting for that
    try:
        yield from _sink(folder, run_id, public_values(config))
    finally:
        logging.raiseExceptions, sys.argv = before, command


def _sink(folder: Path, run_id: str, config: dict[str, Any]) -> Iterator[Callable[[StepReport], None]]:
    output = BestEffortOutput(
        "to Weights & Biases", faults=Exception
    )  # its helper process can fail in any call, in any way
    try:
        run = _start(folder, run_id, config)
    except InputError:
        raise
    except Exception as error:
        output.failed(error)
        yield lambda report: None
        return

    # W&B drops a row whose own step is not new, as is that of a step which a restart does again. Its own step is
    # therefore the job's only where it can be, and the charts are drawn over `step`.
    with output.writing():
        run.define_metric("*", step_metric="step")
    unused = None if run.resumed else 0  # a resumed run tells where it stands only after its first row

    def write(report: StepReport) -> None:
        nonlocal unused
        with output.writing():
            row = None if unused is None else max(report.step, unused)
            run.log({**report.tags(), "step": report.step}, step=row, commit=True)
            unused = run.step if row is None else row + 1

    status = 1
    try:
        yield write
        status = 0
    finally:
        advance()
        with output.writing():
            run.finish(status)
        advance()


def _start(folder: Path, run_id: str, config: dict[str, Any]) -> Any:
    try:
        with unredacted_streams():
            import wandb
    except ImportError:
        raise InputError("metrics.enable_wandb needs the wandb extra. Run `pip install wandb`.") from None
    waits = {
        name: _WAIT_SECONDS
        for name in ("init_timeout", "finish_timeout")
        if hasattr(wandb.Settings(), name) and f"WANDB_{name.upper()}" not in os.environ
    }
    options = {
        "project": os.environ.get("WANDB_PROJECT", "torchtitan"),
        "id": run_id,
        "dir": folder,
        "config": config,
        "allow_val_change": True,
        "notes": config["job"]["description"],
        "settings": waits,
    }
    # Offline there is nothing to resume, and `wandb sync` joins the parts by their id.
    chosen = any(os.environ.get(f"WANDB_{name}") for name in ("RESUME", "RESUME_FROM", "FORK_FROM"))
    resume: Any = None if chosen or os.environ.get("WANDB_MODE") in ("offline", "dryrun") else "allow"
    try:
        return wandb.init(**options, resume=resume)
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
        raise InputError(f"metrics.enable_wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    except wandb.errors.CommError as error:
        advance()
        wandb.teardown()  # its helper still holds the run's id
        run = wandb.init(**options, mode="offline")
        reason = str(error).partition("\n")[0].rstrip(".")
        logger.warning(f"warning: Weights & Biases: {reason}. Training goes on, and logs offline for `wandb sync`.")
        return run
