"""Runs whole jobs on forked ranks, and keeps what they logged."""

import contextlib
import io
import logging
from typing import NamedTuple

import torch

from benchmarks.kills import stored_tensors
from tests.helpers import ranks_of, tiny
from torchtitan.errors import RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.log import logger
from torchtitan.training.run import train

SAVING = {"checkpoint__enable": True, "checkpoint__interval": 2, "layers": 2}


class Ran(NamedTuple):
    log: str
    status: int = 0
    error: str = ""


def logged(world, config, tamper=contextlib.nullcontext):
    """`tamper(world)` is a context around the job, in which a test may patch or signal a rank."""
    log = io.StringIO()
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    logger.setLevel(logging.INFO)
    try:
        with tamper(world):
            train(world, config)
    except RunError as error:
        return Ran(log.getvalue(), error.status, str(error))
    return Ran(log.getvalue())


def attempt(dump, tamper=contextlib.nullcontext, **case):
    """Runs the job and returns rank 0's log. Every rank must end in the same way."""
    config = tiny(**{**SAVING, "dump": dump, **case})
    first, *others = run_ranks(ranks_of(case), "cpu", logged, config, tamper)
    assert all(other[1:] == first[1:] for other in others)
    return first


def finish(dump, tamper=contextlib.nullcontext, **case):
    ran = attempt(dump, tamper, **case)
    assert ran.status == 0, ran.error
    return ran.log


def refusal(dump, **case):
    ran = attempt(dump, **case)
    assert ran.status == 2, ran
    return ran.error


def saved(dump):
    return sorted(path.name for path in (dump / "checkpoint").iterdir())


def tensors_at(dump, step):
    return stored_tensors(dump / "checkpoint" / f"step-{step}")


def assert_close(found, expected, share):
    """Compares within that share of each tensor's own largest value, since second moments are tiny."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= share * tensor.abs().max(), name


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
