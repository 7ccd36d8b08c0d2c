"""DeepSeek-V3: latent attention, and shared and routed experts after a few dense layers.

The flavors are those of PyTorch's torchtitan.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import Architecture, Document, MTPNames, write_experts
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec, LatentAttentionSpec, RopeSpec, YarnScaling
from torchtitan.models.specs.decoder import EMBEDDING, HEAD, DecoderSpec
from torchtitan.models.specs.params import NormSpec

_LATENT_EPS = 1e-6  # in transformers, whatever `rms_norm_eps` says


@dataclass(frozen=True)
class DeepSeekV3(DecoderShape):
    q_lora_rank: int = 0
    kv_lora_rank: int = 512
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    latent_norm_eps: float = _LATENT_EPS
    rope_mscale: float = 1.0

    def attention(self, index: int) -> AttentionSpec:
        factor = 1.0 if self.rope_scaling == "none" else self.rope_factor
        usual = replace(super().attention(index), query_scale=(1 + 0.1 * self.rope_mscale * math.log(factor)) ** 2)
        return LatentAttentionSpec(
            **vars(usual),
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            latent_norm=NormSpec("rmsnorm", self.latent_norm_eps),
        )

    def rope(self) -> RopeSpec:
        """`rope_mscale` scales whole scores, in place of YaRN's factor on the rotary channels."""
        rope = super().rope()
        if isinstance(rope.scaling, YarnScaling) and self.rope_mscale and not self.rope_attention_factor:
            return replace(rope, scaling=replace(rope.scaling, attention_factor=1.0))
        return rope

    def check(self) -> None:
        if self.n_kv_heads != self.n_heads:
            raise InputError(
                f"model.n_kv_heads = {self.n_kv_heads} does not suit a {self.family}, whose latent gives each of its "
                f"{self.n_heads} heads its own keys and values. Leave it out."
            )
        if self.qk_norm != "none":
            raise InputError(
                f"model.qk_norm = {shown(self.qk_norm)} means nothing to a {self.family}, which normalises its latents "
                "instead. Leave it out."
            )
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim >= self.head_dim:
            raise InputError(
                f"model.qk_rope_head_dim = {self.qk_rope_head_dim} should be even, and below model.head_dim = "
                f"{self.head_dim}, which counts a head's plain and rotary channels."
            )
        super().check()


def read_routing(document: Document) -> Document:
    if type(first := document["first_k_dense_replace"]) is not int:
        raise InputError(f"first_k_dense_replace = {shown(first)} should be a whole number.")
    return {
        "moe_score": "sigmoid",
        "moe_normalize_weights": document.get("norm_topk_prob", False),
        **({"moe_n_experts": 0} if first >= document["num_hidden_layers"] else {}),
    }


def write_routing(spec: DecoderSpec) -> Document:
    first, router = next(iter(spec.routers.items()), (len(spec.layers), None))
    return {
        **write_experts(spec, "moe_intermediate_size"),
        "first_k_dense_replace": first,
        "n_group": router.n_groups if router else 1,
        "topk_group": router.top_groups if router else 1,
    }


def _read(document: Document) -> Document:
    for name in ("qk_nope_head_dim", "qk_rope_head_dim"):
        if type(document[name]) is not int:
            raise InputError(f"{name} = {shown(document[name])} should be a whole number.")
    return {
        "head_dim": document["qk_nope_head_dim"] + document["qk_rope_head_dim"],  # theirs is the rotary channels
        "q_lora_rank": document.get("q_lora_rank", 0),
        **read_routing(document),
    }


def _write(spec: DecoderSpec) -> Document:
    attention = spec.attentions()[0]
    if not isinstance(attention, LatentAttentionSpec):
        return {}
    return {
        **write_routing(spec),
        "head_dim": attention.rope_dim,
        "qk_nope_head_dim": attention.plain_dim,
        "q_lora_rank": attention.q_rank or None,
        "rope_interleave": True,
    }


