"""Runs tiny jobs in this process, and reads what they leave in a dump folder."""

import contextlib
import json
import logging
from unittest import mock

from tests.helpers import tiny
from torchtitan.api.jobs import run_job
from torchtitan.log import logger
from torchtitan.observe.record import records_in
from torchtitan.training import metrics, run

SMALL = {"layers": 1, "local": 2, "batch": 2, "seq_len": 8, "steps": 4, "lr_scheduler__total_steps": 20}
SAVES = {"checkpoint__enable": True, "checkpoint__interval": 2, "checkpoint__keep_latest_k": 0}


def launch(dump, **changes):
    """Returns the rows. It leaves the process's allocator and logger as they are, and measures no peak."""
    config = tiny(**{**SMALL, "reference": True, "metrics__log_freq": 1, "dump": dump, **changes})
    with (
        mock.patch.object(metrics, "peak_flops", return_value=1e15),
        mock.patch.object(run, "_scheduled_garbage_collection", contextlib.nullcontext),
        mock.patch.multiple(logger, handlers=[logging.NullHandler()], propagate=logger.propagate),
    ):
        return run_job(config)


def contents(folder):
    """Every file's bytes, and None for every folder."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def curves(dump):
    """The learning rate and the rows of each record, oldest first."""
    return [(record.settings["optimizer.lr"], record.curve()) for record in reversed(records_in(dump))]


def run_info(dump, name="run.json"):
    return json.loads((dump / name).read_text())
