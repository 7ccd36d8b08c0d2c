"""SmolLM3: a Llama in which every fourth layer has no RoPE. A sliding window applies to those layers."""

from dataclasses import dataclass, replace

from torchtitan.errors import InputError, shown
from torchtitan.models.architecture import Architecture, Document, read_windows, write_windows
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import DecoderSpec

_INTERVAL = 4


@dataclass(frozen=True)
class SmolLM3(DecoderShape):
    nope_layers: tuple[int, ...] | None = None

    def is_nope(self, index: int) -> bool:
        return (index + 1) % _INTERVAL == 0 if self.nope_layers is None else index in self.nope_layers

    def is_windowed(self, index: int) -> bool:
        return self.is_nope(index)

    def attention(self, index: int) -> AttentionSpec:
        attention = super().attention(index)
        return replace(attention, rope=None) if self.is_nope(index) else attention

    def check(self) -> None:
        super().check()
        self.check_layers("nope_layers")


def _read(document: Document) -> Document:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    layers = range(document["num_hidden_layers"])
    has_rope = document.get("no_rope_layers") or [(index + 1) % document["no_rope_layer_interval"] for index in layers]
    if not isinstance(has_rope, list) or len(has_rope) < len(layers):
        raise InputError(f"no_rope_layers = {shown(has_rope)} should have a 0 or a 1 for each layer.")
    is_on = document.get("use_sliding_window")
    windows = read_windows(document, document.get("sliding_window"), lambda index: bool(is_on) and not has_rope[index])
    return {**windows, "nope_layers": [index for index in layers if not has_rope[index]]}


def _write(spec: DecoderSpec) -> Document:
    windows, has_rope = write_windows(spec), [int(each.rope is not None) for each in spec.attentions()]
    return {**windows, "use_sliding_window": bool(windows["sliding_window"]), "no_rope_layers": has_rope}


FAMILY = Family(
    "smollm3",
    flavors={
        "debugmodel": Flavor(256, 8, 16),
        "3B": Flavor.of(2048, 36, 16, 4, 11008, vocab_size=128_256, rope_theta=5e6),
    },
    shape_type=SmolLM3,
    defaults={"norm_eps": 1e-6, "rope_theta": 2e6, "tie_embeddings": True},
    huggingface=Architecture(
        "smollm3",
        "SmolLM3ForCausalLM",
        defaults={
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "no_rope_layer_interval": _INTERVAL,
        },
        fields={"attention_bias": "attention_bias"},
        fixed={"hidden_act": ("silu", "swish"), "mlp_bias": (False,)},
        read=_read,
        write=_write,
    ),
)
