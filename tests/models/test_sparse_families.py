"""The mixtures of experts against `transformers`: logits, training on every layout, export and generation."""

import functools
import json
import shutil

import pytest
import torch

from tests.checkpoint.foreign_models import assert_same_bits, command, edit_json, refusal, tensors_in
from tests.helpers import case_id, flags, ranks_of, tiny
from tests.models.in_transformers import (
    LINEAR,
    SPARSE_MODELS,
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
from torchtitan.checkpoint.interop.hf_config import architecture_for, read_sizes
from torchtitan.checkpoint.open import open_checkpoint
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import FAMILIES
from torchtitan.models.layers.cache import GenerationCache
from torchtitan.models.resolve import resolve_shape, shape_from
from torchtitan.models.specs.mlp import Balancing
from torchtitan.runtime.world import single_process_world
from torchtitan.storage.folders import open_folder
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import load_tokenizer

UNBALANCED = {f"model__moe__{key}": 0 for key in ("aux_loss_weight", "z_loss_weight", "bias_update_rate")}
SPARSE = {"model__moe__n_experts": 4}
DEEPSEEK = {"model__name": "deepseek_v3", "model__n_kv_heads": None, "model__qk_rope_head_dim": 2}
SIGMOID = {"model__moe__score": "sigmoid"}
LIKE_GLM = SIGMOID | {
    "model__moe__n_experts": 8,
    "model__moe__n_shared_experts": 1,
    "model__moe__bias_update_rate": 0.01,
}
QUICK = ("deepseek_v3", "mixtral", "gpt_oss", "qwen3_next")
cached_trace = functools.cache(their_trace)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in SPARSE_MODELS}
    for kind, home in folders.items():
        make(home / "model", kind, **SPARSE_MODELS[kind])
    return folders


@pytest.mark.parametrize("kind", SPARSE_MODELS)
@pytest.mark.parametrize("attention", ["native", slow("sdpa"), slow("reference")])
def test_logits(homes, kind, attention):
    folder = homes[kind] / "model"
    assert_same_logits(ours(folder, attention, reference=attention == "reference"), reload(folder))


