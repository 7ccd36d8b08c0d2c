"""`model.parametrization = "completep"`: its factors, its base sizes, and what it refuses."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import ROOT, case_id, flags, tiny
from tests.jobs import assert_identical, finish, tensors_at
from tests.models import plain_completep
from tests.models.plain_completep import Ratios
from torchtitan.commands.main import run
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import FAMILIES, describe
from torchtitan.models.init import fill
from torchtitan.models.resolve import resolve_shape
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe as summary

COMPLETEP = {"model__parametrization": "completep", "model__base_dim": 16, "model__base_n_layers": 2}
LARGER = COMPLETEP | {"layers": 4, "model__dim": 64, "model__ffn_hidden_dim": 96, "model__head_dim": None}
LARGER |= {"model__n_heads": 8, "model__n_kv_heads": 4}
LARGER_HEADS = {"model__n_heads": 2, "model__n_kv_heads": 1, "model__base_n_heads": 2}
# Epsilon is near the gradients, and the decay is large, so that a wrong factor on either shows.
VISIBLE = {"lr": 0.02, "optimizer__eps": 1e-3, "optimizer__weight_decay": 2.0}
GROUPS = [{"match": r"wv|layers\.1\.ffn.*norm", "lr_scale": 3.0, "weight_decay": 0.5}]
MUON = {"optimizer__name": "Muon"}


def train(config, batches):
    """Returns the logits of each batch, before the step on it."""
    shape = resolve_shape(config.model)
    model, params, found = build_module(shape), describe(shape).params, []
    allocate(model, torch.device("cpu"))
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        fill(weight, name, params[name].init, config.debug.seed)
    optimizer = ModelOptimizer(weights, config.optimizer, params=params)
    for tokens, labels in batches:
        found.append((logits := model(tokens)).detach())
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.update(list(weights), config.optimizer.lr, torch.tensor(False))
    return found


@pytest.mark.parametrize(
    "case",
    [
        {"model__attention_bias": True},
        {"tied": True, "model__attention_bias": True, **LARGER_HEADS},
        {"model__name": "gemma3", **LARGER_HEADS},
        {"model__name": "olmo2", **MUON},
        {"model__name": "qwen3", "model__head_dim": 8, "experts": 4, "tied": False},
        {"experts": 4, "tied": True, **LARGER_HEADS, **MUON},
    ],
    ids=case_id,
)
def test_it_trains_as_explicit_multipliers_do(case):
    config = replace(tiny(**LARGER | VISIBLE | case), {"optimizer.groups": GROUPS})
    samples = torch.randint(20, (5, 2, 13), generator=torch.Generator().manual_seed(0))
    batches = [(each[:, :-1], each[:, 1:]) for each in samples]
    standard = dataclasses.replace(resolve_shape(config.model), parametrization=None)
    ratios = Ratios(width=4, depth=2, head=4 if "model__base_n_heads" in case else 1)
    expected = plain_completep.train(standard, config.optimizer, ratios, config.debug.seed, batches)
    torch.testing.assert_close(train(config, batches), expected, rtol=0, atol=2e-5)


def test_a_skipped_step_does_not_decay_a_centred_gain():
    config = tiny(**LARGER, model__name="gemma3")
    params, weight = describe(resolve_shape(config.model)).params, torch.zeros(64, requires_grad=True)
    assert params["norm.weight"].decay_center == -0.5
    weight.grad = torch.ones(64)
    ModelOptimizer({"norm.weight": weight}, config.optimizer, params=params).update(
        ["norm.weight"], 0.1, torch.tensor(True)
    )
    assert not weight.any()


@pytest.mark.parametrize("depth_init", [True, False])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_at_the_base_sizes_it_is_the_standard_model(family, depth_init):
    for flavor in dict.fromkeys([next(iter(family.flavors)), list(family.flavors)[1]]):
        words = [f"--model.name={family.name}", f"--model.flavor={flavor}", "--model.mtp.depth=1"]
        standard = resolve_shape(load_config(words).model, 100)
        words += ["--model.parametrization=completep", f"--model.base_dim={standard.dim}"]
        shape = resolve_shape(load_config([*words, f"--model.base_n_layers={standard.n_layers}"]).model, 100)
        assert shape.sizes() == standard.sizes()
        for name, param in describe(standard, depth_init).params.items():
            ours = describe(shape, depth_init).params[name]
            if param.init.function:  # partial functions do not compare
                ours = dataclasses.replace(ours, init=param.init)
            assert ours == param, name


def recipe_of(*words):
    return check_recipe(load_config(["--model.parametrization=completep", "--model.base_dim=128", *words]), 1, 100)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--model.dim=512", {"n_heads": 16, "head_dim": 8, "ffn_hidden_dim": 512}),
        ("--model.dim=512 --model.n_heads=8 --model.ffn_hidden_dim=2048", {"n_heads": 2, "ffn_hidden_dim": 512}),
        ("--model.dim=512 --model.n_heads=8 --model.base_n_heads=8", {"n_kv_heads": 8, "head_dim": 16}),
        ("--model.dim=512 --model.n_heads=8 --model.base_head_dim=32", {"n_heads": 4, "head_dim": 32}),
        ("--model.flavor=8B", {"n_heads": 1, "head_dim": 128, "ffn_hidden_dim": 448}),
        ("--model.name=qwen3 --model.dim=512", {"n_heads": 16, "head_dim": 128, "ffn_hidden_dim": 3072}),
        ("--model.name=qwen3 --model.flavor=debugmodel_moe --model.dim=512", {"moe_hidden_dim": 768}),
        ("--model.moe.n_experts=4 --model.dim=512", {"moe_hidden_dim": 512}),
        ("--model.name=deepseek_v3 --model.flavor=671B --model.base_kv_lora_rank=512", {"kv_lora_rank": 512}),
    ],
)
def test_the_other_sizes_of_the_base(words, expected):
    assert dict(recipe_of(*words.split()).shape.parametrization.widths).items() >= expected.items()


@pytest.mark.parametrize(
    ("words", "expected", "assumed"),
    [
        ("", {"n_heads": 4, "head_dim": 32, "ffn_hidden_dim": 256}, ()),
        ("--model.n_heads=16 --model.n_kv_heads=8", {"n_heads": 4, "ffn_hidden_dim": 256}, ("n_heads",)),
        ("--model.base_ffn_hidden_dim=96", {"n_heads": 4, "ffn_hidden_dim": 96}, ()),
        ("--model.base_dim=256", {"n_heads": 2, "ffn_hidden_dim": 128}, ("n_heads", "ffn_hidden_dim")),
    ],
)
def test_a_width_that_is_kept_from_the_bases_own_file_has_not_grown(tmp_path, words, expected, assumed):
    (tmp_path / "small.toml").write_text("[model]\ndim = 128\nn_heads = 4\nffn_hidden_dim = 256\n")
    (tmp_path / "large.toml").write_text('extends = "small.toml"\n[model]\ndim = 512\n')
    for name, wider in (("small", ["--model.dim=512"]), ("large", [])):
        base = recipe_of(f"--job.config_file={tmp_path}/{name}.toml", *wider, *words.split()).shape.parametrization
        assert dict(base.widths).items() >= expected.items() and base.assumed == assumed


def test_a_fan_in_that_does_not_grow_takes_its_own_ratio():
    words = "--model.dim=512 --model.moe.n_experts=4 --model.moe.hidden_dim=64 --model.base_moe_hidden_dim=64"
    params = recipe_of(*words.split()).description.params
    assert [params[f"layers.0.moe.experts.{name}"].lr_scale for name in ("w1", "w2")] == [0.25, 1]


def test_it_says_what_it_scaled_and_what_it_assumed():
    recipe = recipe_of("--model.dim=512", "--model.n_heads=8", "--model.base_n_layers=2")
    assert summary(recipe)["transfer"].endswith(
        "n_layers 2 to 8, dim 128 to 512, n_heads 2 to 8, ffn_hidden_dim 512 to 1536"
    )
    assert any("assumes model.base_n_heads = 2," in note for note in recipe.notes())
    assert not recipe_of("--model.dim=512", "--model.n_heads=8", "--model.base_n_heads=2").notes()
    standard = recipe_of("--model.parametrization=standard")
    assert standard.notes() == ['model.base_dim: no effect, since model.parametrization is "standard".']


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"model__base_dim": None, "model__base_n_layers": None}, "Set model.base_dim and"),
        ({"model__base_kv_lora_rank": 8}, "model.base_kv_lora_rank = 8 is the size of a part that this model lacks"),
        ({"optimizer__name": "Adam"}, "no rules for optimizer.name = 'Adam'"),
        ({"lora__rank": 2}, "no rules for the adapters"),
        ({"model__norm_type": "np_layernorm", "tied": True}, "model.tie_embeddings = false"),
        ({"model__norm_type": "np_layernorm", "model__name": "olmo2"}, "Leave model.base_n_layers out"),
        ({"model__name": "gemma3", "layers": 80, "precision": "bfloat16"}, "a gain of 1/40"),
        ({"training__bitwise": True, "optimizer__eps": 5e-10}, "divides by up to 8.*Use 8.4e-10 or more"),
        ({"plugins": ROOT / "examples/gpt2.py", "model__name": "gpt2", "model__n_kv_heads": 8}, "hand-written"),
    ],
)
def test_what_has_no_rule_is_refused(case, message):
    with pytest.raises(InputError, match=message):
        check_recipe(tiny(**LARGER | case), 1)


@pytest.mark.slow
def test_a_job_from_a_seed_checkpoint_keeps_its_base_and_resumes_exactly(tmp_path):
    """The sizes that it inherits would otherwise count as set, and so as grown in proportion."""
    job = LARGER | {"model__ffn_hidden_dim": None, "model__name": "gemma3", "steps": 4}
    finish(tmp_path / "whole", **job)
    seed = {"dump": tmp_path / "seed", "checkpoint__enable": True, "checkpoint__create_seed_checkpoint": True}
    assert run(["train", *flags(**job | seed)]) == 0
    job["checkpoint__initial_load_path"] = tmp_path / "seed/checkpoint/step-0"
    finish(tmp_path / "parts", **job, training__stop_at_step=2)
    assert "model.base_" not in finish(tmp_path / "parts", **job).partition("Changed since")[2]
    assert_identical(tensors_at(tmp_path / "parts", 4), tensors_at(tmp_path / "whole", 4))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_an_export_has_the_loss_of_the_job(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    tokens = np.random.default_rng(0).integers(20, size=37, dtype=np.uint16)
    np.save(tmp_path / "tokens.npy", tokens)
    data = {"dataset": None, "data": tmp_path / "tokens.npy", "batch": 1, "local": 1, "metrics__log_freq": 1}
    finish(
        tmp_path, **LARGER | LARGER_HEADS | data, model__name=family, tied=True, steps=3, checkpoint__keep_latest_k=0
    )
    words = [f"{tmp_path}/checkpoint/step-2", f"{tmp_path}/export", "--dtype=float32"]
    assert run(["checkpoint", "export", *words]) == 0
    ids = torch.tensor(tokens.astype(np.int64))[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")(ids, labels=ids).loss.item()
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 3 and theirs == pytest.approx(last["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_sweep_knows_the_widths_that_it_leaves_fixed_and_passes_its_base_on(tmp_path, capsys):
    words = flags(**LARGER | {"model__dim": None, "model__ffn_hidden_dim": None, "steps": 1, "dump": tmp_path})
    sizes = [f'{{"model.dim" = {dim}, "model.ffn_hidden_dim" = {2 * dim}}}' for dim in (32, 64)]
    assert run(["sweep", "--json", f"--sweep.variants=[{', '.join(sizes)}]", *words]) == 0
    result = json.loads(capsys.readouterr().out)
    for trial in result["trials"]:
        scaled = re.findall("completep scales.*", Path(trial["folder"], "log.txt").read_text())[0]
        assert "head_dim 2 to" in scaled and "ffn_hidden_dim 32 to" in scaled and "n_heads" not in scaled
    larger = load_config([f"--job.config_file={result['best_file']}", "--model.dim=128"])
    expected = {"dim": 16, "n_heads": 8, "head_dim": 2, "ffn_hidden_dim": 32}
    assert dict(resolve_shape(larger.model).parametrization.widths).items() >= expected.items()
