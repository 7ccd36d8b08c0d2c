"""One optimizer step, the same on every layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtitan.kernels.exact_sums import GradientGrid
from torchtitan.layout.timeline import Timeline
from torchtitan.models.objective import Objective, TokenCounts
from torchtitan.observe.metrics.meter import StepResult
from torchtitan.optim.guard import StepGuard
from torchtitan.optim.schedule import Rewarmup
from torchtitan.optim.updates import Update
from torchtitan.parallel.accumulation import LocalBatch, Runner
from torchtitan.runtime.seeds import RuntimeSeeds
from torchtitan.training.ema import WeightEMA
from torchtitan.training.feed import Batch
from torchtitan.training.layer_stats import LayerStats


@dataclass
class TrainStep:
    runner: Runner
    objective: Objective
    update: Update
    guard: StepGuard
    timeline: Timeline
    lr_at: Callable[[int, int, Rewarmup | None], float]  # gives the learning rate from `scheduled` and `done`
    seeds: RuntimeSeeds
    ema: WeightEMA | None = None
    layer_stats: LayerStats | None = None
    grid: GradientGrid | None = None
    done: int = 0
    scheduled: int = 0  # the step of the learning-rate schedule, which differs if a load left it out
    rewarmup: Rewarmup | None = None
    tokens: int = 0
    before_update: Callable[[], None] | None = None  # until this is called, the step only reads the weights
    around_first_pass: Callable[[], AbstractContextManager[None]] = nullcontext

    def __call__(self, batch: Batch) -> StepResult:
        self.done += 1
        self.scheduled += 1
        self.tokens += _counts(batch).tokens
        self.guard.begin_step(self.timeline.at(self.done), previous=self.timeline.at(self.done - 1))
        lr = self.lr_at(self.scheduled, self.done, self.rewarmup)

        self._begin_sums(self.done, batch)
        if self.layer_stats:
            self.layer_stats.begin(self.done)
        loss, max_loss = self.objective.reduce(self._forward_backward(batch, lr))
        if self.before_update:
            self.before_update()
        grad_norm, skipped = self.update.finish(self.guard.should_skip(loss))
        self.guard.record(loss, skipped)
        metrics = self.objective.finish(skipped)
        if self.layer_stats:
            metrics.append(self.layer_stats.finish())
        if self.ema:
            self.ema.update(self.done, skipped)
        return StepResult(self.done, loss, max_loss, grad_norm, lr, self.tokens, self.guard.skipped_steps, metrics)

    def extra_pass(self, step: int, batch: Batch, sequences: range, local_batch: LocalBatch) -> None:
        """Runs the first pass of whichever rank has those of that step's sequences. The caller drops the gradients."""
        self._begin_sums(step, batch)
        self.runner.begin()
        self._run(step, sequences, local_batch, last=True)
        self.runner.finish()

    def _begin_sums(self, step: int, batch: Batch) -> None:
        if self.grid:
            self.grid.begin_step(self.timeline.at(step).global_batch_size)
        self.objective.begin(batch.without_blanks(), _counts(batch))

    def _run(self, step: int, sequences: range, batch: LocalBatch, last: bool) -> Tensor:
        """The batch's rows are the first of `sequences`, and any more are blank."""
        blanks = max(0, len(batch.tokens) - len(sequences))
        with self.seeds.for_pass(step, sequences.start, batch.tokens, blanks):
            scale, fields = self.objective.cross_entropy.scale, self.objective.forward_fields
            return self.runner.run(batch, scale, last=last, fields=fields)

    def _forward_backward(self, batch: Batch, lr: float) -> Tensor:
        """Completes the step's gradients, and returns this rank's part of the mean cross-entropy."""
        self.runner.begin()
        losses: list[Tensor] = []
        first = batch.sequences.start
        for local_batch in batch.local_batches:
            if last := len(losses) == len(batch.local_batches) - 1:
                self.update.before_last_backward(lr)
            with nullcontext() if losses else self.around_first_pass():
                losses.append(self._run(self.done, range(first, batch.sequences.stop), local_batch, last))
            first += len(local_batch.tokens)
        self.runner.finish()
        return torch.stack(losses).sum()


def _counts(batch: Batch) -> TokenCounts:
    size = batch.tokens if batch.size is None else batch.size
    return TokenCounts(batch.tokens, batch.own_tokens, size, is_masked=batch.size is not None)