VARIANTS = [
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 0, "v_head_dim": 14}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False}),
    ("gpt_oss", {"rope_parameters": YARN}),  # which truncates, unlike the published model's
    slow("qwen3_moe", {"use_sliding_window": False, "attention_bias": True, "tie_word_embeddings": True}),
    slow("qwen3_moe", {"mlp_only_layers": None, "rope_parameters": YARN | {"mscale_all_dim": 2.0}}),
    slow("mixtral", {"sliding_window": None, "num_experts_per_tok": 1, "rope_parameters": LINEAR}),
    slow("olmoe", {"clip_qkv": None, "norm_topk_prob": True, "attention_bias": False}),
    slow("deepseek_v3", {"rope_interleave": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    slow("deepseek_v3", {"rope_parameters": YARN, "first_k_dense_replace": 0, "routed_scaling_factor": 1.0}),
    slow("deepseek_v3", {"rope_parameters": YARN | {"mscale_all_dim": 2.0}, "attention_bias": False}),
    slow("deepseek_v3", {"rope_parameters": YARN | {"mscale": 2.0}, "n_group": 2, "topk_group": 2}),
    slow("deepseek_v3", {"rope_parameters": LINEAR | {"mscale_all_dim": 2.0}}),
    slow("deepseek_v3", {"rope_parameters": None, "first_k_dense_replace": 4}),
    slow("gpt_oss", {"rope_parameters": None, "attention_bias": False, "layer_types": ["full_attention"] * 4}),
    slow("qwen3_next", {"decoder_sparse_step": 2, "norm_topk_prob": True, "shared_expert_intermediate_size": 12}),
    slow("qwen3_5_moe_text", {"layer_types": ["linear_attention"] * 4, "tie_word_embeddings": True}),
    slow("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "n_shared_experts": 0, "norm_topk_prob": False}),
    slow("glm4_moe", {"partial_rotary_factor": 1.0, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}),
]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("kind", "fields"), VARIANTS, ids=str)
def test_a_variant_loads_and_exports_as_it_was(tmp_path, kind, fields):
    theirs = make(tmp_path / "model", kind, **SPARSE_MODELS[kind] | fields)
    assert_same_logits(model := ours(tmp_path / "model"), theirs)
    assert command("checkpoint", "export", tmp_path / "model", tmp_path / "out") == 0
    exported = reload(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert_same_logits(model, exported)


LAYOUTS = [
    {},
    slow({"ep": 4, "tp": 2, "cp": 2}),
    slow({"ep": 2, "tp": 2, "cp": 2, "pp": 2}),
    slow({"tp": 2}),
    slow({"ep": 2, "shard": 2}),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=case_id)
def test_six_steps_follow_transformers_on_every_gradient_and_update(homes, layout):
    references = list(map(cached_trace, homes.values()))
    jobs = [training_job(home, **layout, **UNBALANCED) for home in homes.values()]
    results = dict(zip(homes, compare_on(ranks_of(layout), references, jobs), strict=True))
    assert not {kind: str(result) for kind, result in results.items() if not result.ok}
    assert all(result.routing.near_ties <= 2 < 1000 < result.routing.decisions for result in results.values())


@pytest.mark.parametrize("kind", [kind if kind in QUICK else slow(kind) for kind in SPARSE_MODELS])
def test_an_import_exports_the_same_bits_and_generates_the_same_tokens(homes, tmp_path, kind):
    source = homes[kind] / "model"
    assert command("checkpoint", "import", source, tmp_path / "step-0") == 0
    assert command("checkpoint", "export", tmp_path / "step-0", tmp_path / "out") == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(source))
    prompts, exported = [[5, 9, 2, 77, 31, 8, 8, 60, 14, 3], [3]], reload(tmp_path / "out")
    expected = [greedy(exported, prompt, 2 * WINDOW) for prompt in prompts]
    generator = text_generator(source)
    assert generator.generate(prompts, 2 * WINDOW, Sampling(temperature=0)) == expected


def test_latent_attention_caches_only_the_latent_and_one_rotary_key(homes):
    model, cache = ours(homes["deepseek_v3"] / "model"), GenerationCache(9, torch.tensor([8, 8]))
    tokens = torch.randint(101, (2, 9), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model(tokens[:, :8], cache=cache)
        cache.advance(positions := torch.tensor([8, 8]), 9, 9)
        torch.testing.assert_close(model(tokens[:, 8:], positions[:, None], cache=cache), model(tokens)[:, 8:])
    storages = {each.untyped_storage() for each in vars(cache[0]).values() if torch.is_tensor(each) and each.ndim == 4}
    assert sum(storage.nbytes() for storage in storages) == 2 * 9 * (12 + 4) * 4


@pytest.mark.parametrize("kind", [kind if kind == "deepseek_v3" else slow(kind) for kind in SPARSE_MODELS])
def test_eval_and_generate_give_their_loss_and_tokens(homes, tmp_path, capsys, kind):
    home, theirs = homes[kind], reload(homes[kind] / "model")
    cached_trace(home)  # for its tokens
    words = ["--checkpoint", home / "model", "--training.mixed_precision_param=float32", "--json"]
    capsys.readouterr()
    assert command("eval", *words, "--data", home / "tokens.npy", "--seq-len=48") == 0
    windows = torch.randint(101, (6, 4, 49), generator=torch.Generator().manual_seed(1)).flatten(0, 1)
    with torch.no_grad():
        expected = theirs(windows, labels=windows).loss.item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=1e-5)

    tokenizer = load_tokenizer()
    theirs = make(tmp_path, kind, **SPARSE_MODELS[kind], vocab_size=tokenizer.vocab_size)
    for name, text in for_transformers(tokenizer).items():
        (tmp_path / name).write_text(text)
    words[1] = tmp_path
    assert command("generate", *words, "--prompt=", "--temperature=0", "--max-new-tokens=8", "--ignore-eos") == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == greedy(theirs, [tokenizer.bos_id], 8)


@pytest.mark.parametrize(
    ("kind", "name", "alias"),
    [
        ("mixtral", "num_local_experts", "num_experts"),
        ("olmoe", "num_experts", "num_local_experts"),
        ("qwen3_moe", "num_experts", "num_local_experts"),
        ("deepseek_v3", "n_routed_experts", "num_local_experts"),
    ],
)
def test_either_spelling_gives_the_number_of_experts(homes, tmp_path, kind, name, alias):
    path = shutil.copy(homes[kind] / "model" / "config.json", tmp_path / "config.json")
    for given, absent in ((name, alias), (alias, name)):
        edit_json(path, **{given: 12, absent: None})
        assert read_sizes(path)["moe_n_experts"] == 12
    edit_json(path, **{name: 16})
    with pytest.raises(InputError, match=f"{alias} = 12 contradicts {name} = 16"):
        read_sizes(path)


@pytest.mark.parametrize(
    ("kind", "fields", "phrase"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise = 0.01"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts = 0"),
        ("mixtral", {"num_experts_per_tok": 9}, "Use 1 to 8"),
        ("mixtral", {"num_experts_per_tok": "two"}, "num_experts_per_tok = 'two'"),
        ("olmoe", {"sliding_window": 5}, "sliding_window = 5"),
        ("olmoe", {"clip_qkv": -1}, "clip_qkv = -1"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step = 0"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers = 1"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "does not divide the 8 experts"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "n_kv_heads = 2"),
        ("deepseek_v3", {"qk_nope_head_dim": "6"}, "qk_nope_head_dim = '6'"),
        ("deepseek_v3", {"auto_map": {"AutoModel": "modeling_mine.Mine"}}, "code of its own"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "block_size"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit = 0"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3_next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size = 0"),
        ("glm4_moe", {"use_qk_norm": "yes"}, "use_qk_norm = 'yes'"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
    ],
    ids=str,
)
def test_a_field_that_is_not_implemented_is_refused_by_name(homes, tmp_path, capsys, kind, fields, phrase):
    edit_json(shutil.copy(homes[kind] / "model" / "config.json", tmp_path / "config.json"), **fields)
    assert phrase in refusal(capsys, "checkpoint", "export", tmp_path, tmp_path.with_name("never"))


# The fields of DeepSeek-V3's file that transformers' class lacks or spells otherwise. The rest are its defaults.
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    **{"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128},
    **{"vocab_size": 129280, "max_position_embeddings": 163840, "rope_theta": 10000, "ep_size": 1},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1},
}


