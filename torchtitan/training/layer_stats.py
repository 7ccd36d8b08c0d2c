"""Each layer's gradient, weight and update norms. Every element counts on one rank, so no layout changes them."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.models.description import ModelDescription
from torchtitan.observe.metrics.meter import Figures
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.parallel.apply import ParallelModel
from torchtitan.runtime.shards import is_first_replica, local

_NORMS = ("grad_norm", "weight_norm", "update_norm")


class LayerStats:
    def __init__(self, model: ParallelModel, optimizer: ModelOptimizer, every: int, device: torch.device) -> None:
        self._weights, self._every, self._device = model.weights, every, device
        layers = dict.fromkeys(unit.layer for unit in model.description.units if unit.layer is not None)
        self._parts = [*(f"layers/{layer}" for layer in layers), "embedding", "output"]
        counted = [name for name, weight in self._weights.items() if is_first_replica(weight)]
        self._rows = {name: self._parts.index(_part_of(name, model.description)) for name in counted}
        self._squares: Tensor | None = None  # [parts, norms], during a step that is measured
        self._before: dict[str, Tensor] = {}
        optimizer.observers.append(self._observe)

    def begin(self, step: int) -> None:
        if step % self._every == 0:
            self._squares = torch.zeros(len(self._parts), len(_NORMS), dtype=torch.float64, device=self._device)

    def _observe(self, name: str, gradient: Tensor) -> None:
        if self._squares is not None and name in self._rows:
            self._squares[self._rows[name], 0] += self._square(gradient)
            self._before[name] = local(self._weights[name]).clone()

    def finish(self) -> Figures:
        """Sums the squares over the ranks. All ranks call it together, after the update."""
        squares, self._squares = self._squares, None
        if squares is None:
            return dict
        for name, row in self._rows.items():
            after = local(self._weights[name])
            squares[row, 1] += self._square(after)
            if name in self._before:  # a frozen weight has no gradient and no update
                squares[row, 2] += self._square(self._before.pop(name).sub_(after))
        if dist.get_world_size() > 1:
            dist.all_reduce(squares)
        return functools.partial(self._figures, squares)

    def _square(self, shard: Tensor) -> Tensor:
        # Row by row, which is as exact as float64 throughout, without a wide copy.
        return torch.linalg.vector_norm(shard, dim=-1).double().square().sum().to(self._device)

    def _figures(self, squares: Tensor) -> dict[str, float]:
        rows = zip(self._parts, squares.sqrt().tolist(), strict=True)
        return {f"{part}/{name}": norm for part, norms in rows for name, norm in zip(_NORMS, norms, strict=True)}


def _part_of(name: str, description: ModelDescription) -> str:
    if (layer := description.layer_of(name)) is not None:
        return f"layers/{layer}"
    return "embedding" if description.unit_of(name) == description.embedding else "output"
