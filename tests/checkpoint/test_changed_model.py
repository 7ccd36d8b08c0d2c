"""A changed model keeps every trained tensor that it can, and discards none without `checkpoint.reinitialize`."""

import re
import shutil

import numpy as np
import pytest
import tomli
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.disturbances import contents
from tests.checkpoint.foreign_models import make_model
from tests.checkpoint.loaded import loaded_state
from tests.helpers import ROOT, case_id, rows, tiny
from tests.jobs import assert_identical, finish, refusal, tensors_at
from torchtitan.checkpoint.open import open_any
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.checkpoint.vocabulary import ExtendedSource
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.world import single_process_world
from torchtitan.tokenizer.loading import DEFAULT_PATH

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
ACCEPTED = {"checkpoint__accept_changes": "model"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """With a running average, on tokens that do not depend on the vocabulary's size."""
    path = tmp_path_factory.mktemp("data") / "tokens.npy"
    np.save(path, np.random.default_rng(0).zipf(1.5, 37 * 400) % 101)
    return {"dataset": None, "data": path, "training__ema_decay": 0.9, "lr": 0.03, "checkpoint__interval": 10}


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    """The folder of a run with steps 10 and 11 saved, by whether it is tied."""
    dumps = {}

    def get(tied=False):
        if tied not in dumps:
            dumps[tied] = tmp_path_factory.mktemp("trained")
            finish(dumps[tied], **job, tied=tied, steps=11)
        return dumps[tied]

    return get


@pytest.fixture
def dump(trained, tmp_path):
    return shutil.copytree(trained(), tmp_path / "run")


def grown(tensors, size):
    expected = dict(tensors)
    for name, old in tensors.items():
        if old.shape[:1] == (101,):
            row = torch.zeros(old.size(1)) if name.startswith("optimizer.") else old.double().mean(0).float()
            expected[name] = torch.cat([old, row.expand(size - 101, -1)])
    return expected


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    "case",
    [
        {"shard": 3},  # one rank has only old rows, one has both, and one only new ones
        {"tied": True},
        {"replicate": 2, "tp": 2},
        {"pp": 2, "shard": 2, "tied": True},
        {"shard": 2, "tp": 2, "training__enable_cpu_offload": True},
    ],
    ids=case_id,
)
def test_a_larger_vocabulary_keeps_its_rows_with_their_moments_and_average(trained, job, case):
    dump = trained(case.get("tied", False))
    found = loaded_state(dump, **job, **case, **ACCEPTED, model__vocab_size=200)
    assert_identical(found, grown(tensors_at(dump, 11), 200))


def test_two_more_tokens_leave_the_loss_as_it_was(dump, job):
    before = rows(dump)[11]["loss"]
    job = {**job, "steps": 11, "checkpoint__load_step": 10, "model__vocab_size": 103}
    assert "reinitialize" not in refusal(dump, **job)
    finish(dump, **job, **ACCEPTED)
    assert before < 3 and 0 < rows(dump)[11]["loss"] - before < 0.01


@pytest.mark.slow
def test_untying_starts_the_output_layer_as_the_embedding(trained, job):
    expected = grown(tensors_at(trained(True), 11), 103)
    expected |= {name.replace(EMBEDDING, HEAD): tensor for name, tensor in expected.items()}
    assert_identical(loaded_state(trained(True), **job, **ACCEPTED, tied=False, model__vocab_size=103), expected)


