"""Each family against `transformers`: logits, gradients, training on every layout, export and generation."""

import functools
import json

import pytest
import torch

from tests.checkpoint.foreign_models import assert_same_bits, command, edit_json, refusal, tensors_in
from tests.helpers import SHARED, case_id, needs_shared, ranks_of, rows
from tests.models.in_transformers import (
    DELTA,
    LINEAR,
    MODELS,
    WINDOW,
    YARN,
    assert_same_logits,
    compare_on,
    greedy,
    make,
    ours,
    reload,
    text_generator,
    their_trace,
    training_job,
)
from torchtitan.checkpoint.interop.hf_config import read_sizes
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.config.schema import ModelConfig
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.models.build import build_module
from torchtitan.models.families import FAMILIES
from torchtitan.models.resolve import resolve_shape
from torchtitan.recipe.resolve import check_recipe

cached_trace = functools.cache(their_trace)
each_family = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in MODELS}
    for kind, home in folders.items():
        make(home / "model", kind, **MODELS[kind])
    return folders


@each_family
@pytest.mark.parametrize("attention", ["native", "sdpa", "reference"])
def test_logits(homes, kind, attention):
    folder = homes[kind] / "model"
    assert_same_logits(ours(folder, attention, reference=attention == "reference"), reload(folder))


VARIANTS = [
    *((kind, {}) for kind in MODELS if kind not in ("qwen3_5_text", "olmo_hybrid")),
    ("qwen3_5_text", DELTA | {"head_dim": 16}),
    ("olmo_hybrid", {"linear_num_key_heads": 1}),
    ("llama", {"attention_bias": True}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 0}),  # which is off without `use_sliding_window`
    ("qwen3", MODELS["qwen3"] | {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 3.0, "beta_slow": 0.5, "truncate": False}}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("smollm3", {"no_rope_layer_interval": 2, "sliding_window": WINDOW, "tie_word_embeddings": False}),
    ("gemma3_text", {"num_hidden_layers": 7, "sliding_window": WINDOW, "tie_word_embeddings": False}),
    ("gemma3_text", {"layer_types": ["full_attention"] * 4, "rope_parameters": {"full_attention": YARN}}),
    ("olmo3", {"layer_types": ["full_attention"] * 4, "rope_theta": 70.0}),
    ("olmo3", {"sliding_window": WINDOW, "rope_theta": 70.0, "rope_scaling": YARN | {"attention_factor": 1.2}}),
    ("olmo_hybrid", DELTA | {"rope_parameters": YARN, "linear_allow_neg_eigval": False, "num_hidden_layers": 3}),
    ("olmo_hybrid", DELTA | {"rope_theta": None, "layer_types": ["full_attention", "linear_attention"] * 2}),
    ("qwen3_5_text", DELTA | {"head_dim": 8, "layer_types": ["full_attention"] * 4, "partial_rotary_factor": 1.0}),
]


