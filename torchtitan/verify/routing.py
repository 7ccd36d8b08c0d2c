"""Compares the routing of a sparse model on a layout with that of one process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A decision is a near tie if its margin is below this share of the token's best score.
NEAR_TIE = {"float32": 1e-3, "bfloat16": 0.1, "float8": 0.3}


class Routes(NamedTuple):
    """One sequence's routing in one step. By layer, [seq, top_k + 1] has each token's experts and their margin."""

    labels: np.ndarray
    layers: dict[int, np.ndarray]


@dataclass(frozen=True)
class RoutingTrace:
    """One rank's routing. A replay records only the reference's margins at the tokens whose choices differ."""

    steps: list[list[Routes]] = field(default_factory=list)
    flipped: list[float] = field(default_factory=list)
    decisions: list[int] = field(default_factory=list)  # how many tokens each router call replayed
    losses: list[float] = field(default_factory=list)  # the auxiliary loss and the z-loss of each step
    buffers: dict[str, np.ndarray] = field(default_factory=dict)  # the biases and the counts, at the end


class RoutingComparison(NamedTuple):
    decisions: int
    near_ties: int  # that rounding flipped, which is no error
    wrong_choices: int
    max_margin: float  # of any decision that differs
    max_loss_error: float  # of a balancing loss, as a share of it
    unequal_buffers: list[str]

    def lines(self, limit: float) -> list[str]:
        flips = f"{self.near_ties} near ties flipped in {self.decisions:,} decisions, and were replayed"
        lines = [
            f"{'balancing':<15}{self.max_loss_error:.1e}  (limit {limit:.2g} of each loss)",
            f"{'routing':<15}{flips}",
        ]
        if self.wrong_choices:
            lines.append(
                f"{self.wrong_choices} decisions differ that were no near tie, by margins up to {self.max_margin:.1e}."
            )
        if self.unequal_buffers:
            lines.append(
                f"{len(self.unequal_buffers)} biases or counts differ. The first is {self.unequal_buffers[0]}."
            )
        return lines

    def holds(self, limit: float) -> bool:
        return not (self.wrong_choices or self.unequal_buffers) and self.max_loss_error <= limit


def compare_routing(reference: RoutingTrace, ranks: Sequence[RoutingTrace], precision: str) -> RoutingComparison:
    margins = [margin for rank in ranks for margin in rank.flipped]
    near_ties = sum(margin < NEAR_TIE[precision] for margin in margins)
    errors = [
        abs(found - expected) / (abs(expected) or 1) if math.isfinite(found) else math.inf
        for rank in ranks
        for found, expected in zip(rank.losses, reference.losses, strict=True)
    ]
    # The counts are whole numbers, and the biases follow from them alone.
    copies = {name: [rank.buffers[name] for rank in ranks if name in rank.buffers] for name in reference.buffers}
    unequal = [
        name
        for name, found in copies.items()
        if not (found and all(np.array_equal(each, reference.buffers[name]) for each in found))
    ]
    decisions = sum(sum(rank.decisions) for rank in ranks)
    worst = max(margins, default=0.0)
    return RoutingComparison(decisions, near_ties, len(margins) - near_ties, worst, max(errors, default=0.0), unequal)
