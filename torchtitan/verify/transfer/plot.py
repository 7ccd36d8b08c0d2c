"""Draws a coordinate check: a panel for each measure, along the width and along the depth."""

from collections.abc import Sequence
from typing import Any

from torchtitan.observe.report.charts import COLOURS, style_axes, svg_document
from torchtitan.verify.transfer.curves import LIMITS, Curve, TransferResult

_NAMED = 3


def plot(result: TransferResult) -> str:
    panels = result.panels()
    rows = list(dict.fromkeys(axis for axis, _ in panels))

    def draw(figure: Any) -> None:
        grid = figure.subplots(len(rows), len(LIMITS), squeeze=False)
        for row, axis in zip(grid, rows, strict=True):
            row[0].set_ylabel("relative to the smallest model")
            for axes, measure in zip(row, LIMITS, strict=True):
                axes.set(title=measure, xlabel=axis)
                _draw_panel(axes, panels.get((axis, measure), ()))

    return svg_document("transfer", draw, (3.2 * len(LIMITS), 3.0 * len(rows)))


def _draw_panel(axes: Any, curves: Sequence[Curve]) -> None:
    """Flat curves are grey. The others are coloured, and the worst are named."""
    style_axes(axes)
    drawn = sorted((curve for curve in curves if curve.excess < float("inf")), key=lambda curve: -curve.excess)
    if not drawn:
        return
    for rank, curve in enumerate(drawn):
        style: dict[str, Any] = {"color": "#999999" if curve.excess <= 0 else COLOURS[4], "lw": 0.8}
        if curve.excess > 0 and rank < _NAMED:
            style = {"color": COLOURS[rank], "lw": 1.6, "label": curve.name, "zorder": 3}
        axes.plot(curve.sizes, [value / curve.values[0] for value in curve.values], marker="o", ms=2.5, **style)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set_xticks(drawn[0].sizes, labels=map(str, drawn[0].sizes))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(min(1 / 4, 0.8 * axes.dataLim.ymin), max(4, 1.25 * axes.dataLim.ymax))
    if drawn[0].excess > 0:
        axes.legend(fontsize=7, frameon=False)
