"""Runs with `training.freeze`: what their checkpoints hold, and how they resume."""

import functools
import re
import signal

import pytest
import torch

from tests.checkpoint.disturbances import signal_during
from tests.helpers import curve
from tests.jobs import assert_identical, attempt, finish, tensors_at
from tests.parallel.cases import SPARSE
from torchtitan.errors import RunError

LOWER = r"tok_embeddings|layers\.0\."
JOB = {"training__ema_decay": 0.9, "lr_scheduler__total_steps": 6, "metrics__log_freq": 1}
FIRST, SECOND = "layers.0.attention.wq.weight", "layers.1.attention.wq.weight"


def test_a_resume_may_thaw_and_freeze_and_says_so(tmp_path):
    finish(tmp_path, **JOB, training__freeze=LOWER, steps=2)
    log = finish(tmp_path, **JOB, training__freeze=r"tok_embeddings,layers\.1\.", steps=4)
    assert "Thawing 9 weights, from layers.0." in log and "starts from zero for 9 weights" in log
    assert "Freezing 9 more weights, from layers.1." in log
    before, after = tensors_at(tmp_path, 2), tensors_at(tmp_path, 4)
    assert not [name for name in before if re.search(LOWER, name) and name.startswith(("optimizer.", "ema."))]
    assert not torch.equal(before[FIRST], after[FIRST]) and torch.equal(before[SECOND], after[SECOND])
    steps = {name: after.get(f"optimizer.state.{name}.step") for name in (FIRST, SECOND, "norm.weight")}
    assert steps == {FIRST: 2, SECOND: None, "norm.weight": 4}
    # The average of the weight that trained first goes on, and that of the other counts the steps that it stood still.
    kept = 0.9**2 * (1 + 0.9) / sum(0.9**age for age in range(4))
    torch.testing.assert_close(
        after[f"ema.weights.{SECOND}"], after[SECOND].lerp(before[f"ema.weights.{SECOND}"], kept)
    )
    assert (after[f"ema.weights.{FIRST}"] - before[FIRST]).norm() < (1 - kept) * (after[FIRST] - before[FIRST]).norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "cuts": "layers.1", "tied": True},
        SPARSE | {"shard": 2, "ep": 2, "local": 6, "optimizer__name": "Muon"},
    ],
    ids=["pipeline", "experts"],
)
def test_a_kill_changes_nothing_and_frozen_tensors_keep_their_bits(tmp_path, layout):
    job = JOB | layout | {"training__freeze": LOWER, "fault_tolerance__audit_interval": 3}
    finish(tmp_path / "calm", **job)
    with pytest.raises(RunError):
        attempt(tmp_path / "killed", functools.partial(signal_during, 4, signal.SIGKILL), **job)
    log = finish(tmp_path / "killed", **job)
    assert "Resuming from" in log and "Freezing" not in log and "Thawing" not in log
    early, last = tensors_at(tmp_path / "calm", 2), tensors_at(tmp_path / "calm", 6)
    assert_identical(tensors_at(tmp_path / "killed", 6), last)
    assert curve(tmp_path / "killed") == curve(tmp_path / "calm")
    for name in (name for name in last if not name.endswith("expert_counts")):
        assert torch.equal(early[name], last[name]) == bool(re.search(LOWER, name)), name
