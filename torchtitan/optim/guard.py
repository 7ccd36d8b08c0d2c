"""Detects and counts bad steps on the device, so that no step waits for the host."""

from typing import Any

import torch
from torch import Tensor

from torchtitan.config.schema import Training
from torchtitan.errors import LastingError

_LEAST_HISTORY = 1000  # so that a rewind may widen the window too


class StepGuard:
    def __init__(self, settings: Training, device: torch.device) -> None:
        self._sigma, self._limit = settings.loss_spike_sigma, settings.max_skipped_steps
        self._window = settings.loss_spike_window
        # Oldest first. While any is still NaN, so is the threshold, and no loss exceeds it. They are kept even while
        # the rule is off, so that it works at once when a rewind turns it on.
        self._recent = torch.full([max(settings.loss_spike_window, _LEAST_HISTORY)], torch.nan, device=device)
        self._skipped, self._streak, self._longest = (torch.zeros((), dtype=torch.int64, device=device) for _ in "...")

    def veto(self, loss: Tensor) -> Tensor:
        bad = ~loss.isfinite()
        if self._sigma:
            recent = self._recent[-self._window :]
            bad |= loss > recent.mean() + self._sigma * recent.std()
        return bad

    def record(self, loss: Tensor, skipped: Tensor) -> None:
        self._skipped = self._skipped + skipped
        self._streak = (self._streak + 1) * skipped
        self._longest = self._longest.maximum(self._streak)
        self._recent = torch.where(skipped, self._recent, torch.cat([self._recent[1:], loss[None]]))

    @property
    def skipped_steps(self) -> Tensor:
        return self._skipped

    def check(self, step: int) -> None:
        """Waits for the device."""
        if (streak := int(self._longest)) >= self._limit:
            cause = "non-finite gradients or a loss spike" if self._sigma else "a non-finite loss or gradients"
            raise LastingError(
                f"By step {step}, {streak} steps in a row were skipped for {cause}. Lower optimizer.lr, look at the "
                "data, or raise training.max_skipped_steps."
            )

    def state(self) -> dict[str, Any]:
        recent = self._recent[self._recent.isfinite()].tolist()
        return {"skipped": int(self._skipped), "streak": int(self._streak), "recent_losses": recent}

    def restore(self, state: dict[str, Any]) -> None:
        self._skipped.fill_(state["skipped"])
        self._streak.fill_(state["streak"])
        if kept := min(len(state["recent_losses"]), len(self._recent)):
            self._recent[-kept:] = torch.tensor(state["recent_losses"][-kept:])
