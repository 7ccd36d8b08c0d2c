import functools
import json
import signal

import numpy as np
import pytest
import torch

from tests.checkpoint.disturbances import signal_during
from tests.helpers import curve, rows, tiny
from tests.jobs import SAVING, assert_close, assert_identical, attempt, finish, refusal, saved, tensors_at
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.loading import DEFAULT_PATH
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import optimizer_shards, weight_shards
from torchtitan.training.start import find_start


@pytest.fixture
def tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).zipf(1.5, 37 * 100) % 101)
    return {"dataset": None, "data": tmp_path / "tokens.npy"}


@pytest.mark.slow
def test_one_run_moves_through_four_layouts(tmp_path, tokens):
    job = {**tokens, "steps": 40, "tied": True, "checkpoint__interval": 1000}
    finish(tmp_path / "one", **job)
    moved, unset = tmp_path / "moved", {"seed": None, "batch": None}
    moves = [({"shard": 3}, signal.SIGTERM), ({"pp": 2, "tp": 2, **unset}, signal.SIGUSR1), ({"cp": 2, **unset}, 2)]
    for number, (layout, stop) in enumerate(moves, 1):
        log = finish(moved, functools.partial(signal_during, 9, stop), **job, **layout)
        assert f"Stopped on request after step {9 * number}" in log
        assert "checkpoint_stall_seconds" in rows(moved)[9 * number]
    finish(moved, **job, **unset, local=4)

    assert saved(moved) == ["step-18", "step-27", "step-40", "step-9"]
    np.testing.assert_allclose(curve(moved), curve(tmp_path / "one"), rtol=0, atol=1e-4)
    torch.testing.assert_close(tensors_at(moved, 40), tensors_at(tmp_path / "one", 40), rtol=0, atol=1e-4)
    assert_close(tensors_at(moved, 40), tensors_at(tmp_path / "one", 40), 1e-2)


def test_one_process_loads_the_very_state_that_a_pipeline_saved(tmp_path):
    finish(tmp_path, pp=2, steps=2)
    (loaded,) = run_ranks(1, "cpu", resumed_state, tiny(**SAVING, dump=tmp_path))
    assert_identical({name: torch.from_numpy(values) for name, values in loaded.items()}, tensors_at(tmp_path, 2))
    assert all(tensor.any() for tensor in loaded.values())


def resumed_state(world, config):
    job, _ = resume_job(config, find_start(config, world), world)
    parts = weight_shards(job, job.model.weights) | optimizer_shards(job, job.model.weights)
    return {name: part.values.detach().numpy() for name, part in parts.items()}


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    "layout",
    [
        {"precision": "bfloat16", "recompute": "full", "replicate": 2},
        {"pp": 2, "tp": 2, "tied": True, "in_backward": True, "checkpoint__async_mode": "async"},
    ],
    ids=["bfloat16 DDP", "PP and TP"],
)
def test_a_resume_with_dropout_is_bit_identical(tmp_path, layout):
    finish(tmp_path, dropout=0.2, steps=4, **layout)
    expected = curve(tmp_path), tensors_at(tmp_path, 4)
    log = finish(tmp_path, dropout=0.2, steps=4, checkpoint__load_step=2, **layout)
    assert "step:  3" in log and "step:  2" not in log
    assert curve(tmp_path) == expected[0]
    assert_identical(tensors_at(tmp_path, 4), expected[1])


def test_changed_settings_apply_and_are_logged(cut_short, calm):
    log = finish(cut_short, lr=6e-3, lr_scheduler__total_steps=6, steps=7)
    assert "optimizer.lr = 0.006, was 0.003" in log and "training.steps = 7, was 6" in log
    assert rows(cut_short)[5]["lr"] == 2 * rows(calm)[5]["lr"]
    assert 7 in rows(cut_short)


def test_a_finished_job_does_nothing(done, calm):
    assert "Nothing to do" in finish(done)
    assert rows(done) == rows(calm)


@pytest.mark.slow
def test_a_changed_model_is_refused_until_accepted(cut_short):
    error = refusal(cut_short, layers=3)
    assert "model.n_layers is 3, not 2" in error and 'checkpoint.accept_changes = ["model"]' in error
    assert "model.rope_theta" in refusal(cut_short, model__rope_theta=100)
    assert saved(cut_short) == ["step-2", "step-4"]

    log = finish(cut_short, layers=3, lr=0, checkpoint__accept_changes="model")
    assert "Growing from 2 to 3 layers" in log
    name = "layers.1.attention.wq.weight"
    assert_identical(tensors_at(cut_short, 6)[name], tensors_at(cut_short, 4)[name])


