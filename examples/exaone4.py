"""A family of layer specs from outside the package: EXAONE 4. docs/extending.md explains each part.

torchtitan train --job.plugins examples/exaone4.py --model.name exaone4 --model.full_attention_every 2
"""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from torchtitan import (
    Architecture,
    AttentionSpec,
    DecoderShape,
    Flavor,
    LayerSpec,
    read_windows,
    register_family,
    write_windows,
)


@dataclass(frozen=True)
class Exaone4(DecoderShape):
    full_attention_every: Annotated[int, Field(ge=1)] = 4  # this becomes the key model.full_attention_every

    def is_windowed(self, index: int) -> bool:
        return (index + 1) % self.full_attention_every != 0

    def attention(self, index: int) -> AttentionSpec:
        """In a model with windows, the layers that see the whole sequence have no RoPE."""
        attention = super().attention(index)
        return replace(attention, rope=None) if self.sliding_window and not attention.window else attention

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), pre_norm=None, post_norm=self.norm())


register_family(
    "exaone4",
    Exaone4,
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"sliding_window": 64}),
        "32B": Flavor.of(5120, 64, 40, 8, 27392, vocab_size=102_400, sliding_window=4096),
    },
    defaults={"qk_norm": "head", "rope_theta": 1e6},
    huggingface=Architecture(
        "exaone4",
        "Exaone4ForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "sliding_window": 4096, "sliding_window_pattern": 4},
        modules={"attention_post_norm": "post_attention_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
        read=lambda config: read_windows(
            config, config.get("sliding_window"), lambda index: (index + 1) % config["sliding_window_pattern"] != 0
        ),
        write=write_windows,
    ),
)
