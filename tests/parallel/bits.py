"""Records the bits of a job on any layout: its figures, its float64 sums, and the state that it ends with."""

import contextlib
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from tests.helpers import case_id, ranks_of, tiny
from torchtitan.errors import RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel.bitwise import ExactSums
from torchtitan.runtime.shards import local, local_box
from torchtitan.training.job import build_job

BITWISE = {"training__bitwise": True, "steps": 3, "layers": 2, "batch": 6}


class Bits(NamedTuple):
    figures: dict  # by step and name
    tensors: dict  # by name: the whole shape, the rank's box, and the values in it


def record(world, case, tamper=contextlib.nullcontext):
    """The case's `threads` is no key of a job. `tamper(job)` is a context around the steps."""
    case = BITWISE | case
    torch.set_num_threads(case.pop("threads", 1))
    job = build_job(tiny(**case), world)
    weights, bits, narrow = job.model.weights, Bits({}, {}), ExactSums.narrow

    def keep(name, like, values):
        bits.tensors[name] = tuple(like.shape), local_box(like), local(values).numpy().copy()

    def keep_sums(runner):
        for name, weight in job.optimizer.weights.items():
            assert weight.grad.dtype == torch.float64, name
            keep(f"sum {job.step.done} of {name}", weight, weight.grad)
        narrow(runner)

    with mock.patch.object(ExactSums, "narrow", keep_sums), tamper(job):
        for step in range(1, job.recipe.config.training.steps + 1):
            result = job.step(job.feed.next())
            figures = {"loss": result.loss, "grad_norm": result.grad_norm, "skipped": job.step.guard.skipped_steps}
            bits.figures.update({(step, name): float(value) for name, value in (figures | result.figures()).items()})
    if job.validation.held_out:
        bits.figures.update({("held-out", name): value for name, value in job.validation.run().figures().items()})
    for name, weight in weights.items():
        keep(name, weight, weight)
        for slot, values in job.optimizer.state[name].items():
            keep(f"{slot} of {name}", weight if values.ndim else values, values)
        if job.step.ema and name in job.step.ema.values:
            keep(f"average of {name}", weight, job.step.ema.values[name])
    for name, buffer in job.model.buffers():
        keep(name, buffer, buffer)
    return bits


def _record_each(world, cases, tamper):
    results = []
    for case in cases:
        try:
            results.append(record(world, case, tamper))
        except Exception:
            raise RunError(f"Rank {world.rank} failed in the case {case_id(case)}:\n{traceback.format_exc()}") from None
    return results


def bits_of(*cases, tamper=contextlib.nullcontext):
    """Runs the cases, with one launch for each number of ranks. Returns each one's figures and whole tensors."""
    found = {}
    for ranks in dict.fromkeys(map(ranks_of, cases)):
        places = [place for place, case in enumerate(cases) if ranks_of(case) == ranks]
        by_rank = run_ranks(ranks, "cpu", _record_each, [cases[place] for place in places], tamper)
        found |= {place: _whole(parts) for place, parts in zip(places, zip(*by_rank, strict=True), strict=True)}
    return [found[place] for place in range(len(cases))]


def _whole(parts):
    """Puts the ranks' shards together. Ranks that hold the same element must agree on it."""
    whole = {name: np.array(value) for name, value in parts[0].figures.items()}
    for part in parts:
        assert not differing({name: np.array(value) for name, value in part.figures.items()}, whole, part.figures)
        for name, (shape, box, values) in part.tensors.items():
            whole.setdefault(name, np.full(shape, -1, values.dtype))[_index(box)] = values
    for part in parts:
        for name, (_, box, values) in part.tensors.items():
            assert whole[name][_index(box)].tobytes() == values.tobytes(), f"the replicas of {name} differ"
    return whole


def _index(box):
    return tuple(slice(each.start, each.start + len(each)) for each in box)


def differing(found, expected, names=None):
    """Returns the names whose bits differ."""
    assert names or found.keys() == expected.keys()
    return [name for name in names or expected if found[name].tobytes() != expected[name].tobytes()]
