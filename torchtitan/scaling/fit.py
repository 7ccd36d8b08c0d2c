"""Fits the law with a bootstrap, and refuses runs that do not determine it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.errors import InputError, count_of
from torchtitan.scaling.law import Law
from torchtitan.scaling.runs import Runs, listed
from torchtitan.scaling.solver import MAX_EXPONENT, MIN_EXPONENT, Solver

CONFIDENCE = 0.95
RESAMPLES = 400
MIN_LEVELS = 3  # a term's factor, its exponent and E take three values of its variable
MIN_RUNS = 8
MAX_RUNS = 5000
_SAME_LEVEL = 1.1  # values within this factor count as one
_MIN_BREADTH = 1.25  # the factor by which the tokens must vary beside the size
_MAX_EXPONENT_DOUBT = 1  # the width of its interval
_MIN_EFFECT = 1e-4  # of a term over all the runs, as a share of the loss
_MAX_TYPICAL_ERROR = 0.05
_OUTLIER_ERROR, _OUTLIER_FACTOR = 0.02, 10
_BLOWN_UP = 1.25  # times the median loss of the runs that have no more parameters and no more tokens
_BLOWN_UP_ANYWHERE = 5  # times the median loss of all runs, for one with too few of those
_MOST_BLOWN_UP = 0.2  # of the runs. With more, the fault is not that of a few.


class Interval(NamedTuple):
    low: float
    high: float


def interval_of(resampled: Sequence[float] | np.ndarray, estimate: float) -> Interval:
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return Interval(min(low, estimate), max(high, estimate))


@dataclass(frozen=True)
class Fit:
    runs: Runs
    law: Law
    resampled: list[Law]
    scatter: np.ndarray  # for each resample, the loss of a run that it left out, over the loss that it expects

    @property
    def errors(self) -> np.ndarray:
        """Each run's loss, as a share above the law's."""
        return self.runs.loss / self.law.loss(self.runs.parameters, self.runs.tokens) - 1

    @property
    def typical_error(self) -> float:
        return float(np.median(np.abs(self.errors)))

    def interval(self, name: str) -> Interval:
        return interval_of([getattr(law, name) for law in self.resampled], getattr(self.law, name))

    def notes(self) -> Iterator[str]:
        yield from self.runs.notes
        errors, limit = self.errors, max(_OUTLIER_ERROR, _OUTLIER_FACTOR * self.typical_error)
        if far := [index for index in np.argsort(-np.abs(errors)) if abs(errors[index]) > limit]:
            names = [f"{self.runs.names[index]} ({errors[index]:+.1%})" for index in far]
            yield f"Far from the law, and so of little weight in it: {listed(names)}."
        if self.interval("E").low == 0:
            yield "The runs show no floor, since E may be 0. Far beyond them, expect a higher loss than the law's."


def fit_law(runs: Runs) -> Fit:
    """Fits the law, and again to each of the resamples, which are the same on every call."""
    runs = _without_blown_up(runs) if len(runs) <= MAX_RUNS else runs
    if fault := _design_fault(runs.parameters, runs.tokens) or _count_fault(len(runs)):
        raise _refusal(runs, fault)
    solver, generator = Solver(runs), np.random.default_rng(0)
    best = solver.best()
    counts = np.array([_resample(runs, generator) for _ in range(RESAMPLES)])
    laws = [solver.law(row) for row in solver.descend(np.tile(best, (RESAMPLES, 1)), counts)]
    unseen = [generator.choice(np.flatnonzero(own == own.min())) for own in counts]
    expected = [law.loss(runs.parameters[run], runs.tokens[run]) for law, run in zip(laws, unseen, strict=True)]
    fit = Fit(runs, solver.law(best), laws, runs.loss[unseen] / expected)
    if fault := next(_fit_faults(fit), None):
        raise _refusal(runs, fault)
    return fit


def _without_blown_up(runs: Runs) -> Runs:
    """Leaves out runs that diverged to a finite loss. At a ladder's corner, one would pull many resamples with it."""

    def has_blown_up(at: int) -> bool:
        lesser = runs.loss[(runs.parameters <= runs.parameters[at]) & (runs.tokens <= runs.tokens[at])]
        limit = _BLOWN_UP * np.median(lesser) if len(lesser) > 2 else _BLOWN_UP_ANYWHERE * np.median(runs.loss)
        return bool(runs.loss[at] > limit)

    blown = [at for at in range(len(runs)) if has_blown_up(at)]
    if not 0 < len(blown) <= _MOST_BLOWN_UP * len(runs):
        return runs
    note = f"With so high a loss that it counts as diverged, and left out: {listed([runs.names[at] for at in blown])}."
    parameters, tokens, flops, loss = np.delete([runs.parameters, runs.tokens, runs.flops, runs.loss], blown, axis=1)
    names = [name for at, name in enumerate(runs.names) if at not in blown]
    return Runs(runs.source, names, parameters, tokens, flops, loss, [*runs.notes, note], runs.epoch_tokens)


