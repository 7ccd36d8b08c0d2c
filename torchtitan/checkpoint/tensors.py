"""Tensors by canonical name, apart from any layout or file format."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtitan.models.specs.decoder import EXPERT_COUNTS, MOE
from torchtitan.progress import advance
from torchtitan.runtime.shards import local, local_box

OPTIMIZER = "optimizer.state."
EMA = "ema.weights."  # before the name of a weight: its running average

Box = tuple[range, ...]


class TensorShard(NamedTuple):
    """A shard of a tensor of size `shape`: `values` holds its elements at the indices `box`."""

    shape: torch.Size
    box: Box
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorShard":
        """Returns this rank's shard of a DTensor, or all of a plain tensor, sharing its memory."""
        return cls(tensor.shape, local_box(tensor), local(tensor))

    @property
    def is_first(self) -> bool:
        """Whether it holds the tensor's first element."""
        return all(axis and not axis.start for axis in self.box)

    def take(self, box: Box, values: Tensor) -> None:
        """Copies those of `values`, which are the indices `box` of the same tensor, that lie in this part."""
        if box == self.box:
            self.values.copy_(values)
            return
        shared = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.box, box, strict=True)]

        def within(outer: Box) -> tuple[slice, ...]:
            return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(shared, outer, strict=True))

        self.values[within(self.box)].copy_(values[within(box)])


TensorShards = Mapping[str, TensorShard]


class TensorSource(Protocol):
    """Stored tensors, from which any shard can be read by name."""

    @property
    def shapes(self) -> Mapping[str, torch.Size]: ...

    @property
    def dtypes(self) -> Mapping[str, torch.dtype]: ...

    def read(self, parts: TensorShards) -> None:
        """Fills the values of each part, converting their dtype, and reads no more of the files than it must."""


def copied_to_host(parts: TensorShards) -> dict[str, TensorShard]:
    copies = {}
    for name, part in parts.items():
        copies[name] = part._replace(values=part.values.to("cpu", copy=True))
        advance()
    return copies


def as_array(boxes: Sequence[Sequence[Sequence[int]]]) -> np.ndarray:
    """Packs boxes, each given as its starts and its stops, into [boxes, 2, dimensions]."""
    return np.array(boxes, dtype=np.int64)


def overlapping(boxes: np.ndarray, box: Box) -> tuple[list[int], int]:
    """Returns the indices of the `boxes` that overlap `box`, and how many elements they share with it in all."""
    if not len(boxes):
        return [], 0
    starts, stops = as_array([[[axis.start for axis in box], [axis.stop for axis in box]]])[0]
    shared = (np.minimum(boxes[:, 1], stops) - np.maximum(boxes[:, 0], starts)).clip(min=0).prod(axis=1)
    return np.flatnonzero(shared).tolist(), int(shared.sum())


def read_whole(source: TensorSource, name: str, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.empty(source.shapes[name], dtype=dtype or source.dtypes[name])
    source.read({name: TensorShard.of(tensor)})
    return tensor


def read_box(source: TensorSource, name: str, box: Box, dtype: torch.dtype | None = None) -> Tensor:
    values = torch.empty(*map(len, box), dtype=dtype or source.dtypes[name])
    source.read({name: TensorShard(source.shapes[name], box, values)})
    return values


def moment_name(weight: str, moment: str) -> str:
    return f"{OPTIMIZER}{weight}.{moment}"


def is_expert_count(name: str) -> bool:
    """Whether the buffer is the last step's tokens per expert, which belongs to the run and not to its weights."""
    return name.endswith(f".{MOE}.{EXPERT_COUNTS}")


def weight_shapes(source: TensorSource) -> dict[str, torch.Size]:
    return {name: shape for name, shape in source.shapes.items() if not name.startswith((OPTIMIZER, EMA))}
