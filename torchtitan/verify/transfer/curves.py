"""Fits each measure to a power of the width or the depth, and says which of them are not flat."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torchtitan.verify.transfer.plan import Axis, TransferPlan

Measure = Literal["update", "initial value", "decay", "epsilon", "activation"]
Measures = Mapping[tuple[str, Measure], float]  # of one model, by the name of a tensor or an activation

# The exponents that count as flat. A wrong rule is off by 1/2 or more, and one for epsilon by 1.
LIMITS: dict[Measure, tuple[float, float]] = {
    "update": (-0.375, 0.25),  # in a narrow matrix, noise adds to the spectral norm of Adam's update
    "initial value": (-0.25, 0.25),
    "decay": (-0.25, 0.25),
    # At first, some gradients are sums of terms that are not yet aligned, and so is a part of the logits' change. Both
    # then vanish with an exponent of 1/2. A smaller epsilon does no harm.
    "epsilon": (-math.inf, 0.85),
    "activation": (-0.65, 0.4),
}
TITLES: dict[Measure, str] = {
    "update": "the update of",
    "initial value": "the initial value of",
    "decay": "a step's decay of",
    "epsilon": "epsilon over the gradient of",
    "activation": "the change in",
}
_MOST_FAULTS = 8


@dataclass(frozen=True)
class Curve:
    name: str
    measure: Measure
    axis: Axis
    sizes: Sequence[int]
    values: Sequence[float]

    @property
    def exponent(self) -> float:
        """The slope on logarithmic axes. It is NaN if a value is 0 or not finite."""
        if not all(0 < value < math.inf for value in self.values):
            return math.nan
        return statistics.linear_regression([*map(math.log, self.sizes)], [*map(math.log, self.values)]).slope

    @property
    def excess(self) -> float:
        """How far the exponent lies beyond its limits. It is negative within them."""
        low, high = LIMITS[self.measure]
        return math.inf if math.isnan(self.exponent) else max(low - self.exponent, self.exponent - high)

    def __str__(self) -> str:
        subject = f"{TITLES[self.measure]} {self.name}"
        if math.isnan(self.exponent):
            return f"{subject} is 0 or not finite at some {self.axis}"
        verb = "is flat" if self.excess <= 0 else "grows" if self.exponent > 0 else "vanishes"
        return f"{subject} {verb}, as {self.axis}^{self.exponent:.2f}"

    def as_json(self) -> dict[str, Any]:
        def finite(number: float) -> float | None:
            return number if math.isfinite(number) else None

        return vars(self) | {"values": [*map(finite, self.values)], "exponent": finite(self.exponent)}


@dataclass(frozen=True)
class TransferResult:
    curves: Sequence[Curve]

    @classmethod
    def of(cls, plan: TransferPlan, found: Sequence[Measures]) -> "TransferResult":
        """`found` is in the order of the plan's jobs. What is 0 at every size is left out."""
        by_size, curves = dict(zip(plan.jobs, found, strict=True)), []
        for axis, sizes in plan.axes.items():
            along = [width if axis == "width" else depth for width, depth in sizes]
            for key in dict.fromkeys(key for size in sizes for key in by_size[size]):
                if any(values := [by_size[size].get(key, 0.0) for size in sizes]):
                    curves.append(Curve(*key, axis, along, values))
        return cls(curves)

    @property
    def faults(self) -> list[Curve]:
        """The curves that are not flat: the updates first, and of each measure the worst first."""
        order = list(LIMITS)
        faults = (curve for curve in self.curves if curve.excess > 0)
        return sorted(faults, key=lambda curve: (order.index(curve.measure), -curve.excess))

    @property
    def ok(self) -> bool:
        return not self.faults

    def panels(self) -> dict[tuple[Axis, Measure], list[Curve]]:
        panels: dict[tuple[Axis, Measure], list[Curve]] = {}
        for curve in sorted(self.curves, key=lambda curve: (curve.axis != "width", list(LIMITS).index(curve.measure))):
            panels.setdefault((curve.axis, curve.measure), []).append(curve)
        return panels

    def lines(self) -> Iterator[str]:
        yield f"{'':<7}{'':<15}{'flat':>8}  {'exponent':>8}  nearest to its limit, or furthest beyond"
        for (axis, measure), curves in self.panels().items():
            worst, flat = max(curves, key=lambda curve: curve.excess), sum(curve.excess <= 0 for curve in curves)
            yield f"{axis:<7}{measure:<15}{f'{flat}/{len(curves)}':>8}  {worst.exponent:>+8.2f}  {worst.name}"
        faults = self.faults
        yield from (f"  {curve}" for curve in faults[:_MOST_FAULTS])
        if len(faults) > _MOST_FAULTS:
            yield f"  and {len(faults) - _MOST_FAULTS} more, which --json lists"

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "first_mismatch": None if self.ok else self.faults[0].name,
            "faults": [curve.as_json() for curve in self.faults],
            "curves": [curve.as_json() for curve in self.curves],
        }
