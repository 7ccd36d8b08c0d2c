"""Scores batches on any layout, with no gradients. PyTorch's schedules cannot all run forward alone, so this does."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.parts import blocks_of
from torchtitan.runtime.mesh import Meshes

# Adds to the totals, given a batch's index, this rank's share of it, and its tokens' scores, as in `kernels/score.py`.
Tally = Callable[[Tensor, int, LocalBatch, Tensor], object]
# Runs the last stage on its input, and returns what the tally gets in place of the scores.
Output = Callable[[nn.Module, Tensor, LocalBatch], Tensor]


@dataclass(frozen=True)
class Scorer:
    model: ParallelModel
    pipeline: PipelinePlan | None
    meshes: Meshes
    device: torch.device
    dtype: torch.dtype  # of what passes between two stages
    width: int

    def __call__(
        self, read: Callable[[int], LocalBatch], count: int, tally: Tally, size: int, output: Output | None = None
    ) -> Tensor:
        """Returns `size` float64 totals, summed over all ranks. Each gives equally many batches, of one shape."""
        totals = torch.zeros(size, dtype=torch.float64, device=self.device)
        with torch.no_grad(), self._evaluating():
            self.model.runner.begin()  # a pipeline's copy of a shared parameter is one update behind
            for index, (batch, scores) in enumerate(self._run_stages(read, count, output or self._score)):
                tally(totals, index, batch, scores)
        for mesh in (self.meshes.dp_cp, self.meshes.pp):
            if mesh.size() > 1:
                dist.all_reduce(totals, group=mesh.get_group())
        return totals

    def outputs(self, read: Callable[[int], LocalBatch], count: int, output: Output) -> list[Tensor]:
        """Returns what `output` gives for each batch, or nothing on a rank that lacks the last stage."""
        with torch.no_grad(), self._evaluating():
            self.model.runner.begin()
            return [result for _, result in self._run_stages(read, count, output)]

    def _run_stages(
        self, read: Callable[[int], LocalBatch], count: int, output: Output
    ) -> Iterator[tuple[LocalBatch, Tensor]]:
        """At tick t, stage s runs batch t - s, and then all send at once. No placement of stages can deadlock."""
        owners = self.pipeline.stage_ranks if self.pipeline else (0,)
        me, last = self.meshes.pp.get_local_rank(), len(owners) - 1
        modules = dict(
            zip((stage for stage, owner in enumerate(owners) if owner == me), self.model.stages, strict=True)
        )
        rows, length = read(0).tokens.shape
        shape = (rows, length // self.meshes.tp.size(), self.width)
        inputs: dict[int, Tensor] = {}
        for tick in range(count + last):
            active = range(max(0, tick - count + 1), min(last, tick) + 1)
            outputs = {}
            for stage in filter(modules.__contains__, active):
                batch = read(tick - stage)
                x = inputs.pop(stage) if stage else batch.tokens
                module: Any = modules[stage]
                if keywords := self.model.description.stage_keywords(batch.tokens):
                    module = functools.partial(module, **keywords)
                outputs[stage] = output(module, x, batch) if stage == last else module(x, batch.positions, batch.labels)
            if last in outputs:
                yield batch, outputs[last]
            transfers = []
            for stage in range(active.start, min(active.stop, last)):
                sender, receiver = owners[stage], owners[stage + 1]
                if sender == receiver == me:
                    inputs[stage + 1] = outputs[stage]
                elif sender == me:
                    transfers.append(self._transfer(dist.isend, outputs[stage].contiguous(), receiver))
                elif receiver == me:
                    inputs[stage + 1] = torch.empty(shape, dtype=self.dtype, device=self.device)
                    transfers.append(self._transfer(dist.irecv, inputs[stage + 1], sender))
            for work in dist.batch_isend_irecv(transfers) if transfers else ():
                work.wait()

    @functools.cached_property
    def _scorer(self) -> Callable[..., Tensor]:
        return self.model.description.scorer()

    def _score(self, stage: nn.Module, x: Tensor, batch: LocalBatch) -> Tensor:
        return self._scorer(stage, x, batch.positions, batch.labels)

    def _transfer(self, action: Callable[..., object], tensor: Tensor, peer: int) -> dist.P2POp:
        group = self.meshes.pp.get_group()
        return dist.P2POp(action, tensor, dist.get_global_rank(group, peer), group)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modules = {module: module.training for stage in self.model.stages for module in stage.modules()}
        for module in modules:
            module.training = False
        try:
            yield
            self._finish_prefetches()
        finally:
            for module, training in modules.items():
                module.training = training
                # Some stay gathered for a backward pass that will not come, and would hide their shards from a save.
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _finish_prefetches(self) -> None:
        """The last layer may prefetch a depth of multi-token prediction, which does not run here.

        FSDP would use that gather in the next step, though it may hold the weights' running average.
        """
        description = self.model.description
        for stage in self.model.stages:
            if depth := blocks_of(stage, description).get(description.cost.n_layers):
                for module in depth.modules():
                    if isinstance(module, FSDPModule):
                        module.unshard()
