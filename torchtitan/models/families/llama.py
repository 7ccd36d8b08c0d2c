"""Llama 2 and Llama 3, which differ only in their sizes. `DecoderShape` describes a Llama as it stands."""

from torchtitan.models.architecture import Architecture
from torchtitan.models.family import Family, Flavor

_HUGGINGFACE = Architecture(
    "llama",
    "LlamaForCausalLM",
    fields={"attention_bias": "attention_bias"},
    fixed={"hidden_act": ("silu", "swish"), "mlp_bias": (False,)},
    heads_divide_width=True,
)

LLAMA2 = Family(
    "llama2",
    flavors={
        "debugmodel": Flavor(256, 8, 16),
        "271M": Flavor(1024, 16, 8),
        "1B": Flavor(2048, 18, 16),
        "7B": Flavor(4096, 32, 32),
        "13B": Flavor(5120, 40, 40),
        "26B": Flavor(5120, 80, 40),
        "70B": Flavor(8192, 80, 64, 8, 1.3, 4096),
    },
    huggingface=_HUGGINGFACE,
)
LLAMA3 = Family(
    "llama3",
    flavors={
        "debugmodel": Flavor(256, 8, 16),
        "8B": Flavor(4096, 32, 32, 8, 1.3, 1024),
        "70B": Flavor(8192, 80, 64, 8, 1.3, 4096),
        "405B": Flavor(16384, 126, 128, 8, 1.2, 4096),
    },
    defaults={"rope_theta": 500_000.0},
    huggingface=_HUGGINGFACE,
)