def test_deepseeks_own_configuration_is_the_671b_flavor(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    flavor = resolve_shape(ModelConfig(name="deepseek_v3", flavor="671B", rope_scaling="yarn", norm_eps=1e-6))
    assert (sizes := read_sizes(tmp_path / "config.json"))["mtp_depth"] == 1
    assert shape_from(sizes | {"mtp_depth": 0}).spec == flavor.spec
    assert round(flavor.spec.cost.active_parameters / 1e9, 1) == 37.6
    assert architecture_for(flavor).model_type == "deepseek_v3"


def test_latent_attention_counts_its_weights_and_its_narrower_values():
    layer = resolve_shape(ModelConfig(name="deepseek_v3", flavor="671B")).spec.cost.layers[0]
    weights = 7168 * 1536 + 1536 * 128 * 192 + 7168 * 576 + 512 * 128 * 256 + 128 * 128 * 7168
    assert layer.flops(4096) == 6 * (weights + 3 * 7168 * 18432) + 6 * 128 * (192 + 128) * 4096


@pytest.mark.parametrize(
    ("name", "flavor", "balancing"),
    [
        ("mixtral", "8x7B", Balancing(0.01)),
        ("qwen3", "30B-A3B", Balancing(0.01)),
        ("olmoe", "1B-7B", Balancing(0.01, z_loss_weight=0.001)),
        ("deepseek_v3", "671B", Balancing(1e-4, bias_update_rate=1e-3)),
        ("glm4_moe", "106B-A12B", Balancing(1e-4, bias_update_rate=1e-3)),
    ],
)
def test_each_family_balances_by_default_and_has_a_class(name, flavor, balancing):
    shape = resolve_shape(ModelConfig(name=name, flavor=flavor))
    assert shape.balancing == balancing and architecture_for(shape).model_type.startswith(name)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_family_can_be_sparse_or_dense(name):
    for count in (0, 4):
        spec = resolve_shape(ModelConfig(name=name, moe={"n_experts": count, "first_dense_layers": 0}), 101).spec
        assert len(spec.routers) == len(spec.layers) * bool(count)


@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        slow(SPARSE | {"model__sliding_window": 5, "model__moe__hidden_dim": 12}, "Mixtral"),
        (DEEPSEEK | SIGMOID | {"model__rope_scaling": "yarn", "model__rope_original_length": 16}, "DeepseekV3"),
        slow(SPARSE | {"model__qk_norm": "head", "model__moe__first_dense_layers": 1}, "Qwen3Moe"),
        slow(SPARSE | {"model__qk_norm": "full", "model__dim": 48}, "Olmoe"),
        slow({"model__name": "mixtral", "model__moe__n_experts": 0}, "Mistral"),
        slow({"model__name": "qwen3_next", "model__head_dim": 8, "model__moe__n_experts": 0}, "Qwen3_5"),
        slow(LIKE_GLM, "Glm4Moe"),
        slow({"model__rope_fraction": 0.5}, "Glm4Moe"),
    ],
    ids=str,
)
def test_a_trained_model_exports_as_the_class_with_the_same_function(tmp_path, case, architecture):
    saving = {"checkpoint__enable": True, "checkpoint__last_save_in_hf": True, "dump": tmp_path}
    assert command("train", *flags(**case, layers=2, steps=2, lr=0.05, **saving)) == 0
    step = tmp_path / "checkpoint" / "step-2"
    theirs, model = reload(step), build_module(resolve_shape(tiny(**case, layers=2).model))
    allocate(model, torch.device("cpu"))
    source = open_checkpoint(open_folder(str(step)), tiny().model, single_process_world()).tensors
    source.read({name: TensorShard.of(tensor) for name, tensor in model.state_dict().items()})
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    assert_same_logits(model.eval(), theirs)

    assert command("checkpoint", "export", step, tmp_path / "out", "--dtype=bfloat16") == 0
    for name, tensor in tensors_in(tmp_path / "out").items():
        assert tensor.dtype == (torch.float32 if "correction_bias" in name else torch.bfloat16) and tensor.any()


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (DEEPSEEK, "deepseek_v3 with model.moe.score = 'softmax'."),
        (DEEPSEEK | SIGMOID | {"model__latent_norm_eps": 1e-5}, "with model.latent_norm_eps = 1e-05."),
        (DEEPSEEK | {"model__sliding_window": 5}, "with model.sliding_window = 5 and model.moe.score = 'softmax'."),
        (SPARSE | {"model__moe__n_shared_experts": 1}, "llama3 with model.moe.n_shared_experts = 1."),
        ({"model__name": "glm4_moe", "model__moe__score": "softmax"}, "glm4_moe with model.moe.score = 'softmax'."),
        ({"model__attention_gate": True}, "llama3 with model.attention_gate = true."),
        ({"model__value_embeddings": True}, "llama3 with model.value_embeddings = true."),
        ({"model__attention_sinks": True, "model__rope_fraction": 0.5}, "with model.attention_sinks = true."),
        ({"model__linear_attention_layers": "1"}, "llama3 with model.linear_attention_layers = [1]."),
        ({"model__name": "gpt_oss", "model__attention_sinks": False}, "gpt_oss with model.attention_sinks = false."),
        (
            {"model__name": "qwen3_5", "model__head_dim": 8, "model__sliding_window": 5},
            "with model.sliding_window = 5.",
        ),
        ({"model__name": "olmoe", "model__dim": 72}, "olmoe with model.head_dim = 4."),
        (SPARSE | {"model__name": "gemma3", "model__dim": 48}, "gemma3 with model.moe.n_experts = 4."),
    ],
    ids=str,
)
def test_an_export_names_the_option_that_no_architecture_has(case, phrase):
    with pytest.raises(InputError) as error:
        architecture_for(resolve_shape(tiny(**case).model))
    assert phrase in str(error.value)


