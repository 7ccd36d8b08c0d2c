"""Qwen3: a Llama with a QK-norm for each head, dense or sparse. The flavors are those of PyTorch's torchtitan."""

from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import Architecture, Document, read_windows, write_experts
from torchtitan.models.families import qwen2
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import DecoderSpec


def read_dense_layers(document: Document) -> Document:
    layers, listed = range(document["num_hidden_layers"]), document.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(index) is not int for index in listed):
        raise InputError(f"mlp_only_layers = {shown(listed)} should be a list of layers.")
    if type(step := document["decoder_sparse_step"]) is not int or step < 1:
        raise InputError(f"decoder_sparse_step = {shown(step)} should be a whole number above 0.")
    dense = [index for index in layers if index in listed or (index + 1) % step]
    return {"moe_dense_layers": dense} if len(dense) < len(layers) else {"moe_n_experts": 0}


def write_dense_layers(spec: DecoderSpec) -> Document:
    dense = [index for index in range(len(spec.layers)) if index not in spec.routers]
    return {**write_experts(spec, "moe_intermediate_size"), "decoder_sparse_step": 1, "mlp_only_layers": dense}


def _read_sparse(document: Document) -> Document:
    # This class has no `layer_types`: a window is on all its layers.
    window = document.get("sliding_window") if document.get("use_sliding_window") else None
    return {
        "head_dim": document.get("head_dim") or document["hidden_size"] // document["num_attention_heads"],
        **read_windows({"num_hidden_layers": document["num_hidden_layers"]}, window, lambda index: True),
        **read_dense_layers(document),
    }


def _write_sparse(spec: DecoderSpec) -> Document:
    window = spec.attentions()[0].window
    return {**write_dense_layers(spec), "use_sliding_window": bool(window), "sliding_window": window}


_SPARSE = Architecture(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    fields={
        "attention_bias": "attention_bias",
        "moe_n_experts": "num_experts",
        "moe_top_k": "num_experts_per_tok",
        "moe_hidden_dim": "moe_intermediate_size",
        "moe_normalize_weights": "norm_topk_prob",
    },
    required=("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step"),
    aliases={"num_local_experts": "num_experts"},
    read=_read_sparse,
    write=_write_sparse,
)
_EXPERTS = {"moe_n_experts": 128, "moe_top_k": 8, "moe_hidden_dim": 768}

FAMILY = Family(
    "qwen3",
    flavors={
        "debugmodel": Flavor.of(256, 8, 16, 8, 3072, tie_embeddings=True, vocab_size=2048),
        "0.6B": Flavor.of(1024, 28, 16, 8, 3072, tie_embeddings=True),
        "1.7B": Flavor.of(2048, 28, 16, 8, 6144, tie_embeddings=True),
        "4B": Flavor.of(2560, 36, 32, 8, 9728, tie_embeddings=True),
        "8B": Flavor.of(4096, 36, 32, 8, 12288),
        "14B": Flavor.of(5120, 40, 40, 8, 17408),
        "32B": Flavor.of(5120, 64, 64, 8, 25600),
        "debugmodel_moe": Flavor.of(256, 8, 16, 8, 3072, vocab_size=2048, **_EXPERTS | {"moe_n_experts": 64}),
        "30B-A3B": Flavor.of(2048, 48, 32, 4, 6144, **_EXPERTS),
        "235B-A22B": Flavor.of(4096, 94, 64, 4, 12288, rope_theta=5e6, **_EXPERTS | {"moe_hidden_dim": 1536}),
    },
    defaults={"qk_norm": "head", "head_dim": 128, "norm_eps": 1e-6, "rope_theta": 1e6, "vocab_size": 151_936},
    huggingface=Architecture(
        "qwen3",
        "Qwen3ForCausalLM",
        defaults=qwen2.CLASS_DEFAULTS | {"head_dim": 128},
        fields={"attention_bias": "attention_bias"},
        read=qwen2.read,
        write=qwen2.write,
    ),
    more_architectures=(_SPARSE,),
)
