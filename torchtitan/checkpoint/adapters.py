"""Shows a checkpoint's adapters together with the weights of their base: side by side, or merged."""

import math
from collections.abc import Collection, Iterator

import torch

from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.tensors import EMA, Box, TensorShard, TensorShards, TensorSource, read_box, weight_shapes
from torchtitan.errors import RunError
from torchtitan.models.specs.decoder import EMBEDDING, HEAD
from torchtitan.models.specs.lora import adapter_names, is_adapter
from torchtitan.runtime.world import World

_BLOCK_ELEMENTS = 2**24


def _blocks(box: Box) -> Iterator[Box]:
    """Cuts a box along its first dimension, so that little of it is in memory at a time."""
    height = max(1, _BLOCK_ELEMENTS // max(1, math.prod(map(len, box[1:]))))
    return ((box[0][top : top + height], *box[1:]) for top in range(0, len(box[0]), height))


def stored_digest(source: TensorSource, names: Collection[str], world: World) -> str:
    """Returns the digest of those tensors in float32, which a job that has loaded them computes too on any layout.

    All ranks call it together, and each reads a share.
    """
    boxes = [(name, box) for name in sorted(names) for box in _blocks(tuple(map(range, source.shapes[name])))]
    with world.raise_on_all_ranks():
        parts = [
            shard_digests({name: TensorShard(source.shapes[name], box, read_box(source, name, box, torch.float32))})
            for name, box in boxes[world.rank :: world.size]
        ]
    return weights_digest(parts, world)


class WithBase:
    """Adds the base's weights of those `names` to a checkpoint's own tensors."""

    def __init__(self, own: TensorSource, base: TensorSource, names: Collection[str]) -> None:
        self._own, self._base = own, base
        self.shapes = {name: base.shapes[name] for name in names} | dict(own.shapes)
        self.dtypes = {name: base.dtypes[name] for name in names} | dict(own.dtypes)

    def read(self, parts: TensorShards) -> None:
        self._own.read({name: part for name, part in parts.items() if name in self._own.shapes})
        try:
            self._base.read({name: part for name, part in parts.items() if name not in self._own.shapes})
        except Damaged as damage:  # a job would blame its own checkpoint, and set that aside
            raise RunError(f"The adapters' base is damaged: {damage.fault}.") from None


class Merged:
    """Shows the plain model that the adapters and their base make. An adapted head is no longer the embedding.

    Its weights are float32, since a narrower dtype could round a small update away. It has no optimizer's state.
    """

    def __init__(self, source: TensorSource, weights: Collection[str], scale: float) -> None:
        """`weights` names the base's weights in `source`, and any other tensor of the model there is a buffer."""
        self._source, self._scale = source, scale
        origins = {name: name for name in weights}
        if adapter_names(HEAD).a in source.shapes:
            origins.setdefault(HEAD, EMBEDDING)
        has_average = any(name.startswith(EMA) for name in source.shapes)
        self._origins = origins | ({EMA + name: origin for name, origin in origins.items()} if has_average else {})
        buffers = [name for name in weight_shapes(source) if name not in origins and not is_adapter(name)]
        self.shapes = {name: source.shapes[self._origins.get(name, name)] for name in (*self._origins, *buffers)}
        self.dtypes = {name: torch.float32 if name in self._origins else source.dtypes[name] for name in self.shapes}

    def read(self, parts: TensorShards) -> None:
        plain = {name: part for name, part in parts.items() if self._is_plain(name)}
        self._source.read(plain)
        for name, part in parts.items():
            if name not in plain and part.values.numel():
                for box in _blocks(part.box):
                    part.take(box, self._merged(name, box))

    def _is_plain(self, name: str) -> bool:
        return self._origins.get(name, name) == name and adapter_names(name).a not in self._source.shapes

    def _merged(self, name: str, box: Box) -> torch.Tensor:
        """Sums in float64, so that the box, which decides the order of the terms, does not show in float32."""
        values, (a, b) = read_box(self._source, self._origins[name], box, torch.float64), adapter_names(name)
        if a in self._source.shapes:
            *experts, rows, columns = box
            rank = range(self._source.shapes[b][-1])
            left = read_box(self._source, b, (*experts, rows, rank), torch.float64)
            values += self._scale * left @ read_box(self._source, a, (*experts, rank, columns), torch.float64)
        return values.float()