def test_a_routers_bias_is_never_dropped_from_an_export(tmp_path, capsys):
    job = {**SPARSE, "layers": 1, "steps": 1, "checkpoint__enable": True, "checkpoint__last_save_in_hf": True}
    biased = flags(**job, model__moe__bias_update_rate=0.01, dump=tmp_path / "a")
    assert "model.moe.bias_update_rate = 0.01" in refusal(capsys, "train", *biased)
    assert command("train", *biased, "--checkpoint.last_save_in_hf=false") == 0
    step, phrase = tmp_path / "a" / "checkpoint" / "step-1", "layers.0.moe.expert_bias is not zero"
    assert phrase in refusal(capsys, "checkpoint", "export", step, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (DEEPSEEK | {"model__n_kv_heads": 6}, "model.n_kv_heads = 6 does not suit a deepseek_v3"),
        (DEEPSEEK | {"model__qk_norm": "head"}, "model.qk_norm = 'head' means nothing to a deepseek_v3"),
        (DEEPSEEK | {"model__qk_rope_head_dim": 4}, "below model.head_dim = 4"),
        ({"model__kv_lora_rank": 8}, "It is an option of deepseek_v3"),
        ({"model__name": "mixtral", "model__clip_qkv": 8}, "It is an option of olmoe"),
    ],
    ids=str,
)
def test_what_a_family_cannot_do_is_refused(capsys, case, phrase):
    assert phrase in refusal(capsys, "config", "check", *flags(**case))
