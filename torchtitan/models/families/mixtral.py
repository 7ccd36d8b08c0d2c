"""Mixtral: a Mistral whose every MLP is a mixture of experts."""

from torchtitan.models.architecture import Architecture, Document, read_windows, require_experts, write_experts
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import DecoderSpec


def _read(document: Document) -> Document:
    require_experts(document, "num_local_experts")
    return read_windows(document, document.get("sliding_window"), lambda index: True)


def _write(spec: DecoderSpec) -> Document:
    return {**write_experts(spec, "intermediate_size"), "sliding_window": spec.attentions()[0].window}


FAMILY = Family(
    "mixtral",
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"ffn_hidden_dim": 256}),
        "8x7B": Flavor.of(4096, 32, 32, 8, 14336, vocab_size=32_000),
        "8x22B": Flavor.of(6144, 56, 48, 8, 16384, vocab_size=32_000),
    },
    defaults={"rope_theta": 1e6, "moe_n_experts": 8, "moe_top_k": 2},
    huggingface=Architecture(
        "mixtral",
        "MixtralForCausalLM",
        defaults={
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        fields={"moe_n_experts": "num_local_experts", "moe_top_k": "num_experts_per_tok"},
        required=("num_local_experts", "num_experts_per_tok"),
        aliases={"num_experts": "num_local_experts"},
        fixed={"hidden_act": ("silu", "swish"), "router_jitter_noise": (0.0,)},
        modules={
            "moe.router.gate": "block_sparse_moe.gate",
            **{f"moe.experts.{name}": f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w2", "w3")},
        },
        read=_read,
        write=_write,
    ),
)