@pytest.mark.parametrize(("kind", "fields"), VARIANTS, ids=str)
def test_a_variant_loads_and_exports_as_it_was(tmp_path, kind, fields):
    theirs = make(tmp_path / "model", kind, **fields)
    assert_same_logits(model := ours(tmp_path / "model"), theirs)
    assert command("checkpoint", "export", tmp_path / "model", tmp_path / "out") == 0
    exported = reload(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert_same_logits(model, exported)


OLDER_SPELLINGS = {
    "gemma3_text": {
        "rope_theta": 200.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 3,
    },
    "qwen2": {
        "rope_theta": 50.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    },
}


@pytest.mark.parametrize("kind", OLDER_SPELLINGS)
def test_a_file_of_transformers_4_reads_alike(homes, tmp_path, kind):
    (path := tmp_path / "config.json").write_bytes((homes[kind] / "model" / "config.json").read_bytes())
    expected = read_sizes(path)
    edit_json(path, rope_parameters=None, layer_types=None, **OLDER_SPELLINGS[kind])
    assert read_sizes(path) == expected


LAYOUTS = [
    {},
    pytest.param({"tp": 2, "cp": 2}, marks=pytest.mark.slow),
    pytest.param({"tp": 2, "cp": 2, "pp": 2, "rotate": "alltoall", "model__attention": "sdpa"}, marks=pytest.mark.slow),
    pytest.param({"pp": 2, "shard": 2, "schedule": "ZBVZeroBubble", "recompute": "none"}, marks=pytest.mark.slow),
    pytest.param({"pp": 2, "cuts": "layers.1.feed_forward", "selective": "op"}, marks=pytest.mark.slow),
    pytest.param({"tp": 2, "split_attention": "1,2", "whole_logits": True, "replicate": 2}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=case_id)
def test_six_steps_follow_transformers_on_every_gradient_and_update(homes, layout):
    references = list(map(cached_trace, homes.values()))
    jobs = [training_job(home, **layout) for home in homes.values()]
    results = dict(zip(homes, compare_on(ranks_of(layout), references, jobs), strict=True))
    assert not {kind: str(result) for kind, result in results.items() if not result.ok}


@each_family
def test_an_import_exports_the_same_bits_and_generates_beyond_the_window(homes, tmp_path, kind):
    source = homes[kind] / "model"
    assert command("checkpoint", "import", source, tmp_path / "step-0") == 0
    assert command("checkpoint", "export", tmp_path / "step-0", tmp_path / "out") == 0
    prompts, exported = [[5, 9, 2, 77, 31, 8, 8, 60, 14, 3], [3], [40, 41, 42]], reload(tmp_path / "out")
    if kind == "olmo_hybrid":  # which transformers saves in another form than the published one
        assert_same_bits(exported.state_dict(), reload(source).state_dict())
    else:
        assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(source))
    expected = [greedy(exported, prompt, 3 * WINDOW) for prompt in prompts]
    generator = text_generator(source)
    assert generator.generate(prompts, 3 * WINDOW, Sampling(temperature=0)) == expected
    assert generator.generate(prompts[:1], 3 * WINDOW, Sampling(temperature=0)) == expected[:1]


@each_family
def test_eval_gives_their_loss(homes, capsys, kind):
    home = homes[kind]
    cached_trace(home)  # for its tokens
    words = ["--seq-len=48", "--training.mixed_precision_param=float32", "--json"]
    capsys.readouterr()
    assert command("eval", "--checkpoint", home / "model", "--data", home / "tokens.npy", *words) == 0
    found = json.loads(capsys.readouterr().out)
    windows = torch.randint(101, (6, 4, 49), generator=torch.Generator().manual_seed(1)).flatten(0, 1)
    with torch.no_grad():
        assert found["loss"] == pytest.approx(reload(home / "model")(windows, labels=windows).loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "fields", "phrase"),
    [
        ("qwen3", {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}, "qwen2_moe"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"attention_dropout": 0.1}, "attention_dropout = 0.1"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("qwen3", {"use_sliding_window": False}, "the sliding_window is off"),
        ("qwen3", {"layer_types": None, "max_window_layers": "many"}, "wrong value"),
        ("qwen3", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral", {"sliding_window": -3}, "sliding_window"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": LINEAR}}, "sliding_attention"),
        ("olmo3", {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ("olmo3", {"rope_parameters": YARN}, "rope_parameters should have an entry for full_attention"),
        ("olmo_hybrid", {"layer_types": ["linear_attention"] * 4}, "layer_types should have both"),
        ("olmo_hybrid", {"linear_use_gate": False}, "linear_use_gate"),
        ("olmo_hybrid", {"linear_key_head_dim": -1}, "linear_key_head_dim = -1"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "should be linear_attention or full_attention"),
        ("qwen3_5_text", {"full_attention_interval": 0}, "full_attention_interval = 0"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers = 2"),
        ("qwen3_5_text", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor = 2"),
    ],
    ids=str,
)
def test_a_field_that_is_not_implemented_is_refused_by_name(homes, tmp_path, capsys, kind, fields, phrase):
    (path := tmp_path / "config.json").write_bytes((homes[kind] / "model" / "config.json").read_bytes())
    edit_json(path, **fields)
    assert phrase in refusal(capsys, "checkpoint", "export", tmp_path, tmp_path.with_name("never"))


# In millions, without vision or multi-token prediction.
PUBLISHED = {
    ("mistral", "7B"): 7242,
    ("mistral", "12B"): 12248,
    ("mistral", "24B"): 23572,
    ("qwen2", "0.5B"): 494,
    ("qwen2", "7B"): 7616,
    ("qwen2", "72B"): 72706,
    ("qwen3", "0.6B"): 596,
    ("qwen3", "8B"): 8191,
    ("qwen3", "32B"): 32762,
    ("smollm3", "3B"): 3075,
    ("gemma3", "270M"): 268,
    ("gemma3", "1B"): 1000,
    ("gemma3", "27B"): 27009,
    ("olmo2", "1B"): 1485,
    ("olmo2", "7B"): 7299,
    ("olmo2", "32B"): 32234,
    ("mixtral", "8x7B"): 46703,
    ("mixtral", "8x22B"): 140621,
    ("olmoe", "1B-7B"): 6919,
    ("qwen3", "30B-A3B"): 30532,
    ("qwen3", "235B-A22B"): 235094,
    ("deepseek_v3", "16B"): 15706,
    ("deepseek_v3", "236B"): 235741,
    ("deepseek_v3", "671B"): 671026,
    ("olmo3", "7B"): 7298,
    ("olmo3", "32B"): 32234,
    ("olmo_hybrid", "7B"): 7431,
    ("gpt_oss", "20B"): 20915,
    ("gpt_oss", "120B"): 116829,
    ("glm4_moe", "106B-A12B"): 106852,
    ("glm4_moe", "355B-A32B"): 352798,
}


@pytest.mark.parametrize("name", sorted({*FAMILIES} - {"llama2", "llama3"}))
def test_each_flavors_spec_lists_the_modules_tensors(name):
    for flavor in FAMILIES[name].flavors:
        shape = resolve_shape(ModelConfig(name=name, flavor=flavor), 1000)
        tensors = {key: weight.shape for key, weight in build_module(shape).named_parameters()}
        assert tensors == {key: tensor.shape for key, tensor in shape.spec.tensors().items()}
        assert round(shape.parameter_count / 1e6) == PUBLISHED.get((name, flavor), round(shape.parameter_count / 1e6))
    assert {flavor for family, flavor in PUBLISHED if family == name} <= {*FAMILIES[name].flavors}


@pytest.mark.parametrize(
    ("name", "flavor", "count"),
    [
        ("qwen3_5", "0.8B", 752_393_024),
        ("qwen3_5", "2B", 1_881_825_088),
        ("qwen3_5", "4B", 4_205_751_296),
        ("qwen3_5", "9B", 8_953_803_264),
        ("qwen3_5", "27B", 26_895_998_464),
        ("qwen3_5", "35B-A3B", 34_660_610_688),
        ("qwen3_5", "122B-A10B", 122_111_526_912),
        ("qwen3_5", "397B-A17B", 396_346_350_336),
        ("qwen3_next", "80B-A3B", 79_674_391_296),
    ],
)
def test_a_hybrid_qwen_has_exactly_the_parameters_of_its_text_model(name, flavor, count):
    assert resolve_shape(ModelConfig(name=name, flavor=flavor)).parameter_count == count


def test_a_llama_never_runs_as_another_family(tmp_path, capsys):
    make(tmp_path / "model", "llama")
    their_trace(tmp_path)
    losses = []
    for name in ("llama3", "smollm3", "mistral"):
        capsys.readouterr()
        words = ["--data", tmp_path / "tokens.npy", "--seq-len=100", f"--model.name={name}", "--json"]
        assert command("eval", "--checkpoint", tmp_path / "model", *words) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert len(set(losses)) == 1
    words = [f"--checkpoint.initial_load_path={tmp_path / 'model'}", f"--job.dump_folder={tmp_path / 'run'}"]
    words += ["--training.dataset=synthetic", "--training.steps=1", "--training.seq_len=8"]
    assert "model.name is 'smollm3', not 'llama3'" in refusal(capsys, "train", *words, "--model.name=smollm3")
    assert command("train", *words, "--model.name=mistral") == 0  # without a window, it is the same model
    assert "no effect" not in "".join(capsys.readouterr())


def test_an_export_warns_where_transformers_would_replace_its_tokenizer(tmp_path, capsys):
    words = ["--training.dataset=synthetic", "--training.steps=1", "--training.seq_len=8", "--model.n_layers=1"]
    words += ["--checkpoint.enable", "--checkpoint.last_save_in_hf"]
    for name in ("qwen2", "gemma3"):
        assert command("train", *words, f"--model.name={name}", f"--job.dump_folder={tmp_path / name}") == 0
        assert ("PreTrainedTokenizerFast" in "".join(capsys.readouterr())) == (name == "qwen2")


def test_a_written_configuration_keeps_the_familys_defaults(tmp_path):
    config = load_config(["--model.name=qwen3", "--model.flavor=0.6B"])
    (tmp_path / "job.toml").write_text(to_toml(config))
    shape = check_recipe(load_config([f"--job.config_file={tmp_path / 'job.toml'}"]), 1).shape
    assert shape == check_recipe(config, 1).shape and shape.tie_embeddings and shape.norm_eps == 1e-6


@needs_shared
@pytest.mark.parametrize("size", ["0.6b", "1.7b", "32b"])
def test_torchtitans_qwen3_files_pass_the_check(capsys, size):
    file = SHARED / "configs" / "v0.2.2-families" / f"qwen3_{size}.toml"
    assert command("config", "check", "--job.config_file", file) == 0
    assert "warning" not in (output := "".join(capsys.readouterr())) and f"qwen3 {size.upper()}" in output


@needs_shared
@pytest.mark.slow
def test_torchtitans_gpt_oss_file_trains(tmp_path):
    file = SHARED / "configs" / "v0.2.2-families" / "gpt_oss_debug_model.toml"
    words = "--training.seq_len=160", "--training.local_batch_size=2", f"--job.dump_folder={tmp_path}"
    assert command("train", "--job.config_file", file, *words, "--training.steps=40", "--debug.seed=0") == 0
    assert rows(tmp_path)[40]["loss"] < rows(tmp_path)[1]["loss"] - 0.5


def test_plan_lays_out_qwen3_32b(capsys):
    assert command("plan", "--ranks=16", "--device=h100", "--model.name=qwen3", "--model.flavor=32B") == 0
    assert "32,762,123,264 parameters" in capsys.readouterr().out
