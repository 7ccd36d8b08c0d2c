"""The routers' biases and counts over steps, validations, saves and resumes."""

import numpy as np
import pytest
import torch

from tests.helpers import curve, rows, tiny
from tests.jobs import assert_close, assert_identical, attempt, finish, refusal, tensors_at
from tests.parallel.cases import GLOBAL, SPARSE
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job

JOB = SPARSE | GLOBAL | {"metrics__log_freq": 1, "lr_scheduler__total_steps": 6, "lr_scheduler__warmup_steps": 2}
FIGURES = ("loss", "aux_loss", "router_z_loss", "grad_norm", "moe/max_load", "layers/1/max_load")
BIAS, COUNTS = "layers.1.moe.expert_bias", "layers.1.moe.expert_counts"


def a_step_a_validation_and_a_skipped_step(world, config):
    job, seen = build_job(config, world), []

    def look():
        seen.append({name: buffer.numpy().copy() for name, buffer in job.model.buffers()})

    job.step(job.feed.next())
    look()
    job.validation.run()
    look()
    job.step.guard.should_skip = lambda loss: torch.tensor(True)
    job.step(job.feed.next())
    look()
    return seen


def test_only_a_step_that_is_kept_counts_and_each_token_counts_once():
    validated = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
    config = tiny(**JOB, **validated, recompute="full", local=4)
    first, *later = run_ranks(1, "cpu", a_step_a_validation_and_a_skipped_step, config)[0]
    assert first[COUNTS].sum() == 12 * 36 * 3
    np.testing.assert_array_equal(first[BIAS], np.float32(0.002) * np.sign(36 * 3 - first[COUNTS]).astype(np.float32))
    for buffers in later:
        np.testing.assert_equal(buffers, first)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("straight"), **JOB)
    return dump


def test_a_resume_is_bit_identical(straight, tmp_path):
    finish(tmp_path, **JOB | {"steps": 2})
    finish(tmp_path, **JOB)
    assert curve(tmp_path, *FIGURES) == curve(straight, *FIGURES)
    assert_identical(stored := tensors_at(tmp_path, 6), tensors_at(straight, 6))
    assert stored[BIAS].any() and stored["layers.1.moe.experts.w2"].shape == (12, 40, 12)
    assert rows(tmp_path)[6]["layers/1/max_load"] == pytest.approx(stored[COUNTS].max().item() / (36 * 3))


@pytest.mark.slow
def test_a_resume_on_the_same_expert_parallel_layout_is_bit_identical(tmp_path):
    job = JOB | {"shard": 2, "ep": 2, "checkpoint__async_mode": "async"}
    finish(tmp_path / "straight", **job)
    finish(tmp_path / "resumed", **job | {"steps": 2})
    finish(tmp_path / "resumed", **job)
    assert_identical(tensors_at(tmp_path / "resumed", 6), tensors_at(tmp_path / "straight", 6))


@pytest.mark.slow
def test_one_run_moves_through_three_degrees(straight, tmp_path):
    layouts = {
        2: {"shard": 4, "ep": 2},
        4: {"shard": 3, "ep": 3, "local": 2},
        6: {"pp": 2, "tp": 2, "recompute": "full"},
    }
    for steps, layout in layouts.items():
        finish(tmp_path, **JOB | layout | {"steps": steps})
    np.testing.assert_allclose(curve(tmp_path, *FIGURES), curve(straight, *FIGURES), rtol=1e-5)
    assert_close(tensors_at(tmp_path, 6), tensors_at(straight, 6), 1e-3)


@pytest.mark.slow
def test_with_no_balancing_a_loaded_bias_stays_and_applies(straight, tmp_path):
    off = {f"model__moe__{name}": 0 for name in ("aux_loss_weight", "z_loss_weight", "bias_update_rate")}
    start = {"checkpoint__initial_load_path": straight / "checkpoint" / "step-6", "steps": 2}
    finish(tmp_path, **SPARSE | off | start)
    assert torch.equal(tensors_at(tmp_path, 2)[BIAS], tensors_at(straight, 6)[BIAS])
    assert curve(tmp_path, "aux_loss", "router_z_loss") == [[0, 0]] * 2
    finish(tmp_path, **SPARSE | start | {"steps": 3})  # the balancing may change on a resume; the routing may not
    assert "model.moe.top_k is 2, not 3" in refusal(tmp_path, **SPARSE | start | {"model__moe__top_k": 2})


@pytest.mark.slow
def test_a_start_from_weights_leaves_the_old_runs_counts_behind(straight, tmp_path):
    finish(tmp_path, **JOB | {"checkpoint__initial_load_path": straight / "checkpoint" / "step-6", "steps": 1})
    assert rows(tmp_path)[1]["aux_loss"] == pytest.approx(2 * 0.1, rel=1e-6) != rows(straight)[6]["aux_loss"]


def test_a_sparse_job_never_turns_dense_for_its_initial_weights(tmp_path):
    finish(tmp_path / "dense", model__name="mistral", model__sliding_window=0, steps=1)
    start = {"checkpoint__initial_load_path": tmp_path / "dense" / "checkpoint" / "step-1"}
    assert "model.moe.n_experts is 8, not 0" in refusal(tmp_path / "sparse", model__name="mixtral", **start)


@pytest.mark.slow
def test_a_loaded_bias_that_no_export_can_hold_is_refused_before_training(tmp_path):
    job = {"experts": 4, "steps": 1, "model__n_heads": 10, "model__n_kv_heads": 5}
    finish(tmp_path / "biased", **job, model__moe__bias_update_rate=0.1)
    start = {"checkpoint__initial_load_path": tmp_path / "biased" / "checkpoint" / "step-1"}
    ran = attempt(tmp_path / "next", **job, **start, checkpoint__last_save_in_hf=True)
    assert ran.status == 2 and "expert_bias is not zero" in ran.error and "step:" not in ran.log
