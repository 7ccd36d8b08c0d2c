"""OLMo 3: an OLMo 2 with a sliding window in three of four layers. Only the others scale their RoPE."""

from dataclasses import dataclass, replace

from torchtitan.models.architecture import Architecture, Document, read_windows, write_windows
from torchtitan.models.families import olmo2
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec, RopeSpec
from torchtitan.models.specs.decoder import DecoderSpec

_THETA, _WINDOW = 500_000.0, 4096


def _is_windowed(index: int) -> bool:
    return (index + 1) % 4 != 0


@dataclass(frozen=True)
class Olmo3(olmo2.Olmo2):
    rope_local_theta: float | None = None

    def is_windowed(self, index: int) -> bool:
        return _is_windowed(index)

    def attention(self, index: int) -> AttentionSpec:
        attention = super().attention(index)
        local = RopeSpec(self.rope_local_theta or self.rope_theta, fraction=self.rope_fraction)
        return replace(attention, rope=local) if attention.window else attention

    def notes(self) -> list[str]:
        notes, windows = super().notes(), [attention.window for attention in self.spec.attentions()]
        if self.rope_local_theta and not any(windows):
            notes.append("model.rope_local_theta: no effect, since no layer has a window.")
        if self.rope_scaling != "none" and all(windows):
            notes.append("model.rope_scaling: no effect, since it applies only to layers without a window.")
        return notes


def _write(spec: DecoderSpec) -> Document:
    windows = write_windows(spec)  # transformers makes a window's mask even if no layer uses it
    return {**windows, "sliding_window": windows["sliding_window"] or _WINDOW}


_PUBLISHED = {"vocab_size": 100_278, "rope_scaling": "yarn"}

FAMILY = Family(
    "olmo3",
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"sliding_window": 64}),
        "7B": Flavor.of(4096, 32, 32, 32, 11008, **_PUBLISHED),
        "32B": Flavor.of(5120, 64, 40, 8, 27648, **_PUBLISHED),
    },
    shape_type=Olmo3,
    defaults={"qk_norm": "full", "norm_eps": 1e-6, "rope_theta": _THETA, "sliding_window": _WINDOW},
    huggingface=Architecture(
        "olmo3",
        "Olmo3ForCausalLM",
        defaults={
            "rms_norm_eps": 1e-5,
            "sliding_window": _WINDOW,
            "rope_theta": _THETA,
            "rope_local_base_freq": _THETA,  # a flat `rope_theta` does not reach the windowed layers
        },
        fields={"attention_bias": "attention_bias"},
        modules=olmo2.MODULES,
        read=lambda document: read_windows(document, document.get("sliding_window"), _is_windowed),
        write=_write,
        rope_by_layer_type=True,
    ),
)
