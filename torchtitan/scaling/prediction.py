"""What a fitted law expects of a run that has not been made."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchtitan.scaling.fit import Fit, Interval, interval_of
from torchtitan.scaling.law import Law
from torchtitan.scaling.runs import Runs

_GRID, _ZOOMS = 200, 4


class Prediction(NamedTuple):
    parameters: int
    tokens: int
    flops: float
    loss: float
    interval: Interval  # for the loss of one run, so it covers the runs' scatter as well as the doubt in the law
    extrapolation: dict[str, float]  # each quantity over the nearest that any run has, which is 1 within their range
    epochs: float | None  # of the runs' data, if its size is known


def predict(fit: Fit, parameters: float, tokens: float) -> Prediction:
    runs = fit.runs
    flops, loss = float(runs.flops_per_token(parameters) * tokens), float(fit.law.loss(parameters, tokens))
    resampled = np.array([law.loss(parameters, tokens) for law in fit.resampled]) * fit.scatter
    extrapolation = {
        "flops": _beyond(flops, runs.flops),
        "parameters": _beyond(parameters, runs.parameters),
        "tokens": _beyond(tokens, runs.tokens),
        "tokens_per_parameter": _beyond(tokens / parameters, runs.tokens / runs.parameters),
    }
    interval, epochs = interval_of(resampled, loss), runs.epoch_tokens and tokens / runs.epoch_tokens
    return Prediction(round(parameters), round(tokens), flops, loss, interval, extrapolation, epochs)


def _beyond(value: float, known: np.ndarray) -> float:
    return float(value / np.clip(value, known.min(), known.max()))


def tokens_for(runs: Runs, flops: float, parameters: float) -> float:
    return float(flops / runs.flops_per_token(parameters))


def size_for(runs: Runs, flops: float, tokens: float) -> float:
    return _best_size(lambda sizes: np.abs(np.log(runs.flops_per_token(sizes) * tokens / flops)), flops)


def optimal_size(law: Law, runs: Runs, flops: float) -> float:
    """There is a closed form only if a token costs 6 N, and small models are far from that."""
    return _best_size(lambda sizes: law.loss(sizes, flops / runs.flops_per_token(sizes)), flops)


def optimum(fit: Fit, flops: float) -> Prediction:
    size = optimal_size(fit.law, fit.runs, flops)
    return predict(fit, size, tokens_for(fit.runs, flops, size))


def optimal_sizes(fit: Fit, flops: float) -> Interval:
    """Returns the interval of the best size for that budget."""
    sizes = [optimal_size(law, fit.runs, flops) for law in fit.resampled]
    return interval_of(sizes, optimal_size(fit.law, fit.runs, flops))


def _best_size(cost: Callable[[np.ndarray], np.ndarray], flops: float) -> float:
    low, high = 0.0, np.log(flops / 6)
    for _ in range(_ZOOMS):
        logs = np.linspace(low, high, _GRID)
        best = int(cost(np.exp(logs)).argmin())
        low, high = logs[max(best - 1, 0)], logs[min(best + 1, _GRID - 1)]
    return float(np.exp(logs[best]))
