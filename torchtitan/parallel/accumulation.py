"""Forward and backward over one accumulation step's batch, without a pipeline."""

from typing import NamedTuple, Protocol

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
