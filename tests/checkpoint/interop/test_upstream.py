import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.interop.writers import write_upstream
from tests.helpers import SHARED, needs_shared, rows
from tests.jobs import finish, refusal, tensors_at
from torchtitan.checkpoint.interop.upstream import open_upstream
from torchtitan.config.schema import ModelConfig
from torchtitan.storage.folders import open_folder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
# These are read from the tensors.
SIZES = dict.fromkeys(["layers", *(f"model__{name}" for name in ("dim", "n_kv_heads", "ffn_hidden_dim", "vocab_size"))])


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("version", "loss", "heads"), [("2024-12", 4.499226, None), ("v0.2.2", 2.837443, 4)])
def test_real_checkpoints_give_their_losses(tmp_path, version, loss, heads):
    folder = SHARED / "checkpoints" / version
    job = {**SIZES, "model__n_heads": heads, "model__head_dim": None, "dataset": None, "data": folder / "tokens.npy"}
    job |= {"seq_len": 96, "checkpoint__initial_load_path": folder / "step-200"}
    finish(tmp_path / "weights", **job, steps=1)
    assert rows(tmp_path / "weights")[1]["loss"] == pytest.approx(loss, abs=1e-4)

    finish(tmp_path / "whole", **job, steps=201, checkpoint__initial_load_model_only=False, tp=2)
    assert rows(tmp_path / "whole")[201]["loss"] == pytest.approx(loss, abs=1e-4)
    assert tensors_at(tmp_path / "whole", 201)["optimizer.state.output.weight.step"] == 201

    job |= {"steps": 201, "checkpoint__initial_load_model_only": False, "optimizer__name": "Muon"}
    assert "optimizer.name is 'Muon', not 'AdamW'" in refusal(tmp_path / "muon", **job)
    finish(tmp_path / "muon", **job, checkpoint__accept_changes="optimizer")
    assert tensors_at(tmp_path / "muon", 201)["optimizer.state.output.weight.step"] == 201


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """As upstream's models are, its width is its heads times their size."""
    dump, job = tmp_path_factory.mktemp("square"), {"model__dim": 48, "lr": 0.03}
    finish(dump, **job, steps=3)
    return job, tensors_at(dump, 2)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(("dialect", "scaling", "tokens"), [("old", "none", 432), ("new", "llama3", 3 * 432)])
def test_the_dialect_decides_the_rope_scaling(square, tmp_path, dialect, scaling, tokens):
    _, tensors = square
    origin = {"checkpoint__initial_load_path": write_upstream(tensors, dialect, tmp_path / "step-2")}
    finish(tmp_path, **SIZES, **origin, checkpoint__initial_load_model_only=False, lr=0, steps=3)
    assert f'rope_scaling = "{scaling}"' in (tmp_path / "config.toml").read_text()
    assert [(row["step"], row["tokens"]) for row in rows(tmp_path).values()] == [(3, tokens)]
    found = tensors_at(tmp_path, 3)
    assert torch.equal(found["output.weight"], tensors["output.weight"])
    name = "optimizer.state.output.weight.exp_avg_sq"
    assert (found[name] >= 0.949 * tensors[name]).all()


@pytest.mark.parametrize(
    ("theta", "head_dim", "vocabulary", "expected"),
    [(1e4, 128, 64, 1e4), (5e5, 128, 32_000, 5e5), (1e6, 4, 64, 1e6), (None, 128, 32_000, 1e4), (None, 128, 64, None)],
)
def test_the_stored_rotations_or_llama_2s_vocabulary_give_the_base(tmp_path, theta, head_dim, vocabulary, expected):
    weights = {"tok_embeddings.weight": torch.zeros(vocabulary, head_dim)}
    for name in ("attention.wq", "attention.wk", "feed_forward.w1"):
        weights[f"layers.0.{name}.weight"] = torch.zeros(head_dim, head_dim)
    if theta:
        angles = torch.outer(torch.arange(8.0), 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim))
        weights["freqs_cis"] = torch.polar(torch.ones_like(angles), angles)
    dcp.save({"model": weights, "train_state": {"step": torch.tensor(2)}}, checkpoint_id=tmp_path)
    assert open_upstream(open_folder(str(tmp_path)), ModelConfig(n_heads=1))[0].sizes.get("rope_theta") == expected


@pytest.mark.slow
def test_weights_alone_need_the_rope_key(square, tmp_path):
    job, tensors = square
    job = {**job, "checkpoint__initial_load_path": write_upstream(tensors, "bare", tmp_path / "step-2"), "steps": 1}
    assert "Set model.rope_scaling" in refusal(tmp_path, **job)
    job["model__rope_scaling"] = "none"
    assert "model.n_heads" in refusal(tmp_path, **job, model__n_heads=None)
    assert "initial_load_model_only" in refusal(tmp_path, **job, checkpoint__initial_load_model_only=False)
    assert "Starting from the weights" in finish(tmp_path, **job)


def test_an_upstream_checkpoint_in_the_jobs_folder_is_no_fresh_start(square, tmp_path):
    shutil.copytree(write_upstream(square[1], "old", tmp_path / "made"), tmp_path / "checkpoint" / "step-2")
    assert "checkpoint.initial_load_path" in refusal(tmp_path)
