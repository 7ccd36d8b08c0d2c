"""The buffers of routers and of plugins in a checkpoint. They are not sharded, so one rank saves each."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from torchtitan.checkpoint.open import from_first_rank
from torchtitan.checkpoint.tensors import TensorShard, TensorSource
from torchtitan.log import logger
from torchtitan.runtime.world import World

Buffers = Sequence[tuple[str, Tensor]]  # a name comes once for each pipeline stage that has it
# Rank 0 reads the buffers up to this size and sends them, or every rank would make a request for each router's.
_SENT_ELEMENTS = 2**14


class SavedBuffers:
    """Gives each buffer one rank that saves it. All ranks make it together, and call `parts` together."""

    def __init__(self, buffers: Buffers, world: World) -> None:
        self._buffers, self._world = [(name, buffer) for name, buffer in buffers if buffer.numel()], world
        self._owners = world.control.all_reduce({name: world.rank for name, _ in self._buffers}, _lowest)
        self._warned = False

    def parts(self) -> dict[str, TensorShard]:
        """Returns the buffers that this rank saves, and warns once if the ranks' copies of one differ."""
        if self._owners and not self._warned:
            self._warn_of_unequal_copies()
        return self.unchecked_parts()

    def unchecked_parts(self) -> dict[str, TensorShard]:
        """Returns the buffers that no earlier rank has. It needs no other rank, and does not wait for the device."""
        own = ((name, buffer) for name, buffer in reversed(self._buffers) if self._owners[name] == self._world.rank)
        return {name: TensorShard.of(buffer) for name, buffer in own}

    def _warn_of_unequal_copies(self) -> None:
        raw = ((name, buffer.detach().cpu().reshape(-1).view(torch.uint8)) for name, buffer in self._buffers)
        copies = self._world.merge({(name, xxhash.xxh3_64_digest(data.numpy().data)): None for name, data in raw})
        if unequal := [name for name, count in Counter(name for name, _ in copies).items() if count > 1]:
            self._warned = True
            logger.warning(
                f"The buffer {unequal[0]} differs between ranks or pipeline stages. Only the first copy is saved, so a "
                "resume will not repeat this run. Keep it in the module that updates it, and equal on all ranks."
            )


def _lowest(tables: list[dict[str, int]]) -> dict[str, int]:
    return dict(sorted((item for table in tables for item in table.items()), reverse=True))


def load_buffers(buffers: Buffers, source: TensorSource, world: World) -> None:
    """Loads the buffers. One that the checkpoint lacks keeps the value that the model's constructor gave it."""
    stored = [(name, buffer) for name, buffer in buffers if source.shapes.get(name) == buffer.shape and buffer.numel()]
    small = world.merge({name: buffer.dtype for name, buffer in stored if buffer.numel() <= _SENT_ELEMENTS})
    sent = from_first_rank(world, _read_together, source, small) if small else {}
    with world.raise_on_all_ranks():
        for name, buffer in stored:
            if name in sent:
                buffer.copy_(sent[name])
            else:
                source.read({name: TensorShard.of(buffer)})


def _read_together(source: TensorSource, dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    values = {name: torch.empty(source.shapes[name], dtype=dtype) for name, dtype in dtypes.items()}
    source.read({name: TensorShard.of(tensor) for name, tensor in values.items()})
    return values
