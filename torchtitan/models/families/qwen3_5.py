"""Qwen3.5's text models: Gated DeltaNet in three of four layers and gated attention in the others, dense or sparse."""

from dataclasses import replace

from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import (
    LINEAR_FIELDS,
    Architecture,
    Document,
    Fused,
    MTPNames,
    Multimodal,
    read_linear_layers,
    require_experts,
    write_experts,
    write_linear_layers,
)
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mlp import MoESpec
from torchtitan.models.specs.params import NormSpec

_INTERVAL = 4


class QwenHybrid(DecoderShape):
    def is_usually_linear(self, index: int) -> bool:
        return (index + 1) % _INTERVAL != 0

    def linear_attention(self) -> GatedDeltaSpec:
        return replace(super().linear_attention(), init="qwen")

    def norm(self) -> NormSpec:
        return NormSpec("rmsnorm", self.norm_eps, zero_centered=True)


def read_layers(document: Document) -> Document:
    if type(interval := document["full_attention_interval"]) is not int or interval < 1:
        raise InputError(f"full_attention_interval = {shown(interval)} should be a whole number above 0.")
    return read_linear_layers(document, lambda index: (index + 1) % interval != 0)


def write_shared_expert(spec: DecoderSpec) -> Document:
    shared = (layer.mlp.shared for layer in spec.layers if isinstance(layer.mlp, MoESpec))
    return {"shared_expert_intermediate_size": first.hidden_dim if (first := next(shared, None)) else 1}


def _read_sparse(document: Document) -> Document:
    require_experts(document, "num_experts")
    return read_layers(document)


def _write_sparse(spec: DecoderSpec) -> Document:
    return {**write_linear_layers(spec), **write_experts(spec, "moe_intermediate_size"), **write_shared_expert(spec)}


def linear_parts(*names: str) -> tuple[str, ...]:
    return tuple(f"linear_attention.{name}" for name in names)


FUSED = (
    Fused("self_attn.q_proj", ("attention.wq", "attention.wg"), per="n_heads"),
    Fused("linear_attn.conv1d", linear_parts("conv_q", "conv_k", "conv_v")),
)
_DENSE = Architecture(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": _INTERVAL,
        "mtp_num_hidden_layers": 1,  # Qwen3-Next has the tensors without the field
        **dict(zip(LINEAR_FIELDS.values(), (16, 32, 128, 128, 4), strict=True)),
    },
    fields={"attention_bias": "attention_bias", **LINEAR_FIELDS},
    required=tuple(LINEAR_FIELDS.values()),
    # Other programs read all but the first. transformers always behaves as with these values.
    fixed={
        "hidden_act": ("silu", "swish"),
        "attn_output_gate": (True,),
        "output_gate_type": ("swish", "silu"),
        "mtp_use_dedicated_embeddings": (False,),
    },
    modules={
        **{f"linear_attention.w{name}": f"linear_attn.in_proj_{name}" for name in "zab"},
        "linear_attention.norm": "linear_attn.norm",
        "linear_attention.wo": "linear_attn.out_proj",
        "moe.shared_experts.w1": "mlp.shared_expert.gate_proj",
        "moe.shared_experts.w2": "mlp.shared_expert.down_proj",
        "moe.shared_experts.w3": "mlp.shared_expert.up_proj",
    },
    fused=(*FUSED, Fused("linear_attn.in_proj_qkv", linear_parts("wq", "wk", "wv"))),
    read=read_layers,
    write=write_linear_layers,
    multimodal=Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration", ("visual",)),
    mtp=MTPNames(
        "mtp_num_hidden_layers",
        "mtp.layers.{depth}.",
        modules={
            "embedding_norm": "mtp.pre_fc_norm_embedding",
            "hidden_norm": "mtp.pre_fc_norm_hidden",
            "projection": "mtp.fc",
            "output_norm": "mtp.norm",
        },
        max_depth=1,
    ),
)
_EXPERT_FIELDS = {
    "moe_n_experts": "num_experts",
    "moe_top_k": "num_experts_per_tok",
    "moe_hidden_dim": "moe_intermediate_size",
    "moe_shared_hidden_dim": "shared_expert_intermediate_size",
}
SPARSE = replace(
    _DENSE,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    defaults={
        **_DENSE.defaults,
        **dict(zip(_EXPERT_FIELDS.values(), (256, 8, 512, 512), strict=True)),
        "num_key_value_heads": 2,
        "intermediate_size": 512,  # which no layer uses
    },
    fields={**_DENSE.fields, **_EXPERT_FIELDS},
    required=(*_DENSE.required, *_EXPERT_FIELDS.values()),
    fixed={**_DENSE.fixed, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    read=_read_sparse,
    write=_write_sparse,
    tokenizer_class="Qwen3_5Tokenizer",
    implied={"moe_n_shared_experts": 1, "moe_shared_expert_gate": True},
    multimodal=Multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", ("visual",)),
)
DEFAULTS = {
    "qk_norm": "head",
    "attention_gate": True,
    "rope_fraction": 0.25,
    "rope_theta": 1e7,
    "norm_eps": 1e-6,
    **SPARSE.implied,
}
HEADS = {"head_dim": 256, "linear_key_heads": 16, "linear_key_dim": 128}
DEBUG_EXPERTS = {"ffn_hidden_dim": 128, "moe_n_experts": 8, "moe_top_k": 2}


def _flavor(dim: int, n_layers: int, heads: tuple[int, int, int], width: int, **options: int) -> Flavor:
    """`heads` are those of attention's queries and keys, and of Gated DeltaNet's values."""
    return Flavor.of(
        dim, n_layers, *heads[:2], width, linear_value_heads=heads[2], vocab_size=248_320, **HEADS | options
    )


FAMILY = Family(
    "qwen3_5",
    flavors={
        "debugmodel": Flavor(256, 8, 8),
        "0.8B": _flavor(1024, 24, (8, 2, 16), 3584, tie_embeddings=True),
        "2B": _flavor(2048, 24, (8, 2, 16), 6144, tie_embeddings=True),
        "4B": _flavor(2560, 32, (16, 4, 32), 9216, tie_embeddings=True),
        "9B": _flavor(4096, 32, (16, 4, 32), 12288),
        "27B": _flavor(5120, 64, (24, 4, 48), 17408),
        "debugmodel_moe": Flavor(256, 8, 8, options=DEBUG_EXPERTS),
        "35B-A3B": _flavor(2048, 40, (16, 2, 32), 512, moe_n_experts=256, moe_top_k=8),
        "122B-A10B": _flavor(3072, 48, (32, 2, 64), 1024, moe_n_experts=256, moe_top_k=8),
        "397B-A17B": _flavor(4096, 60, (32, 2, 64), 1024, moe_n_experts=512, moe_top_k=10),
    },
    shape_type=QwenHybrid,
    defaults=DEFAULTS,
    unused_keys=("norm_type",),
    huggingface=_DENSE,
    more_architectures=(SPARSE,),
)
