"""Forward and backward over one accumulation step's batch, without a pipeline."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchtitan.models.objective import FIELDS_KEYWORD


class LocalBatch(NamedTuple):
    """This rank's sequences, at the positions that it holds. Each field is [batch, seq]."""

    tokens: Tensor
    positions: Tensor
    labels: Tensor

    @staticmethod
    def of(stack: Tensor) -> "LocalBatch":
        """Takes the fields as [3 + 2 * depth, batch, seq]. After these come each depth's tokens, and then labels."""
        if len(stack) == 3:
            return LocalBatch(*stack.unbind())
        batch = MultiTokenBatch(*stack[:3].unbind())
        batch.mtp_tokens, batch.mtp_labels = stack[3:].transpose(0, 1).chunk(2, dim=1)
        return batch

    @staticmethod
    def zeros(rows: int, columns: int, mtp_depth: int, device: torch.device | None = None) -> "LocalBatch":
        return LocalBatch.of(torch.zeros(3 + 2 * mtp_depth, rows, columns, dtype=torch.int64, device=device))

    def stacked(self) -> Tensor:
        """Returns the fields as `of` takes them."""
        return torch.stack(self)

    def keywords(self, fields: Sequence[str]) -> dict[str, Any]:
        """Returns a stage's further arguments, which carry those fields to the objective's hook on it."""
        return {FIELDS_KEYWORD: {name: getattr(self, name) for name in fields}} if fields else {}


class MultiTokenBatch(LocalBatch):
    """A batch that also trains the depths of multi-token prediction. Both further fields are [batch, depth, seq]."""

    mtp_tokens: Tensor
    mtp_labels: Tensor

    def stacked(self) -> Tensor:
        return torch.stack([*self, *self.mtp_tokens.unbind(1), *self.mtp_labels.unbind(1)])

    def keywords(self, fields: Sequence[str]) -> dict[str, Any]:
        return {**super().keywords(fields), "mtp_tokens": self.mtp_tokens, "mtp_labels": self.mtp_labels}


class Runner(Protocol):
    """Gradients are summed over accumulation steps and ranks, and are complete after `finish`."""

    def begin(self) -> None: ...

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        """Adds the gradients of `scale` times the summed loss. Returns that scaled loss, or 0 on an earlier stage.

        `fields` names the fields of the batch that the objective's terms read during the forward pass.
        """

    def finish(self) -> None: ...


class RunnerWrapper:
    """A base for a runner that adds something to another."""

    def __init__(self, inner: Runner) -> None:
        self.inner = inner

    def begin(self) -> None:
        self.inner.begin()

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        return self.inner.run(batch, scale, last, fields)

    def finish(self) -> None:
        self.inner.finish()


class WholeModel:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def begin(self) -> None:
        pass

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        if isinstance(self._model, FSDPModule):
            self._model.set_requires_all_reduce(last)  # replicas all-reduce only once per step
        loss = self._model(batch.tokens, batch.positions, batch.labels, **batch.keywords(fields)) * scale
        loss.backward()
        return loss.detach()

    def finish(self) -> None:
        pass


def local_columns(whole: Sequence[np.ndarray], columns: np.ndarray, device: torch.device) -> Tensor:
    """Stacks those columns of whole sequences' fields on the device, as `LocalBatch.of` takes them."""
    stacked = np.empty((len(whole), *whole[0].shape), np.int64)
    for place, field in zip(stacked, whole, strict=True):
        place[:] = field
    share = torch.from_numpy(stacked if len(columns) == stacked.shape[2] else stacked.take(columns, axis=2))
    return share.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else share
