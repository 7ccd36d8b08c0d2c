"""Qwen2 and Qwen2.5: a Llama with biases on the query, key and value projections."""

from dataclasses import replace

from torchtitan.models.architecture import SLIDING, Architecture, Document, read_windows, write_windows
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import DecoderSpec


class Qwen2(DecoderShape):
    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), output_bias=False)


CLASS_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}


def read(document: Document) -> Document:
    window = document.get("sliding_window") if document.get("use_sliding_window") else None
    return read_windows(document, window, lambda index: index >= document["max_window_layers"])


def write(spec: DecoderSpec) -> Document:
    windows = write_windows(spec)
    first = [*windows["layer_types"], SLIDING].index(SLIDING)
    return {**windows, "use_sliding_window": bool(windows["sliding_window"]), "max_window_layers": first}


_SMALL, _LARGE = {"vocab_size": 151_936, "tie_embeddings": True}, {"vocab_size": 152_064}

FAMILY = Family(
    "qwen2",
    flavors={
        "debugmodel": Flavor(256, 8, 16),
        "0.5B": Flavor.of(896, 24, 14, 2, 4864, **_SMALL),
        "1.5B": Flavor.of(1536, 28, 12, 2, 8960, **_SMALL),
        "3B": Flavor.of(2048, 36, 16, 2, 11008, **_SMALL),
        "7B": Flavor.of(3584, 28, 28, 4, 18944, **_LARGE),
        "14B": Flavor.of(5120, 48, 40, 8, 13824, norm_eps=1e-5, **_LARGE),
        "32B": Flavor.of(5120, 64, 40, 8, 27648, norm_eps=1e-5, **_LARGE),
        "72B": Flavor.of(8192, 80, 64, 8, 29568, norm_eps=1e-5, **_LARGE),
    },
    shape_type=Qwen2,
    defaults={"attention_bias": True, "norm_eps": 1e-6, "rope_theta": 1e6},
    huggingface=Architecture(
        "qwen2", "Qwen2ForCausalLM", CLASS_DEFAULTS, read=read, write=write, tokenizer_class="Qwen2Tokenizer"
    ),
)
