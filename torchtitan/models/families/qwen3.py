"""Qwen3's dense models: a Llama with a QK-norm for each head. The flavors are those of PyTorch's torchtitan."""

from torchtitan.models.architecture import Architecture
from torchtitan.models.families import qwen2
from torchtitan.models.family import Family, Flavor

FAMILY = Family(
    "qwen3",
    flavors={
        "debugmodel": Flavor.of(256, 8, 16, 8, 3072, tie_embeddings=True, vocab_size=2048),
        "0.6B": Flavor.of(1024, 28, 16, 8, 3072, tie_embeddings=True),
        "1.7B": Flavor.of(2048, 28, 16, 8, 6144, tie_embeddings=True),
        "4B": Flavor.of(2560, 36, 32, 8, 9728, tie_embeddings=True),
        "8B": Flavor.of(4096, 36, 32, 8, 12288),
        "14B": Flavor.of(5120, 40, 40, 8, 17408),
        "32B": Flavor.of(5120, 64, 64, 8, 25600),
    },
    defaults={"qk_norm": "head", "head_dim": 128, "norm_eps": 1e-6, "rope_theta": 1e6, "vocab_size": 151_936},
    huggingface=Architecture(
        "qwen3",
        "Qwen3ForCausalLM",
        defaults=qwen2.CLASS_DEFAULTS | {"head_dim": 128},
        fields={"attention_bias": "attention_bias"},
        read=qwen2.read,
        write=qwen2.write,
    ),
)
