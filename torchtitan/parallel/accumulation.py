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

    def for_objective(self, fields: Sequence[str]) -> dict[str, Any]:
        """Returns the keyword arguments that carry those fields to the objective's hook on a stage."""
        return {FIELDS_KEYWORD: {name: getattr(self, name) for name in fields}} if fields else {}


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
        loss = self._model(batch.tokens, batch.positions, batch.labels, **batch.for_objective(fields)) * scale
        loss.backward()
        return loss.detach()

    def finish(self) -> None:
        pass


def local_columns(whole: Sequence[np.ndarray], columns: np.ndarray, device: torch.device) -> Tensor:
    """Stacks those columns of whole sequences' tokens, positions and labels, as [3, batch, columns] on the device."""
    stacked = np.empty((3, *whole[0].shape), np.int64)
    stacked[0], stacked[1], stacked[2] = whole
    share = torch.from_numpy(stacked if len(columns) == stacked.shape[2] else stacked.take(columns, axis=2))
    return share.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else share