@pytest.mark.parametrize("kind", ["Hugging Face", "version 1", "torchtitan"])
def test_a_part_across_the_last_old_row_is_read_from_any_format(calm, tmp_path, kind):
    folder = ROOT / "tests/stored/v1/run/checkpoint/step-2" if kind == "version 1" else tmp_path
    if kind == "Hugging Face":
        make_model(folder, torch.bfloat16)
    elif kind == "torchtitan":
        weights = {name: tensor for name, tensor in tensors_at(calm, 2).items() if not name.startswith("optimizer.")}
        dcp.save(weights, checkpoint_id=folder)
    config = Config(model=ModelConfig(rope_scaling="none", **({"n_heads": 12} if kind == "torchtitan" else {})))
    stored = open_any(str(folder), config, single_process_world()).tensors
    old = read_whole(stored, EMBEDDING, torch.float32)
    shape = torch.Size([len(old) + 5, old.size(1)])
    part = TensorShard(shape, (range(len(old) - 3, len(old) + 2), range(2, 6)), torch.full((5, 4), torch.nan))
    ExtendedSource(stored, {EMBEDDING: EMBEDDING}, {EMBEDDING: shape}).read({EMBEDDING: part})
    assert_identical(part.values, torch.cat([old[-3:, 2:6], torch.zeros(2, 4)]))


@pytest.mark.slow
def test_a_fine_tune_whose_tokenizer_has_more_tokens_grows_by_itself(job, tmp_path):
    lines = DEFAULT_PATH.read_text().splitlines(keepends=True)
    for count in (300, 302):
        (tmp_path / f"{count}.model").write_text("".join(lines[:count]))
    job = {**job, "steps": 1, "model__vocab_size": None}
    finish(tmp_path / "base", **job, model__tokenizer_path=tmp_path / "300.model")
    job |= {"checkpoint__initial_load_path": tmp_path / "base/checkpoint/step-1"}
    job |= {"model__tokenizer_path": tmp_path / "302.model", "checkpoint__accept_changes": "model,tokenizer"}
    old, new = tensors_at(tmp_path / "base", 1)[HEAD], loaded_state(tmp_path / "tuned", **job)[HEAD]
    assert len(new) == len(old) + 2 and torch.equal(new[:-2], old)


@pytest.mark.slow(except_first=2)
@pytest.mark.parametrize(
    ("change", "lost", "patterns"),
    [
        ({"model__ffn_hidden_dim": 60}, "layers.0.feed_forward.w1.weight", ["layers.*.feed_forward"]),
        ({"training__ema_decay": None}, "running average", ["ema.weights"]),
        ({"training__ema_start_step": 12}, "running average", ["ema.weights"]),
        ({"layers": 1}, "layers.1.attention.wk.weight", ["layers.(1)[.]"]),
        ({"tied": True}, HEAD, [HEAD]),
        ({"model__vocab_size": 100, "dataset": "synthetic", "data": None}, EMBEDDING, [HEAD, EMBEDDING]),
    ],
    ids=["wider MLP", "no average", "later average", "fewer layers", "tied", "fewer tokens"],
)
def test_a_trained_tensor_is_discarded_only_if_it_is_named(dump, job, change, lost, patterns):
    job = {**job, **change, "steps": 12, "checkpoint__accept_changes": "model,dataset"}
    before, stored = contents(dump / "checkpoint"), tensors_at(dump, 11)
    error = refusal(dump, **job, checkpoint__reinitialize="norm")
    assert lost in error and contents(dump / "checkpoint") == before
    advice = tomli.loads(re.search(r"checkpoint\.(reinitialize = .*)\.$", error)[1])["reinitialize"]
    assert advice == ["norm", *patterns]

    found = loaded_state(dump, **job, checkpoint__reinitialize=",".join(advice))
    kept = [name for name in stored if not any(re.search(pattern, name) for pattern in patterns)]
    assert "norm.weight" in kept
    assert_identical({name: found[name] for name in kept}, {name: stored[name] for name in kept})
    fresh = [name for name in found if f"ema.weights.{name}" in found and name not in kept]
    assert all(torch.equal(found[f"ema.weights.{name}"], found[name]) for name in fresh)


def test_a_pattern_must_be_a_regular_expression():
    with pytest.raises(InputError, match=r"checkpoint\.reinitialize: '\*norm' is not a regular expression"):
        runnable_recipe(tiny(checkpoint__reinitialize="*norm"), 1)
