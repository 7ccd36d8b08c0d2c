"""A fit and the answers to a user's questions, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchtitan.errors import InputError
from torchtitan.scaling.fit import CONFIDENCE, RESAMPLES, Fit, Interval
from torchtitan.scaling.law import Law, shown_number
from torchtitan.scaling.prediction import Prediction, optimal_sizes, optimum, predict, size_for, tokens_for
from torchtitan.scaling.runs import MAX_EPOCHS

_QUANTITIES = {"flops": "FLOPs", "tokens_per_parameter": "tokens per parameter"}


@dataclass(frozen=True)
class Summary:
    fit: Fit
    optimum: Prediction | None = None
    optimal_sizes: Interval | None = None
    prediction: Prediction | None = None  # of the size and tokens that were asked for

    def as_json(self) -> dict[str, Any]:
        fit, runs = self.fit, self.fit.runs
        columns = {"parameters": runs.parameters, "tokens": runs.tokens, "flops": runs.flops, "loss": runs.loss}
        rows = zip(runs.names, *(column.tolist() for column in (*columns.values(), fit.errors)), strict=True)
        answer = {
            **fit.law._asdict(),
            "intervals": {name: fit.interval(name) for name in Law._fields},
            "confidence": CONFIDENCE,
            "typical_error": fit.typical_error,
            "notes": list(fit.notes()),
        }
        if self.optimum:
            answer["optimum"] = self.optimum._asdict() | {"parameters_interval": self.optimal_sizes}
        if self.prediction:
            answer["prediction"] = self.prediction._asdict()
        return answer | {"runs": [dict(zip(("name", *columns, "error"), row, strict=True)) for row in rows]}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        fit, runs = self.fit, self.fit.runs
        yield f"{fit.law}, for N parameters and D tokens"
        yield (
            f"Fitted to {len(runs):,} runs of {runs.parameters.min():.3g} to {runs.parameters.max():.3g} parameters "
            f"and {runs.tokens.min():.3g} to {runs.tokens.max():.3g} tokens. The largest took {runs.flops.max():.3g} "
            f"FLOPs, {'by its own count' if runs.counts_own_flops else 'counted as 6 N D'}."
        )
        yield f"Half are within {fit.typical_error:.2%} of the law, and all within {abs(fit.errors).max():.2%}."
        yield f"\n{CONFIDENCE:.0%} intervals, from {RESAMPLES} resamples:"
        for name in Law._fields:
            yield f"  {name:<12}{' to '.join(map(shown_number, fit.interval(name)))}"
        if self.optimum:
            yield f"\nThe best run for {self.optimum.flops:.3g} FLOPs:"
            yield from _described(self.optimum, self.optimal_sizes)
        if self.prediction:
            yield f"\nThe run that you asked for, of {self.prediction.flops:.3g} FLOPs:"
            yield from _described(self.prediction)
        yield ""
        yield from fit.notes()


def summarize(fit: Fit, flops: float | None, parameters: float | None, tokens: float | None) -> Summary:
    """A budget asks for its optimum, and any two of the three for the loss of that run."""
    if flops and parameters and not tokens:
        tokens = tokens_for(fit.runs, flops, parameters)
    elif flops and tokens and not parameters:
        parameters = size_for(fit.runs, flops, tokens)
    if parameters and tokens and min(parameters, tokens) < 2:
        raise InputError(f"--flops {flops:g} is too little for that many parameters or tokens. Raise it.")
    prediction = predict(fit, parameters, tokens) if parameters and tokens else None
    if not flops:
        return Summary(fit, prediction=prediction)
    return Summary(fit, optimum(fit, flops), optimal_sizes(fit, flops), prediction)


def _described(run: Prediction, sizes: Interval | None = None) -> Iterator[str]:
    yield f"  parameters  {run.parameters:,}" + (f" ({sizes.low:.3g} to {sizes.high:.3g})" if sizes else "")
    yield f"  tokens      {run.tokens:,}, or {shown_number(run.tokens / run.parameters)} per parameter"
    yield f"  loss        {run.loss:.4f} ({run.interval.low:.4f} to {run.interval.high:.4f})"
    beyond = [
        f"{shown_number(factor)} times the {'most' if factor > 1 else 'fewest'} {_QUANTITIES.get(name, name)}"
        for name, factor in run.extrapolation.items()
        if abs(factor - 1) > 0.005
    ]
    if beyond:
        yield f"  It extrapolates to {', '.join(beyond)} of any run. Its interval assumes that the law holds there."
    else:
        yield "  It lies within the range of the runs."
    if run.epochs and run.epochs > MAX_EPOCHS:
        yield f"  It would take {shown_number(run.epochs)} epochs of the sweep's data. That loss needs more data."
