"""The runs that a law is fitted to, wherever they come from."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_EPOCHS = 4  # up to which repeated data is nearly as good as new (Muennighoff et al., 2023)
_LISTED = 8


class Result(NamedTuple):
    """One run. Those of one size and budget that have the same `setting` differ only in their seeds."""

    name: str
    parameters: float
    tokens: float
    flops: float
    loss: float  # not finite if it diverged
    setting: Hashable = ()


@dataclass(frozen=True)
class Runs:
    """Holds one entry in each array for each pair of a size and a budget."""

    source: str
    names: list[str]
    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray
    notes: list[str]  # on what the source holds beside these
    epoch_tokens: float | None = None  # after this many, the runs' data begins to repeat

    def __len__(self) -> int:
        return len(self.names)

    @property
    def counts_own_flops(self) -> bool:
        return not np.allclose(self.flops, 6 * self.parameters * self.tokens, rtol=1e-9)

    def flops_per_token(self, parameters: np.ndarray | float) -> np.ndarray:
        """Interpolates the runs' own ratio to 6 N. Beyond their sizes, the ratio stays that of the nearest."""
        sizes, size_of = np.unique(np.log(self.parameters), return_inverse=True)
        ratios = np.bincount(size_of, np.log(self.flops / (self.parameters * self.tokens))) / np.bincount(size_of)
        return parameters * np.exp(np.interp(np.log(parameters), sizes, ratios))


def best_runs(source: str, results: Sequence[Result], notes: Iterable[str] = (), rounding: float = 0) -> Runs:
    """Keeps, for each size and budget, the setting with the best mean loss. One diverged seed rules a setting out.

    Token counts that are at most the share `rounding` apart are one budget.
    """
    groups: dict[tuple[float, float], dict[Hashable, list[Result]]] = defaultdict(lambda: defaultdict(list))
    size = budget = 0.0
    for result in sorted(results, key=lambda result: (result.parameters, result.tokens)):
        if result.parameters != size or result.tokens > (1 + rounding) * budget:
            size, budget = result.parameters, result.tokens
        groups[size, budget][result.setting].append(result)
    means = ([_mean(seeds) for seeds in settings.values()] for settings in groups.values())
    best = [min(own, key=lambda result: result.loss) for own in means]
    kept = [result for result in best if math.isfinite(result.loss)]

    notes = list(notes)
    if diverged := [result.name for result in results if not math.isfinite(result.loss)]:
        notes.append(f"Diverged, and left out with any other seeds of the same setting: {listed(diverged)}.")
    if any(len(settings) > 1 for settings in groups.values()):
        notes.append("Where one size and budget has several settings, the best one counts.")
    if any(len(seeds) > 1 for settings in groups.values() for seeds in settings.values()):
        notes.append("Repeats of one setting, such as its seeds, count as their mean.")
    columns = np.array([(each.parameters, each.tokens, each.flops, each.loss) for each in kept], float).reshape(-1, 4)
    parameters, tokens, flops, loss = columns.T
    return Runs(source, [each.name for each in kept], parameters, tokens, flops, loss, notes)


def _mean(seeds: Sequence[Result]) -> Result:
    loss = statistics.fmean(result.loss if math.isfinite(result.loss) else math.inf for result in seeds)
    return seeds[0]._replace(loss=loss)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