@pytest.mark.slow
def test_a_changed_tokenizer_and_dataset_are_refused_until_accepted(cut_short, tokens, tmp_path):
    other = tmp_path / "other.model"
    other.write_text("".join(DEFAULT_PATH.read_text().splitlines(keepends=True)[:300]))
    changes = {**tokens, "model__tokenizer_path": other}
    assert 'accept_changes = ["tokenizer", "dataset"]' in refusal(
        cut_short, **changes, checkpoint__accept_changes="dataset"
    )
    assert "data starts from its beginning" in finish(
        cut_short, **changes, checkpoint__accept_changes="dataset,tokenizer"
    )


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("part", ["optimizer", "lr_scheduler", "dataloader", "train_state"])
def test_exclude_from_loading(cut_short, calm, part):
    finish(cut_short, checkpoint__exclude_from_loading=part)
    row, expected = rows(cut_short)[1 if part == "train_state" else 5], rows(calm)[5]
    assert (row["loss"] == expected["loss"]) == (part != "dataloader")
    assert row["lr"] == rows(calm)[1 if part == "lr_scheduler" else 5]["lr"]
    updates = tensors_at(cut_short, 6)["optimizer.state.norm.weight.step"]
    assert updates == {"optimizer": 2, "train_state": 10}.get(part, 6)


def test_a_rewind_sets_later_checkpoints_aside(done, calm):
    finish(done, checkpoint__load_step=2, steps=3, lr_scheduler__total_steps=6)
    assert saved(done) == ["step-2", "step-3", "step-4.rewound", "step-6.rewound"]
    assert curve(done) == curve(calm)[:3]
    assert (done / "metrics.1.jsonl").read_text() == (calm / "metrics.jsonl").read_text()


def test_a_missing_load_step_lists_those_that_exist(done):
    assert "Use 2, 4 or 6" in refusal(done, checkpoint__load_step=3)


def test_load_only_changes_no_checkpoint(done):
    assert "step:  3" in finish(done, checkpoint__load_only=True, checkpoint__load_step=2, steps=8)
    assert saved(done) == ["step-2", "step-4", "step-6"]


@pytest.mark.slow
def test_initial_load_path(calm, tmp_path):
    origin = {"checkpoint__initial_load_path": calm / "checkpoint" / "step-4"}
    finish(tmp_path / "whole", **origin, checkpoint__initial_load_model_only=False)
    assert curve(tmp_path / "whole") == curve(calm)[4:]

    # The sizes come from the checkpoint, also when the new job resumes.
    sizes = dict.fromkeys(["layers", "model__dim", "model__n_heads", "model__n_kv_heads", "model__vocab_size"])
    finish(tmp_path / "weights", **origin, **sizes, lr=0, steps=1)
    assert "has a checkpoint of its own" in finish(tmp_path / "weights", **origin, **sizes, lr=0, steps=2)
    found, expected = tensors_at(tmp_path / "weights", 2), tensors_at(calm, 4)
    assert_identical(found["output.weight"], expected["output.weight"])
    assert found["optimizer.state.output.weight.step"] == 2


def test_a_folder_that_is_no_checkpoint_is_named(calm, tmp_path):
    assert "nowhere is not a checkpoint" in refusal(tmp_path, checkpoint__initial_load_path=tmp_path / "nowhere")
    assert f"{calm}/checkpoint/step-6" in refusal(tmp_path, checkpoint__initial_load_path=calm)


@pytest.mark.slow
def test_a_row_that_a_kill_kept_from_the_metrics_comes_back(cut_short, calm):
    metrics = cut_short / "metrics.jsonl"
    lines = metrics.read_text().splitlines(keepends=True)
    metrics.write_text("".join(lines[:3]) + lines[3][:20])
    finish(cut_short)
    assert curve(cut_short) == curve(calm)


