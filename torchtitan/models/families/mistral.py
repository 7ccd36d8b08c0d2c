"""Mistral: a Llama whose layers may all have a sliding window."""

from torchtitan.models.architecture import Architecture, read_windows
from torchtitan.models.family import Family, Flavor

_LATER = {"rope_theta": 1e6, "sliding_window": 0}

FAMILY = Family(
    "mistral",
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"sliding_window": 64}),
        "7B": Flavor.of(4096, 32, 32, 8, 14336, vocab_size=32_000),
        "7B-v0.3": Flavor.of(4096, 32, 32, 8, 14336, vocab_size=32_768, **_LATER),
        "12B": Flavor.of(5120, 40, 32, 8, 14336, vocab_size=131_072, head_dim=128, **_LATER),
        "24B": Flavor.of(5120, 40, 32, 8, 32768, vocab_size=131_072, head_dim=128, rope_theta=1e8, sliding_window=0),
        "123B": Flavor.of(12288, 88, 96, 8, 28672, vocab_size=32_768, **_LATER),
    },
    defaults={"sliding_window": 4096},
    huggingface=Architecture(
        "mistral",
        "MistralForCausalLM",
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        read=lambda document: read_windows(document, document.get("sliding_window"), lambda index: True),
        write=lambda spec: {"sliding_window": spec.attentions()[0].window},
    ),
)
