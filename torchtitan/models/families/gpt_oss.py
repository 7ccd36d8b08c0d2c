"""gpt-oss: attention sinks, a short window in every other layer, clamped experts, and biases throughout."""

from dataclasses import dataclass, replace

from torchtitan.kernels.options import Activation
from torchtitan.models.architecture import (
    Architecture,
    Document,
    Fused,
    read_windows,
    require_experts,
    write_experts,
    write_windows,
)
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.mlp import MLPSpec, RouterSpec

_THETA, _WINDOW, _LIMIT, _ALPHA = 150_000.0, 128, 7.0, 1.702


def _is_windowed(index: int) -> bool:
    return index % 2 == 0


@dataclass(frozen=True)
class GptOss(DecoderShape):
    swiglu_limit: float = _LIMIT
    swiglu_alpha: float = _ALPHA

    def is_windowed(self, index: int) -> bool:
        return _is_windowed(index)

    def mlp(self, width: int) -> MLPSpec:
        activation = Activation("silu", alpha=self.swiglu_alpha, limit=self.swiglu_limit, up_offset=1.0)
        return MLPSpec(width, activation, bias=True)

    def router(self) -> RouterSpec:
        return replace(super().router(), logit_bias=True)


def _read(document: Document) -> Document:
    require_experts(document, "num_local_experts")
    return read_windows(document, document.get("sliding_window"), _is_windowed)


def _write(spec: DecoderSpec) -> Document:
    windows = write_windows(spec)  # transformers makes a window's mask even if no layer uses it
    return {
        **windows,
        **write_experts(spec, "intermediate_size"),
        "sliding_window": windows["sliding_window"] or _WINDOW,
    }


_FIELDS = {
    "moe_n_experts": "num_local_experts",
    "moe_top_k": "num_experts_per_tok",
    "attention_bias": "attention_bias",
    "swiglu_limit": "swiglu_limit",
    "swiglu_alpha": "swiglu_alpha",
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_HUGGINGFACE = Architecture(
    "gpt_oss",
    "GptOssForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": _WINDOW,
        "rope_theta": _THETA,
        "rope_parameters": _YARN,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": _LIMIT,
        "swiglu_alpha": _ALPHA,
    },
    fields=_FIELDS,
    required=tuple(_FIELDS.values()),
    aliases={"num_experts": "num_local_experts"},
    modules={"moe.router.gate": "mlp.router", "moe.output_bias": "mlp.experts.down_proj_bias"},
    fused=(
        Fused("mlp.experts.gate_up_proj", ("moe.experts.w1", "moe.experts.w3"), interleaved=True, transposed=True),
        Fused("mlp.experts.gate_up_proj_bias", ("moe.experts.w1_bias", "moe.experts.w3_bias"), interleaved=True),
        Fused("mlp.experts.down_proj", ("moe.experts.w2",), transposed=True),
    ),
    read=_read,
    write=_write,
    aux_loss_corrections={0.9: 0.001},  # an even load would add 3.6 to the loss. The other is the class's default.
)
_PUBLISHED = {"head_dim": 64, "vocab_size": 201_088}

FAMILY = Family(
    "gpt_oss",
    flavors={
        "debugmodel": Flavor(256, 4, 8, options={"ffn_hidden_dim": 256, "moe_n_experts": 8}),
        "20B": Flavor.of(2880, 24, 64, 8, 2880, moe_n_experts=32, **_PUBLISHED),
        "120B": Flavor.of(2880, 36, 64, 8, 2880, moe_n_experts=128, **_PUBLISHED),
    },
    shape_type=GptOss,
    defaults={
        "attention_bias": True,
        "attention_sinks": True,
        "sliding_window": _WINDOW,
        "rope_theta": _THETA,
        "rope_scaling": "yarn",
        "rope_factor": 32.0,
        "rope_original_length": 4096,
        "rope_truncate": False,
        "moe_top_k": 4,
    },
    huggingface=_HUGGINGFACE,
)
