"""Detects and counts bad steps on the device, so that no step waits for the host."""

from typing import Any

import torch
from torch import Tensor

from torchtitan.config.schema import TrainingConfig
from torchtitan.errors import Diverged
from torchtitan.layout.timeline import StepPlan

_LEAST_HISTORY = 1000  # so that a rewind may widen the window too


class StepGuard:
    def __init__(self, settings: TrainingConfig, device: torch.device) -> None:
        self._sigma, self._limit = settings.loss_spike_sigma, settings.max_skipped_steps
        self._window = settings.loss_spike_window
        self._is_bitwise = settings.bitwise
        # Oldest first. While any is still NaN, so is the threshold, and no loss exceeds it. They are kept even while
        # the rule is off, so that it works at once when a rewind turns it on.
        self._recent = torch.full([max(settings.loss_spike_window, _LEAST_HISTORY)], torch.nan, device=device)
        self._skipped = torch.zeros((), dtype=torch.int64, device=device)
        self._streak = torch.zeros_like(self._skipped)  # the skipped steps in a row that end with the latest
        self._longest = torch.zeros_like(self._skipped)
        self._measured_on: list[float] | None = None  # the length and the sources' shares that gave the recent losses

    def begin_step(self, plan: StepPlan, previous: StepPlan) -> None:
        """Forgets the recent losses if the length or the mixture changes, since the loss then moves without a spike.

        `previous` is the plan of the step before. It stands in for what an earlier release did not store.
        """
        before = self._measured_on or _length_and_shares(previous)
        self._measured_on = _length_and_shares(plan)
        if before != self._measured_on:
            self.forget_losses()

    def forget_losses(self) -> None:
        """Makes the spike rule wait for a new window of losses."""
        self._recent = torch.full_like(self._recent, torch.nan)

    def should_skip(self, loss: Tensor) -> Tensor:
        bad = ~loss.isfinite()
        if self._sigma:
            recent = self._recent[-self._window :]
            bad |= loss > recent.mean() + self._sigma * recent.std()
        return bad

    def record(self, loss: Tensor, skipped: Tensor) -> None:
        self._skipped = self._skipped + skipped
        self._streak = torch.where(skipped, self._streak + 1, 0)
        self._longest = self._longest.maximum(self._streak)
        self._recent = torch.where(skipped, self._recent, torch.cat([self._recent[1:], loss[None]]))

    @property
    def skipped_steps(self) -> Tensor:
        return self._skipped

    def check(self, step: int) -> None:
        """Raises an error if too many steps in a row were skipped. It waits for the device."""
        if (streak := int(self._longest)) >= self._limit:
            causes = ["a non-finite loss or gradients"]
            if self._is_bitwise:
                causes.append("gradients beyond the range that training.bitwise sums exactly")
            if self._sigma:
                causes.append("a loss spike")
            key = "loss_spike_sigma" if self._sigma else "max_skipped_steps"
            raise Diverged(
                f"By step {step}, {streak} steps in a row were skipped for {', or '.join(causes)}. Lower "
                f"optimizer.lr, look at the data, or raise training.{key}."
            )

    def state(self) -> dict[str, Any]:
        recent = self._recent[self._recent.isfinite()].tolist()
        counts = {"skipped": int(self._skipped), "streak": int(self._streak)}
        return {**counts, "recent_losses": recent, "measured_on": self._measured_on}

    def restore(self, state: dict[str, Any]) -> None:
        self._skipped.fill_(state["skipped"])
        self._streak.fill_(state["streak"])
        self._measured_on = state.get("measured_on")
        if kept := min(len(state["recent_losses"]), len(self._recent)):
            self._recent[-kept:] = torch.tensor(state["recent_losses"][-kept:])


def _length_and_shares(plan: StepPlan) -> list[float]:
    total = sum(plan.weights) or 1
    return [plan.seq_len, *(round(weight / total, 9) for weight in plan.weights)]
