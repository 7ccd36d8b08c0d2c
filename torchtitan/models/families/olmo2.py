"""OLMo 2: a norm after each branch in place of one before it, and a QK-norm over the whole projection."""

from dataclasses import replace

from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.decoder import LayerSpec


class Olmo2(DecoderShape):
    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), pre_norm=None, post_norm=self.norm())


MODULES = {"attention_post_norm": "post_attention_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}

FAMILY = Family(
    "olmo2",
    flavors={
        "debugmodel": Flavor(256, 8, 16),
        "1B": Flavor.of(2048, 16, 16, 16, 8192, vocab_size=100_352),
        "7B": Flavor.of(4096, 32, 32, 32, 11008, vocab_size=100_352),
        "13B": Flavor.of(5120, 40, 40, 40, 13824, vocab_size=100_352),
        "32B": Flavor.of(5120, 64, 40, 8, 27648, vocab_size=100_352),
    },
    shape_type=Olmo2,
    defaults={"qk_norm": "full", "norm_eps": 1e-6, "rope_theta": 500_000.0},
    huggingface=Architecture(
        "olmo2",
        "Olmo2ForCausalLM",
        defaults={"rms_norm_eps": 1e-5},
        fields={"attention_bias": "attention_bias"},
        modules=MODULES,
    ),
)
