"""OLMoE: many small experts whose weights are not normalised, and a QK-norm over the whole projection."""

from dataclasses import dataclass, replace

from torchtitan.models.architecture import Architecture, Document, require_experts, write_experts
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import DecoderSpec


@dataclass(frozen=True)
class Olmoe(DecoderShape):
    clip_qkv: float = 0.0

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), clip=self.clip_qkv or None)


def _read(document: Document) -> Document:
    require_experts(document, "num_experts")
    return {}


def _write(spec: DecoderSpec) -> Document:
    first = spec.attentions()[0]
    # Its QK-norm is as wide as the model, so it has no other head size.
    return {**write_experts(spec, "intermediate_size"), "clip_qkv": first.clip, "head_dim": spec.dim // first.n_heads}


FAMILY = Family(
    "olmoe",
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"ffn_hidden_dim": 128, "moe_n_experts": 16, "moe_top_k": 4}),
        "1B-7B": Flavor.of(2048, 16, 16, 16, 1024, vocab_size=50_304, moe_n_experts=64, moe_top_k=8),
    },
    shape_type=Olmoe,
    defaults={"qk_norm": "full", "moe_normalize_weights": False, "moe_z_loss_weight": 0.001},
    huggingface=Architecture(
        "olmoe",
        "OlmoeForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
        fields={
            "attention_bias": "attention_bias",
            "clip_qkv": "clip_qkv",
            "moe_n_experts": "num_experts",
            "moe_top_k": "num_experts_per_tok",
            "moe_normalize_weights": "norm_topk_prob",
        },
        required=("num_experts", "num_experts_per_tok"),
        aliases={"num_local_experts": "num_experts"},
        # Only some of transformers' attention back ends would apply a window.
        fixed={"hidden_act": ("silu", "swish"), "sliding_window": (None,)},
        read=_read,
        write=_write,
    ),
)
