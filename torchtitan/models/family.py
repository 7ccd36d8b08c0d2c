"""What a model family is: its flavors, its options, and how it is built. This file imports no torch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtitan.layout.model_cost import ModelCost
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.plan import ShardingPlan
from torchtitan.models.shape import ModelShape
from torchtitan.models.spec import PLAN, Init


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
        """A flavor that states its MLP's width."""
        return cls(dim, n_layers, n_heads, n_kv_heads, options={"ffn_hidden_dim": ffn_hidden_dim, **options})

    def ffn_hidden_dim(self, dim: int) -> int:
        """By Llama's rule."""
        width = int(8 * dim // 3 * self.ffn_multiplier)
        return math.ceil(width / self.ffn_multiple_of) * self.ffn_multiple_of


@dataclass(frozen=True)
class Handwritten:
    """A plugin's own module, in place of the decoder that specs describe."""

    build: Callable[[ModelShape, Any, float], Any]  # from the shape, the kernels and the dropout rate
    plan: ShardingPlan
    init: Callable[[str, ModelShape, bool], Init]
    measure: Callable[[ModelShape], ModelCost]


@dataclass(frozen=True)
class Family:
    name: str
    flavors: Mapping[str, Flavor]
    shape_type: type[ModelShape] = DecoderShape  # its fields are the family's options
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys of `[model]` that a flavor leaves open
    huggingface: Architecture | None = None
    unused_keys: Collection[str] = ()  # fields of the shape that mean nothing to this family
    handwritten: Handwritten | None = None
    more_architectures: tuple[Architecture, ...] = ()  # for those of its models that `huggingface` cannot express

    @property
    def architectures(self) -> tuple[Architecture, ...]:
        return (self.huggingface, *self.more_architectures) if self.huggingface else self.more_architectures

    @functools.cached_property
    def options(self) -> list[str]:
        """The keys of `[model]` that decide its shape."""
        names = (each.name for each in dataclasses.fields(self.shape_type) if each.init)
        return [name for name in names if name != "family" and name not in self.unused_keys]

    @property
    def plan(self) -> ShardingPlan:
        return self.handwritten.plan if self.handwritten else PLAN

    def flavor(self, name: str) -> Flavor | None:
        return {known.lower(): flavor for known, flavor in self.flavors.items()}.get(name.lower())

    def cost(self, shape: ModelShape) -> ModelCost:
        if self.handwritten:
            return self.handwritten.measure(shape)
        assert isinstance(shape, DecoderShape)
        return shape.spec.cost

    def initializer(self, shape: ModelShape, depth_init: bool = True) -> Callable[[str], Init]:
        """The distribution of each parameter's initial values, by its name."""
        if module := self.handwritten:
            return lambda name: module.init(name, shape, depth_init)
        assert isinstance(shape, DecoderShape)
        return {name: tensor.init for name, tensor in shape.spec.tensors(depth_init).items()}.__getitem__