@pytest.mark.slow
def test_goodput_counts_the_earlier_run_and_its_lost_step(cut_short):
    before = rows(cut_short)
    finish(cut_short)
    row = rows(cut_short)[6]
    assert row["seconds"]["redone"] == pytest.approx(
        before[5]["seconds"]["steps"] - before[4]["seconds"]["steps"], abs=0.05
    )
    assert row["seconds"]["redone"] > 0
    assert all(row["seconds"][kind] > before[5]["seconds"][kind] for kind in ("startup", "data", "saves"))
    assert row["goodput"] == pytest.approx(row["seconds"]["steps"] / sum(row["seconds"].values()))


@pytest.mark.slow
def test_profiling_and_logging_count_from_the_restored_step(cut_short):
    profiling = {"profiling__enable_profiling": True, "profiling__enable_memory_snapshot": True}
    finish(
        cut_short,
        **profiling,
        profiling__profile_freq=7,
        metrics__log_freq=3,
        checkpoint__interval=99,
        steps=10,
        shard=2,
    )
    assert list(rows(cut_short)) == [1, 2, 3, 4, 6, 9, 10]
    files = {str(path.relative_to(cut_short)) for path in cut_short.glob("*/iteration_*/*")}
    kinds = (
        "profile_traces/iteration_7/rank{}_trace.json",
        "memory_snapshot/iteration_7/rank{}_memory_snapshot.pickle",
    )
    assert files == {kind.format(rank) for kind in kinds for rank in (0, 1)}
    events = json.loads((cut_short / kinds[0].format(1)).read_text())["traceEvents"]
    assert any("Backward" in event.get("name", "") for event in events)
    snapshot = np.load(cut_short / kinds[1].format(0), allow_pickle=True)
    assert any(event["action"] == "alloc" for trace in snapshot["device_traces"] for event in trace)


def test_a_job_that_fails_on_its_data_keeps_the_save_under_way(tmp_path):
    ids = np.zeros(37 * 12 * 6, dtype=np.int32)
    ids[37 * 12 * 2] = 5000
    np.save(tmp_path / "bad.npy", ids)
    job = {"dataset": None, "data": tmp_path / "bad.npy", "data__shuffle": False, "checkpoint__async_mode": "async"}
    ran = attempt(tmp_path, **job, shard=2)
    assert ran.status == 2 and "5000" in ran.error
    assert saved(tmp_path) == ["step-2"]


@pytest.mark.slow
def test_an_exclusion_applies_once(calm, tmp_path):
    job = {
        "checkpoint__initial_load_path": calm / "checkpoint" / "step-4",
        "checkpoint__initial_load_model_only": False,
    }
    job |= {"checkpoint__exclude_from_loading": "train_state,optimizer"}
    finish(tmp_path, **job, steps=2)
    assert "applied it already" in finish(tmp_path, **job, steps=3)
    assert saved(tmp_path) == ["step-2", "step-3"]
    assert tensors_at(tmp_path, 3)["optimizer.state.norm.weight.step"] == 3


@pytest.mark.slow
def test_a_run_that_began_with_an_exclusion_loses_nothing_at_its_first_restart(calm, tmp_path):
    job = {"checkpoint__exclude_from_loading": "dataloader,optimizer", "lr_scheduler__total_steps": 6}
    finish(tmp_path, **job, steps=2)
    finish(tmp_path, **job)
    assert curve(tmp_path) == curve(calm)
    assert_identical(tensors_at(tmp_path, 6), tensors_at(calm, 6))


@pytest.mark.slow
def test_a_restart_does_not_rewind_again(done, monkeypatch):
    job = {"checkpoint__load_step": 2, "checkpoint__keep_latest_k": 1}
    finish(done, **job, steps=3)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert f"Resuming from {done}/checkpoint/step-3" in finish(done, **job, steps=4)


def test_a_refused_job_rewinds_nothing(done):
    (done / "file").touch()
    refusal(done, checkpoint__load_step=2, profiling__enable_profiling=True, profiling__save_traces_folder="file/under")
    assert saved(done) == ["step-2", "step-4", "step-6"]


@pytest.mark.slow
def test_a_seed_is_no_stand_in_for_a_whole_checkpoint(tmp_path):
    finish(tmp_path, checkpoint__create_seed_checkpoint=True)
    finish(tmp_path, steps=1, checkpoint__last_save_model_only=True)
    assert "holds weights alone" in refusal(tmp_path, steps=2)
