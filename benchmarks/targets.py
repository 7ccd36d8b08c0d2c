"""The speed targets, and the table that sets one run's figures beside them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from benchmarks.sides import BASELINE
from torchtitan.kernels.native import library
from torchtitan.runtime.device import dtype_name, is_amd

SPEED_UPS = {
    "Intel with AVX-512": {"S": 1.65, "V": 1.8, "M": 1.4, "E": 1.7},
    "AMD Zen 4 or later": {"S": 2.1, "V": 2.4, "M": 1.75, "E": 1.9},
}
MEMORY = {"S": 0.7, "V": 0.45, "M": 0.8, "E": 0.8}
SHARE_OF_LIMIT = {"S": 0.72, "M": 0.8}
DEFAULT_DTYPE = 0.95


class Result(NamedTuple):
    seconds: float
    peak_memory: int
    rounds: list[float]  # the median step of each

    def speed_up(self, baseline: "Result") -> str:
        """With its range over the rounds."""
        ratios = [theirs / ours for theirs, ours in zip(baseline.rounds, self.rounds, strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (self is not baseline and len(ratios) > 1)
        return f"{baseline.seconds / self.seconds:.2f}{spread}"


class Comparison(NamedTuple):
    sides: Mapping[str, Result]
    seconds_at_limit: float

    def figures(self) -> dict[str, str]:
        ours, theirs = self.sides["torchtitan"], self.sides[BASELINE]
        figures = {
            "Speed-up": ours.speed_up(theirs),
            "Peak memory": f"{ours.peak_memory / theirs.peak_memory:.2f}",
            "Share of the limit": f"{self.seconds_at_limit / ours.seconds:.0%}",
        }
        if compiled := self.sides.get(f"{BASELINE}-compiled"):
            figures["Speed-up over the compiled loop"] = ours.speed_up(compiled)
        if narrow := self.sides.get("torchtitan-bfloat16"):
            default = narrow if dtype_name("auto", torch.device("cpu")) == "bfloat16" else ours
            figures["Default dtype over the faster"] = f"{min(ours.seconds, narrow.seconds) / default.seconds:.2f}"
        return figures


def print_targets(comparisons: Mapping[str, Comparison]) -> None:
    shapes = {name: each.figures() for name, each in comparisons.items()}
    own = library.target() == "AVX512" and list(SPEED_UPS)[is_amd()]
    targets: dict[str, dict[str, Mapping[str, object]]] = {
        "Speed-up": {f"Target on {name}": row for name, row in SPEED_UPS.items() if own in (name, False)},
        "Peak memory": {"Target": MEMORY},
        "Share of the limit": {"Target": {name: f"{share:.0%}" for name, share in SHARE_OF_LIMIT.items()}},
        "Default dtype over the faster": {"Target": dict.fromkeys(shapes, DEFAULT_DTYPE)},
    }
    print("\nBeside the targets\n\n| |", " | ".join(shapes), "|\n|-|" + "-|" * len(shapes))
    for measure in dict.fromkeys(measure for figures in shapes.values() for measure in figures):
        found = {name: figures.get(measure, "") for name, figures in shapes.items()}
        for label, row in {f"**{measure}**": found, **targets.get(measure, {})}.items():
            print(f"| {label} |", " | ".join(str(row.get(name, "")) for name in shapes), "|")
