"""Fills a model with a checkpoint's weights."""

from collections.abc import Mapping

from torch import Tensor

from torchtitan.checkpoint.buffers import Buffers, load_buffers
from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.loading import Opened
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.tensors import TensorShard, weight_shapes
from torchtitan.runtime.world import World


def load_weights(weights: Mapping[str, Tensor], buffers: Buffers, opened: Opened, world: World) -> None:
    """`weights` are this rank's. Together, the ranks' must be exactly the checkpoint's."""
    stored = weight_shapes(opened.tensors)
    tensors = [*weights.items(), *((name, buffer) for name, buffer in buffers if name in stored)]
    check_tensors(stored, world.merge({name: tensor.shape for name, tensor in tensors}), opened.name, "the model")
    read_once(
        opened.tensors, weights, {name: {name: TensorShard.of(weight)} for name, weight in weights.items()}, world
    )
    load_buffers(buffers, opened.tensors, world)
