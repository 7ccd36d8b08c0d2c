"""An exponential moving average of the weights, kept on each rank's shards."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from torchtitan.runtime.shards import local
from torchtitan.runtime.threads import in_whole_vectors


class WeightEMA:
    """The mean of the weights after each kept step, where an earlier step counts `decay` times as much as the next.

    It is divided by the sum of those shares, so it owes nothing to the initial weights. A frozen weight is its own
    average, and is left out unless an earlier part of the run has trained it.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        decay: float,
        first_step: int,
        device: torch.device,
        bitwise: bool = False,
        frozen: Collection[str] = (),
    ) -> None:
        self._weights, self._decay, self._first_step, self._bitwise = weights, decay, first_step, bitwise
        self.values: dict[str, Tensor] = {}
        self.shares = torch.zeros((), dtype=torch.float64, device=device)  # the sum of the steps' shares
        self.include(name for name in weights if name not in frozen)

    def include(self, names: Iterable[str]) -> None:
        """Averages those weights too."""
        self.values |= {name: torch.zeros_like(local(self._weights[name])) for name in names if name not in self.values}

    def update(self, step: int, skipped: Tensor) -> None:
        if step < self._first_step:
            return
        shares = self._decay * self.shares + 1
        self.shares = torch.where(skipped, self.shares, shares)
        newest = torch.where(skipped, 0.0, 1 / shares).float()
        for name, average in self.values.items():
            if self._bitwise:
                _lerp_alike(average, local(self._weights[name]), newest)
            else:
                newest = newest.to(average.device)  # the host, if FSDP offloads
                average.lerp_(local(self._weights[name]), newest)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, average in self.values.items():
            shard = local(self._weights[name])
            held = shard.clone()
            shard.copy_(average)
            average.copy_(held)


def _lerp_alike(average: Tensor, weight: Tensor, share: Tensor) -> None:
    """Rounds alike on any layout. What is offloaded goes back to the device, where `share` is."""
    moved = average.to(share.device)
    with in_whole_vectors(moved, weight.to(share.device)) as pieces:
        for part, newest in pieces:
            part.lerp_(newest, share)
    average.copy_(moved)
