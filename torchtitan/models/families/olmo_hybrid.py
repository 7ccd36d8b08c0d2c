"""OLMo Hybrid: three layers of Gated DeltaNet with norms before their branches, to one of OLMo 2's without RoPE."""

from dataclasses import dataclass, replace

from torchtitan.errors import InputError
from torchtitan.models.architecture import (
    FULL,
    LINEAR,
    LINEAR_FIELDS,
    Architecture,
    Document,
    Fused,
    read_linear_layers,
    write_linear_layers,
)
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import olmo2
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import DecoderSpec, LayerSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec

_INTERVAL = 4
_OUTPUT_EPS = 1e-5  # of Gated DeltaNet's norm, whatever the others have


def _is_linear(index: int, n_layers: int) -> bool:
    """A model that is shorter than the pattern still ends in attention."""
    return (index + 1) % min(_INTERVAL, n_layers) != 0


@dataclass(frozen=True)
class OlmoHybrid(DecoderShape):
    nope_layers: tuple[int, ...] | None = None

    def is_usually_linear(self, index: int) -> bool:
        return _is_linear(index, self.n_layers)

    def layer(self, index: int) -> LayerSpec:
        layer = super().layer(index)
        return layer if self.is_linear(index) else replace(layer, pre_norm=None, post_norm=self.norm())

    def linear_attention(self) -> GatedDeltaSpec:
        return replace(super().linear_attention(), norm_eps=_OUTPUT_EPS)

    def attention(self, index: int) -> AttentionSpec:
        attention = super().attention(index)
        return replace(attention, rope=None) if self.nope_layers is None or index in self.nope_layers else attention

    def check(self) -> None:
        super().check()
        self.check_layers("nope_layers")

    def notes(self) -> list[str]:
        is_set = (
            self.rope_scaling != "none" or self.rope_fraction < 1 or self.rope_theta != FAMILY.defaults["rope_theta"]
        )
        idle = "the keys of RoPE: no effect, since no layer has it. Set model.nope_layers = [] to give it to attention."
        return super().notes() + ([idle] if is_set and not _has_rope(self.spec) else [])


def _has_rope(spec: DecoderSpec) -> bool:
    return any(layer.attention.position_embedding for layer in spec.layers)


def _read(document: Document) -> Document:
    count, heads = document["num_hidden_layers"], document["num_attention_heads"]
    layers = read_linear_layers(document, lambda index: _is_linear(index, count))
    if len(layers["linear_attention_layers"]) in (0, count):
        raise InputError(f"layer_types should have both {LINEAR} and {FULL}.")
    key_heads = document.get("linear_num_key_heads", heads)
    key_dim = document.get("linear_key_head_dim", 3 * document["hidden_size"] // (4 * key_heads))
    rope = {**document, **(document.get("rope_scaling") or document.get("rope_parameters") or {})}
    return {
        **layers,
        "linear_value_heads": document.get("linear_num_value_heads", heads),
        "linear_key_dim": key_dim,
        "linear_value_dim": document.get("linear_value_head_dim", 2 * key_dim),
        **({"rope_theta": FAMILY.defaults["rope_theta"]} if rope.get("rope_theta") is None else {"nope_layers": []}),
    }


def _write(spec: DecoderSpec) -> Document:
    none = {"rope_theta": None, "rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": None}}
    return {**write_linear_layers(spec), **({} if _has_rope(spec) else none)}


_CONVOLUTIONS = {f"linear_attention.conv_{name}": f"linear_attn.{name}_conv1d" for name in "qkv"}
_HUGGINGFACE = Architecture(
    "olmo_hybrid",
    "OlmoHybridForCausalLM",
    # Only a `rope_theta` that is null turns RoPE off.
    defaults={"rope_theta": 10_000.0, "linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True},
    fields={
        "attention_bias": "attention_bias",
        "linear_negative_eigenvalues": "linear_allow_neg_eigval",
        **LINEAR_FIELDS,
    },
    required=("linear_conv_kernel_dim", "linear_allow_neg_eigval"),
    fixed={"hidden_act": ("silu", "swish"), "linear_use_gate": (True,)},
    modules={
        **olmo2.MODULES,
        **_CONVOLUTIONS,
        **{f"linear_attention.w{name}": f"linear_attn.{name}_proj" for name in "qkvabo"},
        "linear_attention.wz": "linear_attn.g_proj",
        "linear_attention.norm": "linear_attn.o_norm",
    },
    alternatives=(
        Fused("linear_attn.conv1d", tuple(_CONVOLUTIONS)),
        Fused("attention_layer_norm", ("attention_norm",)),
        Fused("feedforward_layer_norm", ("ffn_norm",)),
        # transformers renames every `post_attention_layernorm` as it saves, also where it follows attention.
        Fused("feedforward_layer_norm", ("attention_post_norm",)),
    ),
    # It also saves the convolution in three equal pieces, whatever the widths of the queries, keys and values.
    pieces={"linear_attn.conv1d.weight": tuple(f"{name}.weight" for name in _CONVOLUTIONS.values())},
    read=_read,
    write=_write,
)

FAMILY = Family(
    "olmo_hybrid",
    flavors={
        "debugmodel": Flavor(256, 8, 8),
        "7B": Flavor.of(3840, 32, 30, 30, 11008, linear_key_dim=96, linear_value_dim=192, vocab_size=100_352),
    },
    shape_type=OlmoHybrid,
    defaults={"qk_norm": "full", "norm_eps": 1e-6, "rope_theta": 500_000.0, "linear_negative_eigenvalues": True},
    huggingface=_HUGGINGFACE,
)
