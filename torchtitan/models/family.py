"""What a model family is: its flavors, its options, and how it is built. This file imports no torch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.description import ModelDescription, describe_decoder
from torchtitan.models.shape import JOB_FIELDS, ModelShape


@dataclass(frozen=True)
class Flavor:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int | None = None  # None: as many as there are heads
    ffn_multiplier: float = 1.0
    ffn_multiple_of: int = 256
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # its defaults for other keys of `[model]`

    @classmethod
    def of(
        cls, dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_hidden_dim: int, **options: Any
    ) -> "Flavor":
        """Returns a flavor that states its MLP's width."""
        return cls(dim, n_layers, n_heads, n_kv_heads, options={"ffn_hidden_dim": ffn_hidden_dim, **options})

    def ffn_hidden_dim(self, dim: int) -> int:
        return llama_ffn_width(dim, self.ffn_multiplier, self.ffn_multiple_of)


def llama_ffn_width(dim: int, multiplier: float, multiple_of: int) -> int:
    return math.ceil(int(8 * dim // 3 * multiplier) / multiple_of) * multiple_of


@dataclass(frozen=True)
class Family:
    name: str
    flavors: Mapping[str, Flavor]
    shape_type: type[ModelShape] = DecoderShape  # its fields are the family's options
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys of `[model]` that a flavor leaves open
    huggingface: Architecture | None = None
    unused_keys: Collection[str] = ()  # fields of the shape that mean nothing to this family
    more_architectures: tuple[Architecture, ...] = ()  # for those of its models that `huggingface` cannot express
    describe: Callable[[ModelShape, bool], ModelDescription] = describe_decoder  # from a shape and `model.depth_init`

    @property
    def has_specs(self) -> bool:
        """Whether the options turn into layer specs, which give them the meaning that they have in other families.

        Otherwise the module is hand-written, and its description is a claim that start-up must test.
        """
        return self.describe is describe_decoder

    @property
    def architectures(self) -> tuple[Architecture, ...]:
        return (self.huggingface, *self.more_architectures) if self.huggingface else self.more_architectures

    @functools.cached_property
    def options(self) -> list[str]:
        """The keys of `[model]` that decide its shape."""
        names = (each.name for each in dataclasses.fields(self.shape_type) if each.init)
        return [name for name in names if name not in ("family", *JOB_FIELDS, *self.unused_keys)]

    def flavor(self, name: str) -> Flavor | None:
        return {known.lower(): flavor for known, flavor in self.flavors.items()}.get(name.lower())
