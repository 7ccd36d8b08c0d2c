"""The spike rule compares a loss only with those of the same data, mixture and length."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from tests.helpers import rows, tiny
from tests.jobs import finish
from torchtitan.errors import NonRetryableError
from torchtitan.layout.timeline import StepPlan
from torchtitan.optim.guard import StepGuard

RULE = {"training__loss_spike_sigma": 3, "training__loss_spike_window": 4, "metrics__log_freq": 1}
PLAN = StepPlan(1, 0, 12, 12, 36, 1.0, (3.0, 1.0))


def new_guard():
    return StepGuard(tiny(**RULE).training, torch.device("cpu"))


def vetoes(guard, losses, plan, previous=None):
    found = []
    for loss in map(torch.tensor, losses):
        guard.begin_step(plan, previous or plan)
        guard.record(loss, skipped := guard.should_skip(loss))
        found.append(bool(skipped))
    return found


@pytest.mark.parametrize("how", ["phase", "resume", "phase after a checkpoint of an earlier release"])
@pytest.mark.parametrize(
    ("change", "is_spike"),
    [
        ({"weights": (1.0, 1.0)}, False),
        ({"seq_len": 18}, False),
        ({"weights": (0.75, 0.25)}, True),
        ({"lr_scale": 5.0, "global_batch_size": 24}, True),
    ],
    ids=str,
)
def test_a_higher_loss_is_a_spike_unless_the_mixture_or_the_length_has_changed(how, change, is_spike):
    guard, plan = new_guard(), dataclasses.replace(PLAN, **change)
    assert not any(vetoes(guard, [1.0, 1.1, 1.0, 1.1], PLAN))
    if how != "phase":
        state, guard = json.loads(json.dumps(guard.state())), new_guard()
        guard.restore(state if how == "resume" else {k: v for k, v in state.items() if k != "measured_on"})
    found = vetoes(guard, [5.0, 5.1, 5.0, 5.1, 9.0], plan, previous=plan if how == "resume" else PLAN)
    assert found == [is_spike] * 4 + [True]


@pytest.fixture
def job(tmp_path):
    np.save(tmp_path / "easy.npy", np.arange(37 * 12 * 16) % 3)
    np.save(tmp_path / "hard.npy", np.random.default_rng(0).integers(3, 101, 37 * 12 * 16))
    return RULE | {"dataset": None, "lr": 2e-2, "layers": 1, "training__max_skipped_steps": 2, "steps": 14}


def assert_trained_through_the_rise(dump):
    assert rows(dump)[13]["loss"] > rows(dump)[12]["loss"] + 1 and rows(dump)[14]["skipped_steps"] == 0


def test_a_job_trains_on_a_phases_harder_mixture(tmp_path, job):
    (file := tmp_path / "job.toml").write_text(
        f'[[data.sources]]\nname = "easy"\npath = "{tmp_path}/easy.npy"\n'
        f'[[data.sources]]\nname = "hard"\npath = "{tmp_path}/hard.npy"\nweight = 0\n'
        "[[phases]]\nstart_step = 13\nweights = { easy = 0, hard = 1 }\n"
    )
    finish(tmp_path / "run", **job, job__config_file=file)
    assert_trained_through_the_rise(tmp_path / "run")


def test_a_job_trains_on_a_harder_source_after_a_resume(tmp_path, job):
    finish(tmp_path / "run", **job | {"steps": 12}, data=tmp_path / "easy.npy")
    finish(tmp_path / "run", **job, data=tmp_path / "hard.npy", checkpoint__accept_changes="dataset")
    assert_trained_through_the_rise(tmp_path / "run")


@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("sigma", [None, 3])
def test_too_many_skipped_steps_are_put_down_to_each_cause_that_the_job_has(bitwise, sigma):
    config = tiny(training__bitwise=bitwise, training__loss_spike_sigma=sigma, training__max_skipped_steps=1)
    guard = StepGuard(config.training, torch.device("cpu"))
    guard.record(torch.tensor(1.0), skipped=torch.tensor(True))
    with pytest.raises(NonRetryableError, match="non-finite") as raised:
        guard.check(1)
    assert ("beyond the range that training.bitwise" in str(raised.value)) == bitwise
    assert ("a loss spike" in str(raised.value)) == bool(sigma)
