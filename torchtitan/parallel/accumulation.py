"""Forward and backward over one accumulation step's batch, without a pipeline."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class LocalBatch(NamedTuple):
    """This rank's sequences, and its share of their positions. Each is [batch, seq]."""

    tokens: Tensor
    positions: Tensor
    labels: Tensor


class Runner(Protocol):
    """Gradients are summed over accumulation steps and ranks, and are complete after `finish`."""

    def begin(self) -> None: ...

    def run(self, batch: LocalBatch, scale: float, last: bool) -> Tensor:
        """Adds the gradients of `scale` times the summed loss. Returns that scaled loss, or 0 on an earlier stage."""

    def finish(self) -> None: ...


class RunnerWrapper:
    """A base for a runner that adds something to another."""

    def __init__(self, inner: Runner) -> None:
        self.inner = inner

    def begin(self) -> None:
        self.inner.begin()

    def run(self, batch: LocalBatch, scale: float, last: bool) -> Tensor:
        return self.inner.run(batch, scale, last)

    def finish(self) -> None:
        self.inner.finish()


class WholeModel:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def begin(self) -> None:
        pass

    def run(self, batch: LocalBatch, scale: float, last: bool) -> Tensor:
        if isinstance(self._model, FSDPModule):
            self._model.set_requires_all_reduce(last)  # replicas all-reduce only once per step
        loss = self._model(*batch) * scale
        loss.backward()
        return loss.detach()

    def finish(self) -> None:
        pass


def local_columns(whole: Sequence[np.ndarray], columns: np.ndarray, device: torch.device) -> Tensor:
    """[3, batch, columns] on the device, from the tokens, positions and labels of whole sequences."""
    stacked = np.empty((3, *whole[0].shape), np.int64)
    stacked[0], stacked[1], stacked[2] = whole
    share = torch.from_numpy(stacked if len(columns) == stacked.shape[2] else stacked.take(columns, axis=2))
    return share.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else share
