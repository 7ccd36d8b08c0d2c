"""Sorts the routed copies of tokens by expert, and sums them back. Neither uses atomics, so both repeat bit for bit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Permutation(NamedTuple):
    """A row is one token at one of its experts."""

    order: Tensor  # [rows]: each row's place in the flattened choices
    rows: Tensor  # [tokens, top_k]: each choice's row
    bounds: Tensor  # [experts + 1]: where each expert's rows begin

    @classmethod
    def of(cls, choices: Tensor, n_experts: int) -> "Permutation":
        experts, order = choices.flatten().sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        bounds = torch.searchsorted(experts, torch.arange(n_experts + 1, device=order.device))
        return cls(order, rows.view(choices.shape), bounds)

    def first(self, count: int) -> "Permutation":
        """Leaves out the choices of `n_experts`, which stand for none. The others number `count`."""
        return self._replace(order=self.order[:count])

    def tokens(self) -> Tensor:
        """Returns each row's token, as [rows]."""
        return self.order // self.rows.size(1)

    def experts(self) -> Tensor:
        """Returns each row's expert, as [rows]."""
        rows = torch.arange(len(self.order), device=self.order.device)
        return torch.searchsorted(self.bounds[1:], rows, right=True)

    def summed_by_expert(self, rows: Tensor) -> Tensor:
        """Sums [rows, width] to [experts, width]."""
        return F.embedding_bag(torch.arange(len(rows), device=rows.device), rows, self.bounds[:-1], mode="sum")

    def spread(self, x: Tensor) -> Tensor:
        """Copies [tokens, width] to [rows, width]."""
        return x.index_select(0, self.tokens())

    def summed(self, rows: Tensor) -> Tensor:
        """Sums [rows, width] to [tokens, width]."""
        if len(self.order) < self.rows.numel():
            places, indices = self.order.sort()
            starts = torch.arange(len(self.rows), device=places.device) * self.rows.size(1)
            return F.embedding_bag(indices, rows, torch.searchsorted(places, starts), mode="sum")
        if self.rows.size(1) == 1:
            return rows.index_select(0, self.rows[:, 0])
        return F.embedding_bag(self.rows, rows, mode="sum")

    def sorted(self, values: Tensor) -> Tensor:
        """Sorts one value for each choice, from [tokens, top_k] to [rows, 1]."""
        return values.flatten()[self.order, None]

    def unsorted(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.rows.numel()).index_copy_(0, self.order, values.flatten()).view(self.rows.shape)


class Presorted(Permutation):
    """Stands for tokens of one choice each that are sorted by expert already, so it copies no rows."""

    @classmethod
    def within(cls, bounds: Tensor, count: int) -> "Presorted":
        order = torch.arange(count, device=bounds.device)
        return cls(order, order[:, None], bounds)

    def spread(self, x: Tensor) -> Tensor:
        return x

    def summed(self, rows: Tensor) -> Tensor:
        return rows
