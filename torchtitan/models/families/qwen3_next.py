"""Qwen3-Next: a sparse Qwen3.5 that may have dense layers. Its files join Gated DeltaNet's projections by head."""

from dataclasses import replace

from torchtitan.models.architecture import Document, Fused, write_linear_layers
from torchtitan.models.families import qwen3, qwen3_5
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import DecoderSpec


def _read(document: Document) -> Document:
    return {**qwen3_5.read_layers(document), **qwen3.read_dense_layers(document)}


def _write(spec: DecoderSpec) -> Document:
    return {**write_linear_layers(spec), **qwen3.write_dense_layers(spec), **qwen3_5.write_shared_expert(spec)}


_SPARSE = qwen3_5.SPARSE
_HUGGINGFACE = replace(
    _SPARSE,
    model_type="qwen3_next",
    class_name="Qwen3NextForCausalLM",
    defaults={
        **_SPARSE.defaults,
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    },
    fields={**_SPARSE.fields, "moe_normalize_weights": "norm_topk_prob"},
    required=(*_SPARSE.required, "norm_topk_prob", "decoder_sparse_step"),
    fixed={"hidden_act": ("silu", "swish"), "use_sliding_window": (False,), "attn_output_gate": (True,)},
    fused=(
        *qwen3_5.FUSED,
        Fused("linear_attn.in_proj_qkvz", qwen3_5.linear_parts("wq", "wk", "wv", "wz"), per="n_key_heads"),
        Fused("linear_attn.in_proj_ba", qwen3_5.linear_parts("wb", "wa"), per="n_key_heads"),
    ),
    read=_read,
    write=_write,
    tokenizer_class=None,
    multimodal=None,
)
_OF_80B = {"linear_value_heads": 32, "moe_n_experts": 512, "moe_top_k": 10, "moe_hidden_dim": 512}

FAMILY = Family(
    "qwen3_next",
    flavors={
        "debugmodel": Flavor(256, 8, 8, options=qwen3_5.DEBUG_EXPERTS),
        "80B-A3B": Flavor.of(2048, 48, 16, 2, 5120, vocab_size=151_936, **qwen3_5.HEADS | _OF_80B),
    },
    shape_type=qwen3_5.QwenHybrid,
    defaults=qwen3_5.DEFAULTS,
    unused_keys=("norm_type",),
    huggingface=_HUGGINGFACE,
)
