"""GLM-4.5: DeepSeek-V3's experts on grouped attention, which rotates half of each head and has no output bias."""

from dataclasses import replace

from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import Architecture, Document
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import deepseek_v3
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import DecoderSpec


class Glm4Moe(DecoderShape):
    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), output_bias=False)


def _read(document: Document) -> Document:
    if type(has_norm := document.get("use_qk_norm", False)) is not bool:
        raise InputError(f"use_qk_norm = {shown(has_norm)} should be true or false.")
    return {
        "head_dim": document.get("head_dim") or document["hidden_size"] // document["num_attention_heads"],
        "qk_norm": "head" if has_norm else "none",
        **deepseek_v3.read_routing(document),
    }


def _write(spec: DecoderSpec) -> Document:
    attentions = spec.attentions()
    return {
        "moe_intermediate_size": 1,  # which the class wants even if no layer is sparse
        **deepseek_v3.write_routing(spec),
        "attention_bias": any(attention.qkv_bias for attention in attentions),
        "use_qk_norm": any(attention.qk_norm for attention in attentions),
    }


_HUGGINGFACE = Architecture(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 1,
    },
    fields=deepseek_v3.EXPERT_FIELDS | {"attention_bias": "attention_bias", "moe_normalize_weights": "norm_topk_prob"},
    required=tuple(deepseek_v3.EXPERT_FIELDS.values()),
    aliases=deepseek_v3.ALIASES,
    fixed=deepseek_v3.FIXED,
    read=_read,
    write=_write,
    expert_bias=deepseek_v3.EXPERT_BIAS,
    has_shared_experts=True,
    implied={"moe_score": "sigmoid"},
    mtp=deepseek_v3.MTP,
)
_PUBLISHED = {"head_dim": 128, "vocab_size": 151_552, "moe_top_k": 8}
_OF_355B = {"moe_hidden_dim": 1536, "moe_first_dense_layers": 3, "moe_route_scale": 2.5, "qk_norm": "head"}

FAMILY = Family(
    "glm4_moe",
    flavors={
        "debugmodel": Flavor(256, 6, 8, options={"moe_n_experts": 8, "moe_hidden_dim": 128}),
        "106B-A12B": Flavor.of(4096, 46, 96, 8, 10944, moe_n_experts=128, moe_hidden_dim=1408, **_PUBLISHED),
        "355B-A32B": Flavor.of(5120, 92, 96, 8, 12288, moe_n_experts=160, **_OF_355B, **_PUBLISHED),
    },
    shape_type=Glm4Moe,
    defaults={
        "attention_bias": True,
        "rope_fraction": 0.5,
        "rope_theta": 1e6,
        "moe_score": "sigmoid",
        "moe_n_shared_experts": 1,
        "moe_first_dense_layers": 1,
        "moe_aux_loss_weight": 1e-4,
        "moe_bias_update_rate": 1e-3,
    },
    huggingface=_HUGGINGFACE,
)