EXPERT_FIELDS = {
    "moe_n_experts": "n_routed_experts",
    "moe_top_k": "num_experts_per_tok",
    "moe_hidden_dim": "moe_intermediate_size",
    "moe_n_shared_experts": "n_shared_experts",
    "moe_first_dense_layers": "first_k_dense_replace",
    "moe_route_scale": "routed_scaling_factor",
    "moe_n_groups": "n_group",
    "moe_top_groups": "topk_group",
}
ALIASES = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
# DeepSeek's own code reads the last three. transformers always behaves as with these values.
FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}
EXPERT_BIAS = "mlp.gate.e_score_correction_bias"
_FIELDS = {"kv_lora_rank": "kv_lora_rank", "qk_rope_head_dim": "qk_rope_head_dim", "v_head_dim": "v_head_dim"}
_FIELDS |= EXPERT_FIELDS
_DEPTH = "model.layers.{layer}."
MTP = MTPNames(
    "num_nextn_predict_layers",
    _DEPTH,
    modules={
        "embedding_norm": f"{_DEPTH}enorm",
        "hidden_norm": f"{_DEPTH}hnorm",
        "projection": f"{_DEPTH}eh_proj",
        "output_norm": f"{_DEPTH}shared_head.norm",
    },
    copies={EMBEDDING: f"{_DEPTH}embed_tokens.weight", HEAD: f"{_DEPTH}shared_head.head.weight"},
)
_HUGGINGFACE = Architecture(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    defaults={
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "num_nextn_predict_layers": 1,
    },
    fields=_FIELDS | {"attention_bias": "attention_bias", "moe_normalize_weights": "norm_topk_prob"},
    required=(*_FIELDS.values(), "qk_nope_head_dim"),
    aliases=ALIASES,
    fixed=FIXED,
    modules={
        "attention.wq_a": "self_attn.q_a_proj",
        "attention.q_norm": "self_attn.q_a_layernorm",
        "attention.wq_b": "self_attn.q_b_proj",
        "attention.wkv_a": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.wkv_b": "self_attn.kv_b_proj",
    },
    read=_read,
    write=_write,
    expert_bias=EXPERT_BIAS,
    has_shared_experts=True,
    implied={"moe_score": "sigmoid", "latent_norm_eps": _LATENT_EPS},
    original_code="modeling_deepseek.DeepseekV3",
    mtp=MTP,
)


def _flavor(dim: int, n_layers: int, n_heads: int, ffn_hidden_dim: int, vocab_size: int, **options: Any) -> Flavor:
    return Flavor(
        dim, n_layers, n_heads, options={"ffn_hidden_dim": ffn_hidden_dim, "vocab_size": vocab_size} | options
    )


def _experts(count: int, top_k: int, width: int, shared: int, **options: Any) -> dict[str, Any]:
    sizes = {"n_experts": count, "top_k": top_k, "hidden_dim": width, "n_shared_experts": shared}
    return {f"moe_{name}": value for name, value in (sizes | options).items()}


_DEBUG = _flavor(256, 6, 16, 1024, 2048, rope_mscale=0.7, **_experts(8, 3, 256, 2))
_OF_236B = _experts(160, 6, 1536, 2, route_scale=16.0, n_groups=8, top_groups=3)
_SIGMOID = {"score": "sigmoid", "normalize_weights": True, "route_scale": 2.5}
_OF_671B = _experts(256, 8, 2048, 1, n_groups=8, top_groups=4, first_dense_layers=3, **_SIGMOID)

FAMILY = Family(
    "deepseek_v3",
    flavors={
        "debugmodel": _DEBUG,
        "debugmodel_flex_attn": _DEBUG,
        "16B": _flavor(2048, 27, 16, 10944, 102_400, rope_mscale=0.7, **_experts(64, 6, 1408, 2)),
        "236B": _flavor(5120, 60, 128, 12288, 102_400, q_lora_rank=1536, **_OF_236B),
        "671B": _flavor(7168, 61, 128, 18432, 129_280, q_lora_rank=1536, **_OF_671B),
    },
    shape_type=DeepSeekV3,
    defaults={
        "head_dim": 192,
        "rope_factor": 40.0,
        "rope_original_length": 4096,
        "moe_first_dense_layers": 1,
        "moe_normalize_weights": False,
        "moe_aux_loss_weight": 1e-4,
        "moe_bias_update_rate": 1e-3,
    },
    huggingface=_HUGGINGFACE,
)
