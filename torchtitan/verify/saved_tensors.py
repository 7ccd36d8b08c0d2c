"""Compares a job's tensors with those of a checkpoint. Each rank reads its own shards, one at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.digest import is_digested
from torchtitan.checkpoint.tensors import TensorShard, TensorShards, TensorSource
from torchtitan.errors import RunError
from torchtitan.storage.errors import reported_as
from torchtitan.training.job import Job
from torchtitan.verify.comparison import Limits

_Sums = dict[str, tuple[float, float]]  # by tensor: the squares of its error, and of its update


class TensorDifferences(NamedTuple):
    differs: bool
    names: list[str]  # the model's own come first


def compare_with_saved(
    job: Job, shards: TensorShards, saved: TensorSource, start: TensorSource, limits: Limits | None
) -> TensorDifferences:
    """Compares the bits of every saved tensor, or with `limits` the weights' updates since `start`.

    Adam scales up a gradient that is only rounding, so within limits the verdict is on all the weights together.
    """
    own: _Sums = {}
    with job.world.raise_on_all_ranks(), reported_as(RunError, "Cannot read the checkpoint"):
        for name, shard in shards.items():
            if saved.shapes.get(name) != shard.shape or not shard.values.numel():  # it may hold weights alone
                continue
            if limits is None:
                theirs = _read(saved, name, shard)
                own[name] = float(not _bytes(shard.values.to("cpu", theirs.dtype)).equal(_bytes(theirs))), 0.0
            elif name in job.model.weights and start.shapes.get(name) == shard.shape:
                theirs = _read(saved, name, shard)
                # What storing the weight rounds is no error.
                error = (shard.values.cpu() - theirs).abs_() - theirs.abs() * torch.finfo(theirs.dtype).eps
                own[name] = _squares(error.clamp_(min=0)), _squares(theirs - _read(start, name, shard))
    sums = job.world.control.all_reduce(own, _summed)

    def exceeds(error: float, update: float) -> bool:
        return not math.sqrt(error) <= (limits.update if limits else 0.0) * math.sqrt(update)

    names = sorted((name for name in sums if exceeds(*sums[name])), key=lambda name: not is_digested(name))
    return TensorDifferences(exceeds(*(sum(each[at] for each in sums.values()) for at in (0, 1))), names)


def _read(source: TensorSource, name: str, shard: TensorShard) -> Tensor:
    values = torch.empty(shard.values.shape, dtype=source.dtypes[name])
    source.read({name: shard._replace(values=values)})
    return values


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.uint8)


def _squares(values: Tensor) -> float:
    return float(values.norm()) ** 2


def _summed(parts: list[_Sums]) -> _Sums:
    total: _Sums = {}
    for part in parts:
        for name, (error, update) in part.items():
            before = total.get(name, (0.0, 0.0))
            total[name] = before[0] + error, before[1] + update
    return total