def _refusal(runs: Runs, fault: str) -> InputError:
    return InputError(" ".join([f"{runs.source} does not determine a law: {fault}", *runs.notes]))


def _resample(runs: Runs, generator: np.random.Generator) -> np.ndarray:
    """Returns how often each run is drawn. Runs that could not determine a law by themselves are drawn again."""
    while True:
        counts = np.bincount(generator.integers(len(runs), size=len(runs)), minlength=len(runs))
        drawn = counts > 0
        if drawn.sum() >= len(Law._fields) and not _design_fault(runs.parameters[drawn], runs.tokens[drawn]):
            return counts


def _levels(values: np.ndarray) -> int:
    """Counts the values that clearly differ, up to `MIN_LEVELS`."""
    count = 0
    while len(values) and count < MIN_LEVELS:
        values, count = values[values > _SAME_LEVEL * values.min()], count + 1
    return count


def _count_fault(count: int) -> str | None:
    if count > MAX_RUNS:
        return f"it has {count:,} runs, and the limit is {MAX_RUNS:,}. Give only each run's final loss."
    if count < MIN_RUNS:
        return (
            f"it has {count} pairs of a size and a budget, and five coefficients with their intervals need {MIN_RUNS}. "
            "Add sizes, or values of training.tokens_per_parameter."
        )
    return None


def _design_fault(parameters: np.ndarray, tokens: np.ndarray) -> str | None:
    apart = f"and a fit needs {MIN_LEVELS} that are over {_SAME_LEVEL - 1:.0%} apart"
    if (sizes := _levels(parameters)) < MIN_LEVELS:
        return f"it has {count_of(sizes, 'model size')}, {apart}. Add sizes, each about twice the one before."
    advice = "Train each size on several budgets, such as training.tokens_per_parameter = 5, 10, 20 and 40."
    if (budgets := _levels(tokens)) < MIN_LEVELS:
        return f"it has {count_of(budgets, 'token count')}, {apart}. {advice}"
    sizes_in_logs, tokens_in_logs = (np.log(values) - np.log(values).mean() for values in (parameters, tokens))
    slope = sizes_in_logs @ tokens_in_logs / (sizes_in_logs @ sizes_in_logs)
    if np.ptp(tokens_in_logs - slope * sizes_in_logs) < np.log(_MIN_BREADTH):
        same = {1: "has the same tokens per parameter", -1: "has the same FLOPs"}.get(round(slope, 1))
        cause = f"every run {same or 'has tokens that follow from its size'}"
        return f"{cause}, so the effects of size and of tokens cannot be told apart. {advice}"
    return None


def _fit_faults(fit: Fit) -> Iterator[str]:
    runs, law = fit.runs, fit.law
    if fit.typical_error > _MAX_TYPICAL_ERROR:
        yield (
            f"half of its losses are over {fit.typical_error:.0%} from the best law. Check that they are final "
            "losses of one recipe, on one held-out set."
        )
    terms = (("A", "alpha", runs.parameters, "size"), ("B", "beta", runs.tokens, "token count"))
    for factor, exponent, values, what in terms:
        advice = f"Widen the range of {what}s, average more seeds, and check that the learning rate suits each run."
        value, (low, high) = getattr(law, exponent), fit.interval(exponent)
        factors, powers = np.array(
            [(getattr(each, factor), getattr(each, exponent)) for each in (law, *fit.resampled)]
        ).T
        effects = factors * (values.min() ** -powers - values.max() ** -powers)
        if interval_of(effects[1:], effects[0]).low < _MIN_EFFECT * runs.loss.min():
            yield f"the loss does not clearly fall as the {what} grows. {advice}"
        if not MIN_EXPONENT < value < MAX_EXPONENT:
            yield f"{exponent} ends at its bound of {value:g}. {advice}"
        if high - low > _MAX_EXPONENT_DOUBT or high >= MAX_EXPONENT:
            yield f"{exponent} could be anything from {low:.2g} to {high:.2g}. {advice}"
