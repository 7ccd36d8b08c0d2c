"""Distillation's divergence from a teacher's logits to the student's, on a chunk of tokens and a shard of columns.

Both softmaxes cover the ids that both vocabularies have, so rows that only pad one of them play no part.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.kernels.exact_sums import on_grid
from torchtitan.kernels.options import divergence_rows


def _wide(tensor: Tensor) -> Tensor:
    """Returns a copy in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _log_softmax(logits: Tensor, temperature: float, log_total: Tensor) -> Tensor:
    scaled = _wide(logits) if temperature == 1 else _wide(logits).mul_(1 / temperature)
    return scaled.sub_(log_total[:, None])


def tempered_total(log_total: Callable[[Tensor], Tensor], logits: Tensor, temperature: float) -> Tensor:
    return log_total(logits if temperature == 1 else _wide(logits).mul_(1 / temperature))


def blend(
    logits: Tensor, theirs: Tensor, totals: Tensor, factors: Tensor, columns: Tensor, weight: float, temperature: float
) -> Tensor:
    """Overwrites the student's logits with the objective's gradient, and returns each row's part of the divergence.

    `totals` [rows, 3] are the log totals of the student, of the student at the temperature, and of the teacher at it.
    `factors` multiply the cross-entropy's softmax, and `columns` are the labels, or negative where none is here.
    """
    shared, pull = theirs.size(1), weight * temperature
    log_p = _log_softmax(theirs, temperature, totals[:, 2])
    log_q = _log_softmax(logits[:, :shared], temperature, totals[:, 1])
    p = log_p.exp()
    divergence = log_p.sub_(log_q).mul_(p).sum(1)
    q = log_q.exp_()
    if temperature == 1 and shared == logits.size(1):  # the two softmaxes are then proportional
        gradient = q.mul_((factors * (totals[:, 1] - totals[:, 0]).nan_to_num().exp() + pull)[:, None])
        gradient.sub_(p, alpha=pull)
    else:
        gradient = _log_softmax(logits, 1, totals[:, 0]).exp_().mul_(factors[:, None])
        gradient[:, :shared].add_(q.sub_(p), alpha=pull)
    at = columns[:, None]
    if torch.compiler.is_compiling():  # it fuses a comparison into the same pass, but not a scatter
        gradient = gradient - (1 - weight) * (torch.arange(logits.size(1), device=logits.device) == at)
    else:
        gradient.scatter_(1, at.clamp(min=0), gradient.gather(1, at.clamp(min=0)) - (1 - weight) * (at >= 0))
    logits.copy_(gradient)
    return divergence


@dataclass
class Divergence:
    """Makes the loss's gradient that of (1 - weight) * cross-entropy + weight * T² * KL. The loss keeps its value."""

    weight: float
    temperature: float
    total: Tensor  # of the divergence over this rank's columns, since it was last cleared
    exact_scale: Tensor | None = None  # if set, each part of the total is scaled by it and rounded to the grid
    used: bool = False
    # The two passes over the logits, which the compiler may replace.
    tempered_total: Callable[[Callable[[Tensor], Tensor], Tensor, float], Tensor] = tempered_total
    blend: Callable[..., Tensor] = blend
    is_fused: bool = False  # whether they are compiled, and so make no float32 copies

    def record(self, terms: Tensor) -> None:
        part = terms.detach().sum()
        self.total.add_(part if self.exact_scale is None else on_grid(part * self.exact_scale))
        self.used = True

    def _blocks(self, logits: Tensor) -> Iterator[slice]:
        rows = len(logits) if self.is_fused else divergence_rows(logits.size(1), logits.device.type)
        return (slice(start, start + rows) for start in range(0, len(logits), rows))

    def log_totals(self, log_total: Callable[[Tensor], Tensor], logits: Tensor, theirs: Tensor, own: Tensor) -> Tensor:
        """Returns [2, rows]: both models' log totals at the temperature. `own` is the student's plain one."""
        if not theirs.size(1):  # this shard holds only padding
            return torch.full_like(own, -torch.inf).expand(2, -1)

        def total(each: Tensor) -> Tensor:
            if self.temperature == 1:
                return self.tempered_total(log_total, each, 1)
            return torch.cat([self.tempered_total(log_total, each[at], self.temperature) for at in self._blocks(each)])

        is_plain = self.temperature == 1 and theirs.shape == logits.shape
        return torch.stack([own if is_plain else total(logits[:, : theirs.size(1)]), total(theirs)])

    def to_gradient(
        self, logits: Tensor, theirs: Tensor, totals: Tensor, counted: Tensor, columns: Tensor, factors: Tensor | None
    ) -> None:
        """Works as `Softmax.to_gradient` does, given `totals` [3, rows] over all the shards."""
        # An infinite total gives a token that does not count a softmax of zero.
        totals = totals.where(counted, torch.inf).T.contiguous()
        factors = (torch.ones_like(totals[:, 0]) if factors is None else factors) - self.weight
        parts = [
            self.blend(logits[at], theirs[at], totals[at], factors[at], columns[at], self.weight, self.temperature)
            for at in self._blocks(logits)
        ]
        self.record(torch.cat(parts).where(counted, 0))

    def gradient_only(self, logits: Tensor, theirs: Tensor, counted: Tensor, cross_entropy: Tensor) -> Tensor:
        """This is the reference implementation. Its value is 0, and it joins the summed `cross_entropy` of `logits`."""
        log_p, log_q = (
            (_wide(each) / self.temperature).log_softmax(-1) for each in (theirs, logits[..., : theirs.size(-1)])
        )
        self.record(terms := (log_p.exp() * (log_p - log_q)).sum(-1) * counted)
        change = self.weight * (self.temperature**2 * terms.sum() - cross_entropy)
        return change - change.detach()


class SoftTargets(NamedTuple):
    """What makes the teacher's logits for the tokens of one microbatch."""

    divergence: Divergence
    hidden: Tensor  # [tokens, the teacher's dim]
    # The rows of the teacher's output layer for the student's columns on this rank, as far as both vocabularies go.
    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    start: int = 0  # the id of the first of those rows

    def of_rows(self, rows: Tensor | slice) -> "SoftTargets":
        return self._replace(hidden=self.hidden[rows])
