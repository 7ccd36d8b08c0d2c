"""Gemma 3's text models: five windowed layers to each full one, norms around each branch, and a GELU gate."""

from dataclasses import dataclass, replace

from torchtitan.models.architecture import Architecture, Document, Multimodal, read_windows, write_windows
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec, RopeSpec
from torchtitan.models.specs.decoder import DecoderSpec, LayerSpec
from torchtitan.models.specs.mlp import MLPSpec
from torchtitan.models.specs.params import NormSpec

_PATTERN = 6


@dataclass(frozen=True)
class Gemma3(DecoderShape):
    rope_local_theta: float = 10_000.0
    query_pre_attn_scalar: int | None = None
    logit_softcap: float = 0.0

    def decoder(self) -> DecoderSpec:
        return replace(super().decoder(), embedding_scale=self.dim**0.5, logit_softcap=self.logit_softcap or None)

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), post_norm=self.norm())

    def mlp(self, width: int) -> MLPSpec:
        return MLPSpec(width, "gelu_tanh")

    def norm(self) -> NormSpec:
        return NormSpec("rmsnorm", self.norm_eps, zero_centered=True)

    def is_windowed(self, index: int) -> bool:
        return (index + 1) % _PATTERN != 0

    def attention(self, index: int) -> AttentionSpec:
        attention, scale = super().attention(index), self.head_dim / (self.query_pre_attn_scalar or self.head_dim)
        rope = RopeSpec(self.rope_local_theta, fraction=self.rope_fraction) if attention.window else attention.rope
        return replace(attention, rope=rope, query_scale=scale**0.5)


def _read(document: Document) -> Document:
    pattern = document["sliding_window_pattern"]
    windows = read_windows(document, document.get("sliding_window"), lambda index: (index + 1) % pattern != 0)
    return {**windows, "logit_softcap": document.get("final_logit_softcapping", 0.0)}


def _write(spec: DecoderSpec) -> Document:
    windows, first = write_windows(spec), spec.attentions()[0]
    return {
        **windows,
        "sliding_window": windows["sliding_window"] or 4096,  # transformers makes this mask even if no layer uses it
        "query_pre_attn_scalar": round(first.head_dim / first.query_scale**2),
        "final_logit_softcapping": spec.logit_softcap,
    }


_SMALL = {"vocab_size": 262_144, "head_dim": 256, "sliding_window": 512}
_LARGE = {"vocab_size": 262_208, "sliding_window": 1024, "rope_scaling": "linear", "rope_factor": 8.0}

FAMILY = Family(
    "gemma3",
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"sliding_window": 64}),
        "270M": Flavor.of(640, 18, 4, 1, 2048, **_SMALL),
        "1B": Flavor.of(1152, 26, 4, 1, 6912, **_SMALL),
        "4B": Flavor.of(2560, 34, 8, 4, 10240, head_dim=256, **_LARGE),
        "12B": Flavor.of(3840, 48, 16, 8, 15360, head_dim=256, **_LARGE),
        "27B": Flavor.of(5376, 62, 32, 16, 21504, head_dim=128, query_pre_attn_scalar=168, **_LARGE),
    },
    shape_type=Gemma3,
    defaults={"qk_norm": "head", "norm_eps": 1e-6, "rope_theta": 1e6, "tie_embeddings": True},
    unused_keys=("norm_type",),
    # transformers stores `attn_logit_softcapping` and never applies it, so it does not change the function.
    huggingface=Architecture(
        "gemma3_text",
        "Gemma3ForCausalLM",
        defaults={
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "tie_word_embeddings": True,
            "rope_theta": 1e6,
            "rope_local_base_freq": 10_000.0,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": _PATTERN,
        },
        fields={"attention_bias": "attention_bias", "query_pre_attn_scalar": "query_pre_attn_scalar"},
        fixed={"hidden_activation": ("gelu_pytorch_tanh",), "use_bidirectional_attention": (False,)},
        modules={
            "attention_post_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
        read=_read,
        write=_write,
        heads_divide_width=True,
        rope_by_layer_type=True,
        multimodal=Multimodal(
            "gemma3",
            "Gemma3ForConditionalGeneration",
            other_modules=("vision_tower", "multi_modal_projector"),
            unheeded=("final_logit_softcapping",),
        ),
    ),
)
