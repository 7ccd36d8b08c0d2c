"""The speed targets, and the table that sets one run's figures beside them."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.sides import BASELINES, OTHER_DTYPES

SPEED_UP = dict.fromkeys("SVMEDX", 2.0) | {"H": 1.7}
MEMORY = {"S": 0.7, "V": 0.45, "M": 0.8, "E": 0.8, "D": 0.52, "X": 0.64, "H": 0.6}
SHARE_OF_LIMIT = {"S": 0.72, "M": 0.8, "D": 0.68}
DEFAULT_DTYPE = 0.95


class Result(NamedTuple):
    seconds: float
    peak_memory: int
    rounds: list[float]  # the median step of each

    def speed_up(self, baseline: "Result") -> str:
        """Formats the speed-up, with its range over the rounds."""
        ratios = [theirs / ours for theirs, ours in zip(baseline.rounds, self.rounds, strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if self is not baseline and len(ratios) > 1 else ""
        return f"{baseline.seconds / self.seconds:.2f}{spread}"


def fastest_baseline(sides: Mapping[str, Result]) -> str | None:
    return min((side for side in BASELINES if side in sides), key=lambda side: sides[side].seconds, default=None)


class Comparison(NamedTuple):
    sides: Mapping[str, Result]
    seconds_at_limit: float

    def figures(self) -> dict[str, str]:
        baseline = fastest_baseline(self.sides)
        assert baseline is not None
        ours, theirs = self.sides["torchtitan"], self.sides[baseline]
        figures = {
            "Speed-up": ours.speed_up(theirs),
            "The faster loop": baseline,
            "Peak memory": f"{ours.peak_memory / theirs.peak_memory:.2f}",
            "Share of the limit": f"{self.seconds_at_limit / ours.seconds:.0%}",
            "That loop's share": f"{self.seconds_at_limit / theirs.seconds:.0%}",
        }
        if others := [self.sides[side].seconds for side in OTHER_DTYPES if side in self.sides]:
            figures["Default dtype over the faster"] = f"{min(ours.seconds, *others) / ours.seconds:.2f}"
        return figures


def print_targets(comparisons: Mapping[str, Comparison]) -> None:
    shapes = {name: each.figures() for name, each in comparisons.items()}
    targets: dict[str, Mapping[str, object]] = {
        "Speed-up": SPEED_UP,
        "Peak memory": MEMORY,
        "Share of the limit": {name: f"{share:.0%}" for name, share in SHARE_OF_LIMIT.items()},
        "Default dtype over the faster": dict.fromkeys(shapes, DEFAULT_DTYPE),
    }
    print("\nBeside the targets\n\n| |", " | ".join(shapes), "|\n|-|" + "-|" * len(shapes))
    for measure in dict.fromkeys(measure for figures in shapes.values() for measure in figures):
        print(f"| **{measure}** |", " | ".join(figures.get(measure, "") for figures in shapes.values()), "|")
        if measure in targets:
            print("| Target |", " | ".join(str(targets[measure].get(name, "")) for name in shapes), "|")


def print_comparison(sides: Mapping[str, Result], tokens: int, speed_up: float, memory: float) -> None:
    """Prints each side's figures, and ours over the faster loop's beside those two targets."""
    print("| Loop | Step, s | Tokens/s | Peak memory, MB |\n|-|-|-|-|")
    for side, (seconds, peak, _) in sides.items():
        print(f"| {side} | {seconds:.3f} | {tokens / seconds:,.0f} | {peak / 1e6:,.0f} |")
    if (ours := sides.get("torchtitan")) and (name := fastest_baseline(sides)):
        theirs = sides[name]
        print(f"\nOver {name}, the speed-up is {ours.speed_up(theirs)}, for a target of {speed_up}.")
        print(
            f"The peak memory is {ours.peak_memory / theirs.peak_memory:.2f} of that loop's, for a target of {memory}."
        )
