import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch

from tests.helpers import rows
from tests.jobs import assert_identical, attempt, finish, tensors_at
from torchtitan.training import recovery

WEIGHT = "layers.1.attention.wo.weight"


@contextlib.contextmanager
def spoiled(steps, what, world):
    """On the last rank, one gradient element is NaN though the loss is finite; or else the loss is huge."""
    build = recovery.build_job

    def build_spoiled(config, world):
        job = build(config, world)
        weight, run, calls = job.model.weights.get(WEIGHT), job.step.runner.run, itertools.count(1)

        def spoiled_run(*arguments, **options):
            loss = run(*arguments, **options)
            if next(calls) not in steps or world.rank < world.size - 1:
                return loss
            if what == "gradient":
                getattr(weight.grad, "_local_tensor", weight.grad)[0, 0] = torch.nan
            return loss + 100 * (what == "loss")

        job.step.runner.run = spoiled_run
        return job

    with mock.patch.object(recovery, "build_job", build_spoiled):
        yield


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    "layout", [{"replicate": 2}, {"pp": 2}, {"shard": 2, "optimizer__implementation": "foreach"}], ids=str
)
def test_a_nan_gradient_on_one_rank_reaches_no_weight(tmp_path, layout):
    finish(tmp_path, functools.partial(spoiled, [2], "gradient"), checkpoint__interval=1, steps=3, **layout)
    assert_identical(tensors_at(tmp_path, 2), tensors_at(tmp_path, 1))
    assert not torch.equal(tensors_at(tmp_path, 3)[WEIGHT], tensors_at(tmp_path, 2)[WEIGHT])
    assert [row["skipped_steps"] for row in rows(tmp_path).values()] == [0, 1, 1]
    assert rows(tmp_path)[2]["grad_norm"] is None


def test_several_in_a_row_stop_the_run_between_reports_too(tmp_path):
    job = {"training__max_skipped_steps": 3, "metrics__log_freq": 100, "checkpoint__enable": False, "steps": 20}
    ran = attempt(tmp_path, functools.partial(spoiled, [2, 3, 5, 6, 7, 8], "gradient"), **job, shard=2)
    assert ran.status == 1 and "By step 7, 3 steps in a row" in ran.error


def test_the_steps_before_a_run_of_bad_ones_are_saved(tmp_path):
    job = {"training__max_skipped_steps": 2, "checkpoint__interval": 3, "steps": 20}
    assert attempt(tmp_path, functools.partial(spoiled, [4, 5], "gradient"), **job).status == 1
    assert_identical(tensors_at(tmp_path, 5), tensors_at(tmp_path, 3))


@pytest.mark.slow
def test_a_loss_spike_is_skipped_and_the_count_survives_a_resume(tmp_path):
    job = {"training__loss_spike_sigma": 20, "training__loss_spike_window": 3, "checkpoint__interval": 1}
    finish(tmp_path, functools.partial(spoiled, [4], "loss"), **job, steps=4)
    assert_identical(tensors_at(tmp_path, 4), tensors_at(tmp_path, 3))
    finish(tmp_path, **job, steps=5)
    assert [row["skipped_steps"] for row in rows(tmp_path).values()] == [0, 0, 0, 1, 1]


@contextlib.contextmanager
def nan_in_backward(world):
    build = recovery.build_job

    def build_spoiled(config, world):
        job = build(config, world)
        job.model.weights[WEIGHT].register_hook(lambda grad: grad * (torch.nan if job.step.done == 2 else 1))
        return job

    with mock.patch.object(recovery, "build_job", build_spoiled):
        yield


def test_in_backward_a_nan_holds_back_its_own_parameter(tmp_path):
    finish(tmp_path, nan_in_backward, in_backward=True, checkpoint__interval=1, steps=2)
    before, after = tensors_at(tmp_path, 1), tensors_at(tmp_path, 2)
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert {name for name in before if torch.equal(before[name], after[name]) and "optimizer" not in name} == {WEIGHT}
    assert rows(tmp_path)[2]["skipped_steps"] == 1
