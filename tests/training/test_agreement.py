"""What a step costs on the control channel."""

import contextlib
import functools
import json
import threading
from unittest import mock

import pytest
import torch

from tests.helpers import rows, tiny
from tests.jobs import finish
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job
from torchtitan.training.step import TrainStep


@contextlib.contextmanager
def counting(file, world):
    """Rank 1 votes only once rank 0 has finished the step, so a step that waited for the vote would never end."""
    take_step, reduce, counts, stepped = TrainStep.__call__, world.control.all_reduce, [], threading.Semaphore(0)

    def step(self, batch):
        counts.append(0)
        result = take_step(self, batch)
        stepped.release()
        return result

    def counted(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert stepped.acquire(timeout=60)
        elif counts:
            counts[-1] += 1
        return reduce(*arguments)

    before = world.control.collectives
    with mock.patch.object(TrainStep, "__call__", step), mock.patch.object(world.control, "all_reduce", counted):
        yield
    if world.rank == 0:
        file.write_text(json.dumps([counts, world.control.collectives - before]))


def test_a_step_has_one_control_collective_and_does_not_wait_for_it(tmp_path):
    job, totals = {"shard": 2, "checkpoint__enable": False, "metrics__log_freq": 1, "layers": 1}, []
    for steps in (4, 9):
        finish(tmp_path / str(steps), functools.partial(counting, tmp_path / "counts"), steps=steps, **job)
        waited_for, total = json.loads((tmp_path / "counts").read_text())
        assert waited_for[1:-1] == [0] * (steps - 2) and len(rows(tmp_path / str(steps))) == steps
        totals.append(total)
    assert totals[1] - totals[0] == 5


def means(world, config):
    job = build_job(config, world)
    batch = job.feed.next()
    with torch.no_grad():
        own = job.model.stages[0](*batch.local_batches[0]).item() / batch.own_tokens
    result = job.step(batch)
    return own, result.loss.item(), result.max_loss.item()


def test_the_highest_mean_of_any_rank_travels_with_the_loss():
    own, losses, highest = zip(*run_ranks(3, "cpu", means, tiny(shard=3, layers=1)), strict=True)
    assert max(own) > min(own) + 1e-3
    assert highest == pytest.approx([max(own)] * 3) and losses == pytest.approx([sum(own) / 3] * 3)
