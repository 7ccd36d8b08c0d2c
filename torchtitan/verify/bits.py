"""Compares the bits of a layout with those of the smallest layout that has its TP and CP degrees."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchtitan.checkpoint.tensors import Box, TensorShard
from torchtitan.config.schema import Config
from torchtitan.runtime.digest import tensor_digest
from torchtitan.runtime.world import World
from torchtitan.training.saving import average_shards, state_shards, weight_shards
from torchtitan.verify.comparison import WORST, Comparison, Limits, Trace, TracedShard, compare
from torchtitan.verify.trace import job_to_trace, trace_job


class Item(NamedTuple):
    name: str
    step: int | None  # that of a gradient, or None for what a checkpoint would hold after the last

    def __str__(self) -> str:
        return f"the gradient of {self.name} in step {self.step}" if self.step else f"{self.name} at the end"


class BitsTrace(NamedTuple):
    trace: Trace
    digests: list[tuple[Item, Box, int]]  # of this rank's shards, in the order in which they were computed


class BitsComparison(NamedTuple):
    errors: Comparison  # how large the differences are
    items: int
    differing: list[Item]

    @property
    def has_same_curve(self) -> bool:
        return self.errors.max_loss_error == self.errors.max_grad_norm_error == 0

    @property
    def ok(self) -> bool:
        return self.has_same_curve and not self.differing

    @property
    def first_mismatch(self) -> str | None:
        return self.differing[0].name if self.differing else None

    def __str__(self) -> str:
        errors = {"loss": self.errors.max_loss_error, "gradient norm": self.errors.max_grad_norm_error}
        lines = [f"{name:<15}{f'differs by {x:.1e}' if x else 'the same in every step'}" for name, x in errors.items()]
        lines.append(f"{'tensors':<15}{len(self.differing)} of {self.items} gradients, weights and states differ")
        return "\n".join([*lines, *(f"  {each}" for each in self.differing[:WORST])])


def trace_bits(world: World, config: Config, planted: dict[str, float] | None = None) -> BitsTrace:
    """Adds to a trace the digests of every step's gradients, and of all the state after the last."""
    job, digests = job_to_trace(config, world), list[tuple[Item, Box, int]]()

    def add(item: Item, shard: TensorShard) -> None:
        digests.append((item, shard.box, int(tensor_digest(shard.values, [axis.start for axis in shard.box]))))

    def observe(name: str, gradient: Tensor) -> None:
        add(Item(name, job.step.done), TensorShard.of(job.model.weights[name])._replace(values=gradient))

    job.optimizer.observers.append(observe)
    trace = trace_job(job, planted, follows_routing=False)
    weights = weight_shards(job, job.model.weights)
    state = weights | state_shards(job, weights) | average_shards(job, weights)
    for name, shard in (*state.items(), *((name, TensorShard.of(buffer)) for name, buffer in job.model.buffers())):
        add(Item(name, None), shard)
    return BitsTrace(trace, digests)


def compare_bits(reference: Sequence[BitsTrace], layout: Sequence[BitsTrace]) -> BitsComparison:
    expected, found = _whole_digests(reference), _whole_digests(layout)
    differing = [item for item in expected | found if found.get(item) is None or found[item] != expected.get(item)]
    errors = compare(_whole_trace([each.trace for each in reference]), [each.trace for each in layout])
    return BitsComparison(
        dataclasses.replace(errors, limits=Limits(*[0.0] * len(Limits._fields))), len(expected), differing
    )


def _whole_digests(ranks: Sequence[BitsTrace]) -> dict[Item, int | None]:
    """Adds up the shards of each tensor. One whose replicas differ from each other has no digest."""
    copies: dict[Item, dict[Box, set[int]]] = {}
    for rank in ranks:
        for item, box, digest in rank.digests:
            copies.setdefault(item, {}).setdefault(box, set()).add(digest)
    return {
        item: sum(map(min, shards.values())) % 2**64 if all(len(each) == 1 for each in shards.values()) else None
        for item, shards in copies.items()
    }


def _whole_trace(ranks: Sequence[Trace]) -> Trace:
    """Joins the shards of a layout with no pipeline, as if one process had computed them."""

    def joined(parts: Sequence[Mapping[str, TracedShard]]) -> dict[str, TracedShard]:
        whole = {}
        for name, first in parts[0].items():
            shape = [max(axis.stop for axis in axes) for axes in zip(*(part[name].box for part in parts), strict=True)]
            whole[name] = TracedShard(tuple(map(range, shape)), np.zeros(shape, first.values.dtype))
            for box, values in (part[name] for part in parts):
                whole[name].values[tuple(slice(axis.start, axis.stop) for axis in box)] = values
        return whole

    gradients, updates = joined([rank.gradients for rank in ranks]), joined([rank.updates for rank in ranks])
    return dataclasses.replace(ranks[0], gradients=gradients, updates=updates)
