"""The values in published models' `config.json` files, as their publishers spell them, and small copies of them."""

import json

import torch

from tests.checkpoint.foreign_models import SIZELESS, transformers
from tests.helpers import TINY

EXACT = ("--training.mixed_precision_param=float32", "--job.device=cpu")
# The changes that leave a tiny job's sizes to its checkpoint.
FROM_THE_FOLDER = {name.replace(".", "__"): None for name in TINY.keys() - SIZELESS.keys()} | {"layers": None}
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def _family(model_type, name, **common):
    def config(sizes, vocab_size, length, **fields):
        sized = dict(zip(_SIZES, sizes, strict=True)) | {"vocab_size": vocab_size, "max_position_embeddings": length}
        named = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "torch_dtype": "bfloat16"}
        return named | {"attention_dropout": 0.0} | common | sized | fields

    return config


def _llama_3(factor):
    constants = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": factor, **constants}}


def _yarn(factor, beta_fast):
    constants = {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    return {"type": "yarn", "factor": factor, "beta_fast": beta_fast, **constants}


_UNTIED, _TIED = ({"hidden_act": "silu", "tie_word_embeddings": tied} for tied in (False, True))
_QWEN = _UNTIED | {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "use_sliding_window": False}
_QWEN3 = _QWEN | {"head_dim": 128, "attention_bias": False, "rope_scaling": None, "sliding_window": None}
_llama = _family("llama", "Llama", **_UNTIED, rms_norm_eps=1e-5, pretraining_tp=1, rope_scaling=None)
_mistral = _family("mistral", "Mistral", **_UNTIED, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
_qwen2 = _family("qwen2", "Qwen2", **_QWEN, sliding_window=131072)
_qwen3 = _family("qwen3", "Qwen3", **_QWEN3)
_olmo2 = _family("olmo2", "Olmo2", **_UNTIED, rms_norm_eps=1e-6, rope_theta=500000, rope_scaling=None)
_smollm3 = _family("smollm3", "SmolLM3", **_TIED, rms_norm_eps=1e-6, rope_theta=5e6, pretraining_tp=2)
_gemma3 = _family(
    "gemma3_text",
    "Gemma3",
    **{"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "cache_implementation": "hybrid"},
    **{"rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_scaling": None, "sliding_window": 512},
    **{"attn_logit_softcapping": None, "final_logit_softcapping": None, "head_dim": 256, "query_pre_attn_scalar": 256},
)
_GEMMA_LARGE = {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
_GEMMA_LAYERS = (["sliding_attention"] * 5 + ["full_attention"]) * 3
_mixtral = _family(
    "mixtral",
    "Mixtral",
    **_UNTIED | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    **{"num_local_experts": 8, "num_experts_per_tok": 2, "output_router_logits": False},
)
_olmoe = _family(
    "olmoe",
    "Olmoe",
    **_UNTIED | {"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "rope_scaling": None, "clip_qkv": None},
    **{"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False, "router_aux_loss_coef": 0.01},
)
_qwen3_moe = _family(
    "qwen3_moe",
    "Qwen3Moe",
    **_QWEN3 | {"decoder_sparse_step": 1, "mlp_only_layers": [], "output_router_logits": False},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "router_aux_loss_coef": 0.001},
)
_deepseek = _family(
    "deepseek_v3",
    "DeepseekV3",
    **_UNTIED | {"rms_norm_eps": 1e-6, "aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
)
_olmo3 = _family(
    "olmo3",
    "Olmo3",
    **_UNTIED | {"rms_norm_eps": 1e-6, "rope_theta": 500000, "sliding_window": 4096},
    rope_scaling={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    | {"attention_factor": 1.2079441541679836, "beta_fast": 32, "beta_slow": 1},
)
_olmo_hybrid = _family("olmo_hybrid", "OlmoHybrid", **_UNTIED, rms_norm_eps=1e-6, rope_parameters={"rope_theta": None})
_gpt_oss = _family(
    "gpt_oss",
    "GptOss",
    **_UNTIED | {"rms_norm_eps": 1e-5, "head_dim": 64, "attention_bias": True, "sliding_window": 128},
    **{"rope_theta": 150000, "initial_context_length": 4096, "swiglu_limit": 7.0, "num_experts_per_tok": 4},
    **{"experts_per_token": 4, "router_aux_loss_coef": 0.9, "output_router_logits": False},
    rope_scaling={"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
)
_HYBRID = _UNTIED | {"rms_norm_eps": 1e-6, "head_dim": 256, "full_attention_interval": 4, "mlp_only_layers": []}
_HYBRID |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_5 = _HYBRID | {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
_QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
_QWEN3_5["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_qwen3_5 = _family("qwen3_5_text", "Qwen3_5", **_QWEN3_5)
_qwen3_5_moe = _family("qwen3_5_moe_text", "Qwen3_5Moe", **_QWEN3_5)
_qwen3_next = _family("qwen3_next", "Qwen3Next", **_HYBRID, rope_theta=10000000, partial_rotary_factor=0.25)
_glm4_moe = _family(
    "glm4_moe",
    "Glm4Moe",
    **_UNTIED | {"rms_norm_eps": 1e-5, "head_dim": 128, "attention_bias": True, "rope_theta": 1000000},
    **{"partial_rotary_factor": 0.5, "rope_scaling": None, "num_experts_per_tok": 8, "n_shared_experts": 1},
    **{"norm_topk_prob": True, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1},
)


def _experts(count, top_k, width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": top_k, "router_aux_loss_coef": 0.001, **widths}


# By family and flavor. Those after a slash are not flavors here.
PUBLISHED = {
    "llama2 7B": _llama((4096, 32, 32, 32, 11008), 32000, 4096),
    "llama2 13B": _llama((5120, 40, 40, 40, 13824), 32000, 4096),
    "llama2 70B": _llama((8192, 80, 64, 8, 28672), 32000, 4096),
    "llama3 8B": _llama((4096, 32, 32, 8, 14336), 128256, 8192, rope_theta=500000.0),
    "llama3 70B": _llama((8192, 80, 64, 8, 28672), 128256, 8192, rope_theta=500000.0),
    "llama3/3.1-405B": _llama((16384, 126, 128, 8, 53248), 128256, 131072, **_llama_3(8.0)),
    "llama3/3.2-1B": _llama((2048, 16, 32, 8, 8192), 128256, 131072, head_dim=64, **_llama_3(32.0), **_TIED),
    "llama3/3.2-3B": _llama((3072, 28, 24, 8, 8192), 128256, 131072, head_dim=128, **_llama_3(32.0), **_TIED),
    "llama3/SmolLM2": _llama((576, 30, 9, 3, 1536), 49152, 8192, rope_theta=100000, rope_interleaved=False, **_TIED),
    "mistral 7B": _mistral((4096, 32, 32, 8, 14336), 32000, 32768, rope_theta=10000.0, sliding_window=4096),
    "mistral 7B-v0.3": _mistral((4096, 32, 32, 8, 14336), 32768, 32768),
    "mistral 12B": _mistral((5120, 40, 32, 8, 14336), 131072, 131072, head_dim=128),
    "mistral 24B": _mistral((5120, 40, 32, 8, 32768), 131072, 32768, head_dim=128, rope_theta=1e8),
    "mistral 123B": _mistral((12288, 88, 96, 8, 28672), 32768, 131072),
    "qwen2 0.5B": _qwen2((896, 24, 14, 2, 4864), 151936, 32768, use_mrope=False, **_TIED),
    "qwen2 1.5B": _qwen2((1536, 28, 12, 2, 8960), 151936, 131072, **_TIED),
    "qwen2 3B": _qwen2((2048, 36, 16, 2, 11008), 151936, 32768, **_TIED),
    "qwen2 7B": _qwen2((3584, 28, 28, 4, 18944), 152064, 131072),
    "qwen2 14B": _qwen2((5120, 48, 40, 8, 13824), 152064, 131072, rms_norm_eps=1e-5),
    "qwen2 32B": _qwen2((5120, 64, 40, 8, 27648), 152064, 131072, rms_norm_eps=1e-5),
    "qwen2 72B": _qwen2((8192, 80, 64, 8, 29568), 152064, 131072, rms_norm_eps=1e-5),
    "qwen3 0.6B": _qwen3((1024, 28, 16, 8, 3072), 151936, 40960, **_TIED),
    "qwen3 1.7B": _qwen3((2048, 28, 16, 8, 6144), 151936, 40960, **_TIED),
    "qwen3 4B": _qwen3((2560, 36, 32, 8, 9728), 151936, 40960, **_TIED),
    "qwen3 8B": _qwen3((4096, 36, 32, 8, 12288), 151936, 40960),
    "qwen3 14B": _qwen3((5120, 40, 40, 8, 17408), 151936, 40960),
    "qwen3 32B": _qwen3((5120, 64, 64, 8, 25600), 151936, 40960),
    "olmo2 1B": _olmo2((2048, 16, 16, 16, 8192), 100352, 4096),
    "olmo2 7B": _olmo2((4096, 32, 32, 32, 11008), 100352, 4096),
    "olmo2 13B": _olmo2((5120, 40, 40, 40, 13824), 100352, 4096),
    "olmo2 32B": _olmo2((5120, 64, 40, 8, 27648), 100352, 4096),
    "smollm3 3B": _smollm3((2048, 36, 16, 4, 11008), 128256, 65536, no_rope_layers=[1, 1, 1, 0] * 9),
    "gemma3 270M": _gemma3((640, 18, 4, 1, 2048), 262144, 32768, layer_types=_GEMMA_LAYERS),
    "gemma3 1B": _gemma3((1152, 26, 4, 1, 6912), 262144, 32768, sliding_window_pattern=6),
    # The `text_config` of the three that also read images.
    "gemma3 4B": _gemma3((2560, 34, 8, 4, 10240), 262208, 131072, **_GEMMA_LARGE),
    "gemma3 12B": _gemma3((3840, 48, 16, 8, 15360), 262208, 131072, **_GEMMA_LARGE),
    "gemma3 27B": _gemma3(
        (5376, 62, 32, 16, 21504), 262208, 131072, head_dim=128, query_pre_attn_scalar=168, **_GEMMA_LARGE
    ),
    "mixtral 8x7B": _mixtral((4096, 32, 32, 8, 14336), 32000, 32768, router_aux_loss_coef=0.02),
    "mixtral 8x22B": _mixtral((6144, 56, 48, 8, 16384), 32000, 65536, router_aux_loss_coef=0.001),
    "olmoe 1B-7B": _olmoe((2048, 16, 16, 16, 1024), 50304, 4096),
    "qwen3 30B-A3B": _qwen3_moe((2048, 48, 32, 4, 6144), 151936, 40960, moe_intermediate_size=768),
    "qwen3 235B-A22B": _qwen3_moe(
        (4096, 94, 64, 4, 12288), 151936, 262144, moe_intermediate_size=1536, rope_theta=5000000
    ),
    "olmo3 7B": _olmo3((4096, 32, 32, 32, 11008), 100278, 65536),
    "olmo3 32B": _olmo3((5120, 64, 40, 8, 27648), 100278, 65536),
    "olmo_hybrid 7B": _olmo_hybrid((3840, 32, 30, 30, 11008), 100352, 65536),
    "gpt_oss 20B": _gpt_oss((2880, 24, 64, 8, 2880), 201088, 131072, num_local_experts=32),
    "gpt_oss 120B": _gpt_oss((2880, 36, 64, 8, 2880), 201088, 131072, num_local_experts=128),
    # The `text_config` of these.
    "qwen3_5 0.8B": _qwen3_5((1024, 24, 8, 2, 3584), 248320, 262144, linear_num_value_heads=16, **_TIED),
    "qwen3_5 27B": _qwen3_5((5120, 64, 24, 4, 17408), 248320, 262144, linear_num_value_heads=48),
    "qwen3_5 35B-A3B": _qwen3_5_moe((2048, 40, 16, 2, 512), 248320, 262144, **_experts(256, 8, 512)),
    "qwen3_next 80B-A3B": _qwen3_next((2048, 48, 16, 2, 5120), 151936, 262144, **_experts(512, 10, 512)),
    "glm4_moe 106B-A12B": _glm4_moe((4096, 46, 96, 8, 10944), 151552, 131072, first_k_dense_replace=1)
    | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0, "use_qk_norm": False},
    "glm4_moe 355B-A32B": _glm4_moe((5120, 92, 96, 8, 12288), 151552, 131072, first_k_dense_replace=3)
    | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "deepseek_v3/V3": _deepseek((7168, 61, 128, 128, 18432), 129280, 163840, rope_scaling=_yarn(40, 32))
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    | {"first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "rope_theta": 10000},
    "deepseek_v3/Kimi-K2": _deepseek((7168, 61, 64, 64, 18432), 163840, 131072, rope_scaling=_yarn(32.0, 1.0))
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
    | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "rope_theta": 50000.0, "model_type": "kimi_k2"},
}


def shrunk(config, vocab_size):
    """Narrow and shallow. The size of a head, its RoPE, the pattern of the layers and the routing stay."""
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    layers = {"gemma3_text": 6, "smollm3": 4, "deepseek_v3": 4, "glm4_moe": 4}.get(config["model_type"], 2)
    layers = config.get("full_attention_interval", 4 if config["model_type"] == "olmo3" else layers)
    is_grouped = config["num_key_value_heads"] < config["num_attention_heads"]
    sizes = 32 if "head_dim" in config else 2 * head_dim, layers, 2, 1 if is_grouped else 2, 24
    small = config | dict(zip(_SIZES, sizes, strict=True)) | {"vocab_size": vocab_size}
    limits = {"sliding_window": 7, "q_lora_rank": 12, "kv_lora_rank": 12, "moe_intermediate_size": 8}
    limits |= {"num_experts": 16, "n_routed_experts": 32, "num_local_experts": 8}
    small |= {name: min(config[name], limit) for name, limit in limits.items() if config.get(name)}
    return small | {name: config[name][:layers] for name in ("layer_types", "no_rope_layers") if name in config}


def make_published(folder, name, vocab_size=101, **changes):
    """Random weights that `transformers` saves, beside the publisher's own spelling of the configuration."""
    config = shrunk(PUBLISHED[name], vocab_size) | changes
    kind = getattr(transformers, config["architectures"][0])
    fields = json.loads(json.dumps({key: value for key, value in config.items() if key != "model_type"}))
    torch.manual_seed(3)
    model = kind(kind.config_class(**{"pad_token_id": None, "bos_token_id": None, "eos_token_id": None} | fields))
    for key, weight in model.named_parameters():
        is_centred = name.startswith(("gemma", "qwen3_5", "qwen3_next")) and "linear_attn" not in key
        gain = float(weight.ndim == 1 and "norm" in key and not is_centred)
        torch.nn.init.normal_(weight, gain, std=1.5 * weight.size(-1) ** -0.5 if weight.ndim > 1 else 0.1)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model.eval()


def save_byte_tokenizer(folder, **settings):
    """259 tokens, and then the special ones that `settings` add."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    roles = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **roles | settings)
    tokenizer.save_pretrained(folder)
    return tokenizer
