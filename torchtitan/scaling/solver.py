"""Minimises a Huber loss on the logarithm of the law, for many starts or resamples at once.

A row of coefficients is (E, A, B, alpha, beta) in units of the runs' geometric means, where all five are near 1.
"""

import itertools

import numpy as np

from torchtitan.scaling.law import Law
from torchtitan.scaling.runs import Runs

HUBER_DELTA = 1e-3
MIN_EXPONENT, MAX_EXPONENT = 0.01, 3.0
_LOWER = np.array([0, 0, 0, MIN_EXPONENT, MIN_EXPONENT])
_UPPER = np.array([np.inf, np.inf, np.inf, MAX_EXPONENT, MAX_EXPONENT])
_FIRST_EXPONENTS = (0.05, 0.1, 0.2, 0.35, 0.6, 1.0, 1.8)
_MAX_ITERATIONS = 400
_TOLERANCE = 1e-9
_MAX_DAMPING = 1e6


class Solver:
    def __init__(self, runs: Runs) -> None:
        logs = np.log([runs.parameters, runs.tokens, runs.loss])
        self._units = np.exp(logs.mean(axis=1))
        self._log_size, self._log_tokens, self._log_loss = logs - logs.mean(axis=1, keepdims=True)

    def law(self, row: np.ndarray) -> Law:
        (size, tokens, loss), (floor, a, b, alpha, beta) = self._units.tolist(), row.tolist()
        return Law(E=floor * loss, A=a * loss * size**alpha, alpha=alpha, B=b * loss * tokens**beta, beta=beta)

    def best(self) -> np.ndarray:
        """Returns the best row that any start leads to."""
        starts = np.array([self._start(*pair) for pair in itertools.product(_FIRST_EXPONENTS, repeat=2)])
        counts = np.ones((len(starts), len(self._log_loss)))
        rows = self.descend(starts, counts)
        return rows[self._cost(rows, counts).argmin()]

    def descend(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Runs Levenberg-Marquardt from each of `starts` (rows, 5). `counts` (rows, runs) weights each row's runs."""
        rows, damping = starts.copy(), np.ones(len(starts))
        cost, live = self._cost(rows, counts), np.arange(len(rows))
        for _ in range(_MAX_ITERATIONS):
            tried = self._step(rows[live], counts[live], damping[live])
            gain = cost[live] - self._cost(tried, counts[live])
            better = gain > 0
            settled = better & (gain < _TOLERANCE * cost[live]) & (damping[live] <= 1)
            rows[live[better]] = tried[better]
            cost[live[better]] -= gain[better]
            damping[live] = np.maximum(damping[live] * np.where(better, 1 / 3, 4), 1e-6)
            live = live[~settled & (damping[live] < _MAX_DAMPING)]
            if not len(live):
                break
        return rows

    def _start(self, alpha: float, beta: float) -> np.ndarray:
        """With these exponents the law is linear, so least squares gives the other coefficients."""
        terms = np.exp([np.zeros_like(self._log_size), -alpha * self._log_size, -beta * self._log_tokens])
        linear = np.linalg.lstsq((terms / np.exp(self._log_loss)).T, np.ones_like(self._log_loss), rcond=None)[0]
        return np.array([*linear.clip(1e-3, 1), alpha, beta])

    def _terms(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns N^-alpha, D^-beta and the loss, each as (rows, runs)."""
        floor, a, b, alpha, beta = rows.T[:, :, None]
        by_size, by_tokens = np.exp(-alpha * self._log_size), np.exp(-beta * self._log_tokens)
        return by_size, by_tokens, np.maximum(floor + a * by_size + b * by_tokens, 1e-30)

    def _cost(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        errors = np.abs(np.log(self._terms(rows)[2]) - self._log_loss)
        quadratic = np.minimum(errors, HUBER_DELTA)
        return (counts * quadratic * (errors - quadratic / 2)).sum(axis=1)

    def _step(self, rows: np.ndarray, counts: np.ndarray, damping: np.ndarray) -> np.ndarray:
        by_size, by_tokens, loss = self._terms(rows)
        errors = np.log(loss) - self._log_loss
        by_alpha, by_beta = -rows[:, 1:2] * self._log_size * by_size, -rows[:, 2:3] * self._log_tokens * by_tokens
        jacobian = np.stack([np.ones_like(loss), by_size, by_tokens, by_alpha, by_beta], axis=1) / loss[:, None]
        weights = HUBER_DELTA / np.maximum(np.abs(errors), HUBER_DELTA)
        gradient = (jacobian @ (counts * weights * errors)[:, :, None])[:, :, 0]
        # A coefficient that presses against its bound stays there.
        free = ~(((rows <= _LOWER) & (gradient > 0)) | ((rows >= _UPPER) & (gradient < 0)))
        jacobian *= free[:, :, None]
        # The Huber loss has no curvature beyond its delta. Damping lends it some: at 1, this is reweighted least
        # squares, which is safe but slow, and near 0 it is Newton's method.
        curvature = counts * np.where(weights < 1, weights * damping[:, None], np.maximum(damping, 1)[:, None])
        hessian = (jacobian * curvature[:, None]) @ jacobian.transpose(0, 2, 1)
        hessian += (1e-12 + 1e-7 * damping[:, None, None]) * np.eye(5)
        step = np.linalg.solve(hessian, (gradient * free)[:, :, None])[:, :, 0]
        return (rows - step).clip(_LOWER, _UPPER)
