"""Turns a step's result into a report. This is the one place where the loop waits for the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.metrics.row import StepReport
from torchtitan.runtime.device import memory_use, peak_memory
from torchtitan.runtime.world import World

# With long sequences an MFU above 1 can be right, since causal attention is counted in full.
_MAX_REMEASUREMENTS = 3

Figures = Callable[[], dict[str, float]]


class StepResult(NamedTuple):
    """The result of one step. Its tensors are scalars that stay on the device until a report needs them."""

    step: int
    loss: Tensor
    max_loss: Tensor  # the highest mean of any rank's tokens
    grad_norm: Tensor | None
    lr: float
    tokens: int  # of all steps so far
    skipped_steps: Tensor
    extra: Sequence[Figures] = ()

    def figures(self) -> dict[str, float]:
        """Fetches extra figures, such as other losses, experts' loads and layers' norms. It waits for the device."""
        return {name: value for fetch in self.extra for name, value in fetch().items()}


class Peaks(NamedTuple):
    """The peak memory and FLOP/s of one rank. Over all ranks, they are the highest memory and the summed FLOP/s."""

    memory: int
    flops: float

    @classmethod
    def combine(cls, parts: Sequence["Peaks"]) -> "Peaks":
        return cls(max(part.memory for part in parts), sum(part.flops for part in parts))


class Meter:
    def __init__(
        self,
        world: World,
        goodput: Goodput,
        flops_per_token: Callable[[int, int], float],
        peak: Callable[[], float],
        step: int,
        tokens: int,
        last: int,
        known_peak: float | None = None,
    ) -> None:
        """Counts from `step` and `tokens`; the job ends at step `last`.

        `flops_per_token` is the mean after one step and through another. `peak` finds this rank's best FLOP/s.
        """
        self._world, self._goodput, self._flops_per_token = world, goodput, flops_per_token
        self._find_peak, self._own_peak, self._remeasurements, self._last = peak, known_peak or peak(), 0, last
        self._step, self._tokens, self._seconds = step, tokens, goodput.seconds()
        self._reports, self._step_seconds = 0, 0.0

    def own_peaks(self) -> Peaks:
        return Peaks(peak_memory(self._world.device), self._own_peak)

    def measure(self, result: StepResult, peaks: Peaks) -> StepReport:
        """Makes the step's report. `peaks` are all ranks', as they were at the start of the step."""
        if not self._reports:  # peaks from before the first step say nothing of its memory
            peaks = self._world.control.all_reduce(self.own_peaks(), Peaks.combine)
        loss, memory = result.loss.item(), memory_use(self._world.device)
        seconds, steps = self._goodput.seconds(), result.step - self._step
        data = seconds["data"] - self._seconds["data"]
        elapsed = data + seconds["steps"] - self._seconds["steps"]
        throughput = (result.tokens - self._tokens) / elapsed
        # The first report includes warm-up, so the second replaces it; after that the time is smoothed.
        self._step_seconds = elapsed / steps if self._reports < 2 else 0.8 * self._step_seconds + 0.2 * elapsed / steps
        flops = throughput * self._flops_per_token(self._step, result.step)
        mfu = flops / peaks.flops
        if mfu > 1 and self._remeasurements < _MAX_REMEASUREMENTS:  # the machine was busy when the peak was measured
            self._own_peak, self._remeasurements = max(self._own_peak, self._find_peak()), self._remeasurements + 1
            seconds = self._goodput.seconds()
        self._step, self._tokens, self._seconds, self._reports = result.step, result.tokens, seconds, self._reports + 1
        return StepReport(
            step=result.step,
            loss=loss,
            max_loss=result.max_loss.item(),
            grad_norm=None if result.grad_norm is None else result.grad_norm.item(),
            lr=result.lr,
            tokens=result.tokens,
            skipped_steps=int(result.skipped_steps),
            step_seconds=elapsed / steps,
            data_seconds=data / steps,
            tokens_per_second=throughput,
            ranks=self._world.size,
            flops_per_second=flops,
            mfu=mfu,
            memory=memory,
            peak_memory_bytes=max(peaks.memory, memory.reserved),
            seconds=seconds,
            seconds_left=self._step_seconds * (self._last - result.step),
            extra=result.figures(),
        )
