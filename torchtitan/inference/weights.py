"""Fills a model with a checkpoint's weights."""

from collections.abc import Mapping

from torch import Tensor

from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.loading import Opened
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.tensors import Part, weight_shapes
from torchtitan.runtime.world import World


def load_weights(weights: Mapping[str, Tensor], opened: Opened, world: World) -> None:
    """`weights` are this rank's. Together, the ranks' must be exactly the checkpoint's."""
    needed = world.merge({name: weight.shape for name, weight in weights.items()})
    check_tensors(weight_shapes(opened.tensors), needed, opened.name, "the model")
    read_once(opened.tensors, weights, {name: {name: Part.of(weight)} for name, weight in weights.items()}, world)
