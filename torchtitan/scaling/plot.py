"""Draws the runs and their law: the loss against FLOPs, and each run's distance from the law."""

from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.observe.report.charts import COLOURS, style_axes, svg_document
from torchtitan.scaling.prediction import optimum
from torchtitan.scaling.summary import Summary

_MARK = "<!-- torchtitan fit -->"
_MAX_CURVES = 12  # with more sizes than this, only their runs are drawn
_POINTS = 24


def plot(summary: Summary) -> str:
    def draw(figure: Any) -> None:
        from matplotlib import cm, colors, ticker

        fit, runs = summary.fit, summary.fit.runs
        sizes = cm.ScalarMappable(colors.LogNorm(runs.parameters.min(), runs.parameters.max()), "viridis")
        losses, errors = figure.subplots(1, 2, width_ratios=(3, 2))
        _draw_losses(losses, summary, sizes)
        errors.axhline(0, color="black", linewidth=1)
        errors.scatter(runs.tokens, 100 * fit.errors, s=14, c=sizes.to_rgba(runs.parameters))
        errors.set(xscale="log", xlabel="tokens", ylabel="loss above the law's, %")
        if runs.tokens.max() < 100 * runs.tokens.min():  # the powers of ten alone would be too few
            errors.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        errors.xaxis.set(major_formatter=ticker.EngFormatter(sep=""), minor_formatter=ticker.NullFormatter())
        style_axes(losses)
        style_axes(errors)
        figure.colorbar(sizes, ax=errors, label="parameters")
        figure.suptitle(str(fit.law))

    return svg_document("fit", draw, (10, 4)).replace("<svg", f"{_MARK}\n<svg", 1)


def is_plot(file: Path) -> bool:
    with file.open("rb") as stream:
        return _MARK.encode() in stream.read(2**12)


def _draw_losses(axes: Any, summary: Summary, sizes: Any) -> None:
    fit, runs = summary.fit, summary.fit.runs
    axes.scatter(runs.flops, runs.loss, s=14, c=sizes.to_rgba(runs.parameters))
    distinct = np.unique(runs.parameters)
    for size in distinct if len(distinct) <= _MAX_CURVES else ():
        own = runs.tokens[runs.parameters == size]
        tokens = np.geomspace(own.min(), own.max(), _POINTS)
        axes.plot(runs.flops_per_token(size) * tokens, fit.law.loss(size, tokens), color=sizes.to_rgba(size), lw=0.8)

    marked = {"the best run for the budget": summary.optimum, "the run that you asked for": summary.prediction}
    known = [*runs.flops, *(run.flops for run in marked.values() if run)]
    budgets = np.geomspace(min(known), max(known), _POINTS)
    frontier = [optimum(fit, flops) for flops in budgets]
    axes.plot(budgets, [run.loss for run in frontier], "k--", lw=1, label="the best size for each budget")
    axes.fill_between(budgets, *np.array([run.interval for run in frontier]).T, color="black", alpha=0.1, lw=0)
    for (label, run), colour, marker in zip(marked.items(), COLOURS[1::2], "sD", strict=False):
        if run:
            bar = [[run.loss - run.interval.low], [run.interval.high - run.loss]]
            axes.errorbar(run.flops, run.loss, bar, fmt=marker, color=colour, capsize=3, label=label)
    axes.set(xscale="log", xlabel="FLOPs", ylabel="loss")
    axes.legend(frameon=False)
