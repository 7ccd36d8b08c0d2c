"""One optimizer step, the same on every layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan.layout.timeline import Timeline
from torchtitan.observe.metrics.meter import Figures, StepResult
from torchtitan.optim.guard import StepGuard
from torchtitan.optim.updates import Update
from torchtitan.parallel.accumulation import Runner
from torchtitan.parallel.balancing import LoadBalancer
from torchtitan.parallel.z_loss import OutputZLoss
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import RuntimeSeeds
from torchtitan.training.ema import WeightEMA
from torchtitan.training.feed import Batch
from torchtitan.training.layer_stats import LayerStats


def accumulate(runner: Runner, update: Update, passes: Sequence[Any], scale: float, lr: float) -> Tensor:
    """Completes the step's gradients, and returns this rank's term of its loss."""
    runner.begin()
    losses = [runner.run(part, scale, last=False) for part in passes[:-1]]
    update.before_last_backward(lr)
    losses.append(runner.run(passes[-1], scale, last=True))
    runner.finish()
    return torch.stack(losses).sum()


@dataclass
class TrainStep:
    runner: Runner
    update: Update
    guard: StepGuard
    timeline: Timeline
    lr_at: Callable[[int, int], float]  # of `scheduled` and `done`
    seeds: RuntimeSeeds
    meshes: Meshes
    balancer: LoadBalancer | None = None
    z_loss: OutputZLoss | None = None
    ema: WeightEMA | None = None
    layer_stats: LayerStats | None = None
    done: int = 0
    scheduled: int = 0  # as `done`, unless a load left one of them out
    tokens: int = 0
    before_update: Callable[[], None] | None = None  # until then, the step only reads the weights

    def __call__(self, batch: Batch) -> StepResult:
        self.done += 1
        self.scheduled += 1
        size = batch.tokens if batch.size is None else batch.size
        self.tokens += size
        self.seeds.begin_step(self.done)
        self.guard.begin_step(self.timeline.at(self.done), previous=self.timeline.at(self.done - 1))
        lr = self.lr_at(self.scheduled, self.done)

        # The only scaling anywhere: summing over accumulation steps, microbatches and ranks then gives the mean.
        scale = 1 / max(1, batch.tokens)
        if self.balancer:
            self.balancer.begin(1 / max(1, size))  # every token is routed, whether its label counts or not
            if batch.size is not None:
                self.balancer.leave_out_padding([part.labels for part in batch.local_batches], size)
        if self.z_loss:
            self.z_loss.begin()
        if self.layer_stats:
            self.layer_stats.begin(self.done)
        loss = accumulate(self.runner, self.update, batch.local_batches, scale, lr)
        terms = torch.stack([loss, self.z_loss.finish() * scale]) if self.z_loss else loss[None]
        (loss, *z_loss), max_loss = self._across_ranks(terms, loss * (batch.tokens / max(1, batch.own_tokens)))
        if self.before_update:
            self.before_update()
        outcome = self.update.finish(self.guard.should_skip(loss))
        self.guard.record(loss, outcome.skipped)
        figures: list[Figures] = [lambda: {"z_loss": z_loss[0].item()}] if z_loss else []
        if batch.size is not None:
            figures.append(lambda: {"loss_tokens": batch.tokens})
        if self.balancer:
            figures.append(self.balancer.finish(outcome.skipped).figures)
        if self.layer_stats:
            figures.append(self.layer_stats.finish())
        if self.ema:
            self.ema.update(self.done, outcome.skipped)
        skipped = self.guard.skipped_steps
        return StepResult(self.done, loss, max_loss, outcome.grad_norm, lr, self.tokens, skipped, figures)

    def _across_ranks(self, terms: Tensor, own_mean: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of the terms, and the largest mean. Each mean has a slot of its own, so one sum carries both."""
        rank, size = self.meshes.dp_cp.get_local_rank(), self.meshes.dp_cp.size()
        figures = torch.cat([terms, F.pad(own_mean[None], (rank, size - 1 - rank))])
        for mesh in (self.meshes.dp_cp, self.meshes.pp):
            if mesh.size() > 1:
                dist.all_reduce(figures, group=mesh.get_group())
        return figures[: len(terms)], figures[len(terms) :].amax()
