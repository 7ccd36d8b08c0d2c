"""A plugin's buffers in a checkpoint. They are not sharded, so one rank saves each and every rank reads it."""

from collections.abc import Sequence

from torch import Tensor

from torchtitan.checkpoint.tensors import Part, TensorSource
from torchtitan.runtime.world import World

Buffers = Sequence[tuple[str, Tensor]]  # a name comes once for each pipeline stage that has it


def names_to_save(buffers: Buffers, world: World) -> set[str]:
    """The buffers that no lower rank has. All ranks call it together."""
    own = dict.fromkeys((name for name, _ in buffers), world.rank)
    first = world.control.reduce(
        own, lambda parts: {name: min(t[name] for t in parts if name in t) for each in parts for name in each}
    )
    return {name for name, rank in first.items() if rank == world.rank}


def load_buffers(buffers: Buffers, source: TensorSource, world: World) -> None:
    """A buffer that the checkpoint lacks keeps the value that the model's constructor gave it."""
    with world.raise_on_all_ranks():
        for name, buffer in buffers:
            if source.shapes.get(name) == buffer.shape and buffer.numel():
                source.read({name: Part.of(buffer)})
