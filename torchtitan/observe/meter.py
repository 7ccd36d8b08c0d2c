"""Turns a step's result into a report. This is the one place where the loop waits for the device."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchtitan.observe.goodput import Goodput
from torchtitan.observe.report import Report
from torchtitan.runtime.device import memory_use
from torchtitan.runtime.world import World

# With long sequences an MFU above 1 can be right, since causal attention is counted in full.
_SECOND_THOUGHTS = 3


class StepResult(NamedTuple):
    """Its tensors are scalars that stay on the device until a report needs them."""

    step: int
    loss: Tensor
    own_loss: Tensor  # the mean over this rank's tokens; zero before the last pipeline stage
    grad_norm: Tensor | None
    lr: float
    tokens: int  # of all steps so far
    skipped_steps: Tensor


class Meter:
    def __init__(
        self,
        world: World,
        goodput: Goodput,
        flops_per_token: int,
        peak: Callable[[], float],
        step: int,
        tokens: int,
        last: int,
    ) -> None:
        """`peak` finds this rank's. Counts from `step` and `tokens`; the job ends at step `last`."""
        self._world, self._goodput, self._flops_per_token = world, goodput, flops_per_token
        self._find_peak, self._own_peak, self._second_thoughts, self._last = peak, peak(), 0, last
        self._step, self._tokens, self._seconds = step, tokens, goodput.seconds()
        self._reports, self._pace = 0, 0.0

    def measure(self, result: StepResult) -> Report:
        loss, memory = result.loss.item(), memory_use(self._world.device)
        own = result.own_loss.item(), memory.reserved, self._own_peak
        losses, peaks, rates = zip(*self._world.gather(own), strict=True)
        seconds, steps = self._goodput.seconds(), result.step - self._step
        data = seconds["data"] - self._seconds["data"]
        elapsed = data + seconds["steps"] - self._seconds["steps"]
        rate = (result.tokens - self._tokens) / elapsed
        # The first report includes warm-up, so the second replaces it; after that the pace is smoothed.
        self._pace = elapsed / steps if self._reports < 2 else 0.8 * self._pace + 0.2 * elapsed / steps
        mfu = rate * self._flops_per_token / sum(rates)
        if mfu > 1 and self._second_thoughts < _SECOND_THOUGHTS:  # the machine was busy when the peak was measured
            self._own_peak, self._second_thoughts = max(self._own_peak, self._find_peak()), self._second_thoughts + 1
            seconds = self._goodput.seconds()
        self._step, self._tokens, self._seconds, self._reports = result.step, result.tokens, seconds, self._reports + 1
        return Report(
            step=result.step,
            loss=loss,
            max_loss=max(losses),
            grad_norm=None if result.grad_norm is None else result.grad_norm.item(),
            lr=result.lr,
            tokens=result.tokens,
            skipped_steps=int(result.skipped_steps),
            step_seconds=elapsed / steps,
            data_seconds=data / steps,
            tokens_per_second=rate,
            ranks=self._world.size,
            flops_per_second=rate * self._flops_per_token,
            mfu=mfu,
            memory=memory,
            peak_memory_bytes=max(peaks),
            seconds=seconds,
            seconds_left=self._pace * (self._last - result.step),
        )
