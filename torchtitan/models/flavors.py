"""The named sizes of each family. No torch here, so that a configuration is checked in a moment."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torchtitan.config.schema import Model
from torchtitan.errors import InputError, either, shown
from torchtitan.layout.degrees import divisors, multiples_around
from torchtitan.models.shape import ModelShape


@dataclass(frozen=True)
class Flavor:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int | None = None  # None: as many as there are heads
    ffn_multiplier: float = 1.0
    ffn_multiple_of: int = 256

    def ffn_hidden_dim(self, dim: int) -> int:
        width = int(8 * dim // 3 * self.ffn_multiplier)
        return math.ceil(width / self.ffn_multiple_of) * self.ffn_multiple_of


@dataclass(frozen=True)
class FamilySizes:
    flavors: Mapping[str, Flavor]
    rope_theta: float = 10_000.0
    shape_type: type[ModelShape] = ModelShape  # a subclass counts parameters and FLOPs in its own way
    unused_keys: Collection[str] = ()  # those of `[model]` that mean nothing to this family

    def flavor(self, name: str) -> Flavor | None:
        return {known.lower(): flavor for known, flavor in self.flavors.items()}.get(name.lower())


_LLAMA2 = {
    "debugmodel": Flavor(256, 8, 16),
    "271M": Flavor(1024, 16, 8),
    "1B": Flavor(2048, 18, 16),
    "7B": Flavor(4096, 32, 32),
    "13B": Flavor(5120, 40, 40),
    "26B": Flavor(5120, 80, 40),
    "70B": Flavor(8192, 80, 64, 8, 1.3, 4096),
}
_LLAMA3 = {
    "debugmodel": Flavor(256, 8, 16),
    "8B": Flavor(4096, 32, 32, 8, 1.3, 1024),
    "70B": Flavor(8192, 80, 64, 8, 1.3, 4096),
    "405B": Flavor(16384, 126, 128, 8, 1.2, 4096),
}
LLAMAS = ("llama2", "llama3")
SIZES = {"llama2": FamilySizes(_LLAMA2), "llama3": FamilySizes(_LLAMA3, rope_theta=500_000.0)}


def resolve_shape(model: Model, tokenizer_size: int = 0) -> ModelShape:
    family = model.name.lower()
    if family not in SIZES:
        raise InputError(
            f"model.name = {shown(model.name)} is not a known family. Use {either(SIZES)}, or name the plugin that "
            "registers it in job.plugins."
        )
    sizes = SIZES[family]
    flavor = sizes.flavor(model.flavor)
    if flavor is None:
        raise InputError(f"model.flavor = {shown(model.flavor)} is not a {family}. Use {either(sizes.flavors)}.")
    for name in sizes.unused_keys:
        if (value := getattr(model, name)) != Model.model_fields[name].default:
            raise InputError(f"model.{name} = {shown(value)} means nothing to a {family}. Leave it out.")

    dim = model.dim or flavor.dim
    n_heads = model.n_heads or flavor.n_heads
    n_kv_heads = model.n_kv_heads or flavor.n_kv_heads or n_heads
    if model.head_dim is None and dim % (2 * n_heads):
        heads = f", or {either(divisors(dim // 2))} heads" if dim % 2 == 0 else ""
        raise InputError(
            f"model.n_heads = {n_heads} does not divide model.dim = {dim} into heads of even size, as RoPE needs. "
            f"Use a dim of {either(multiples_around(dim, 2 * n_heads))}{heads}."
        )
    if model.head_dim and model.head_dim % 2:
        raise InputError(f"model.head_dim = {model.head_dim} is odd, but RoPE rotates pairs of channels.")
    if n_heads % n_kv_heads:
        raise InputError(
            f"model.n_kv_heads = {n_kv_heads} does not divide the {n_heads} heads. Use {either(divisors(n_heads))}."
        )
    if model.rope_low_freq_factor >= model.rope_high_freq_factor:
        raise InputError(
            f"model.rope_low_freq_factor = {model.rope_low_freq_factor} should be below "
            f"model.rope_high_freq_factor = {model.rope_high_freq_factor}."
        )
    return sizes.shape_type(
        family=family,
        dim=dim,
        n_layers=model.n_layers or flavor.n_layers,
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_dim=model.head_dim or dim // n_heads,
        ffn_hidden_dim=model.ffn_hidden_dim or flavor.ffn_hidden_dim(dim),
        vocab_size=model.vocab_size or tokenizer_size,
        norm_type=model.norm_type.removeprefix("fused_"),
        norm_eps=model.norm_eps,
        rope_theta=model.rope_theta or sizes.rope_theta,
        rope_scaling=model.rope_scaling or "none",
        tie_embeddings=model.tie_embeddings,
        rope_factor=model.rope_factor,
        rope_low_freq_factor=model.rope_low_freq_factor,
        rope_high_freq_factor=model.rope_high_freq_factor,
        rope_original_length=model.rope_original_length,
    )
