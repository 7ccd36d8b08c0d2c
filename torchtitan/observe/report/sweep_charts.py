"""Plots a sweep's loss against one key, with a line for each size. No text of the user's goes into the plots."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchtitan.observe.report.charts import inline, style_axes, style_of, svg_document
from torchtitan.observe.sweep_results import Point, grouped

_MOST_TICKS = 9
_LOG_RATIO = 4  # of the highest value to the lowest, from which the axis is logarithmic


class Mark(NamedTuple):
    x: float
    loss: float | None  # None if every point there has diverged
    spread: float


def best_marks(points: Sequence[Point], x_of: Callable[[Point], float]) -> list[Mark]:
    """Returns the best of the points at each value, in order."""
    marks = []
    for same in grouped(points, x_of):
        best = min(same, key=lambda point: math.inf if point.loss is None else point.loss)
        marks.append(Mark(x_of(best), best.loss, best.spread or 0.0))
    return sorted(marks, key=lambda mark: mark.x)


def highest_shown(lines: Sequence[Sequence[Mark]], share: float) -> float:
    """Returns the loss above which a mark would flatten the others.

    Each line keeps its best, and whatever is within `share` of that. If that is all, it keeps its second best too,
    unless that is more than twice as high.
    """
    highest = 0.0
    for line in lines:
        if losses := sorted(mark.loss for mark in line if mark.loss is not None):
            near = [loss for loss in losses if loss <= losses[0] * (1 + share)]
            highest = max(highest, *near, *(loss for loss in losses[:2] if loss <= 2 * losses[0]))
    return highest


def loss_chart(name: str, lines: Sequence[Sequence[Mark]], top: float, relative: bool, numbered: bool) -> str:
    """Plots the lines. `relative` subtracts each line's best, and `numbered` says that x only counts the values."""

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for index, line in enumerate(lines):
            _draw_line(axes, index, line, top, relative, numbered)
        _set_x_axis(axes, sorted({mark.x for line in lines for mark in line}), numbered)
        axes.set_ylabel("loss above the line's best" if relative else "loss")
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.margins(y=0.12)
        style_axes(axes)

    return inline(svg_document(name, draw))


def _draw_line(axes: Any, index: int, line: Sequence[Mark], top: float, relative: bool, numbered: bool) -> None:
    colour, dash = style_of(index)
    scored = [(mark.loss, mark) for mark in line if mark.loss is not None]
    if relative:  # each line then has a range of its own
        top = min(top, highest_shown([line], 0.1))
    shown = [(loss, mark) for loss, mark in scored if loss <= top]
    if shown:
        lowest, best = min(shown, key=lambda pair: pair[0])
        zero = lowest if relative else 0.0
        xs, ys = [mark.x for _, mark in shown], [loss - zero for loss, _ in shown]
        axes.plot(xs, ys, color=colour, linestyle="none" if numbered else dash, linewidth=1.2, marker="o", ms=3.5)
        axes.errorbar(xs, ys, [mark.spread for _, mark in shown], color=colour, linestyle="none", linewidth=1)
        axes.plot(best.x, lowest - zero, color=colour, marker="o", ms=9, fillstyle="none")
    far = [mark.x for loss, mark in scored if loss > top]
    for marker, xs in (("^", far), ("x", [mark.x for mark in line if mark.loss is None])):
        heights = [1 - 0.03 * (index % 4)] * len(xs)  # so that one line's marks do not hide another's
        along_the_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(xs, heights, color=colour, linestyle="none", marker=marker, ms=5, **along_the_top)


def _set_x_axis(axes: Any, values: Sequence[float], numbered: bool) -> None:
    positive = [value for value in values if value > 0]
    if not numbered and values[0] >= 0 and len(positive) > 1 and positive[-1] >= _LOG_RATIO * positive[0]:
        if values[0] == 0:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
        else:
            axes.set_xscale("log")
    ticks = values[:: -(-len(values) // _MOST_TICKS)]
    axes.set_xticks(ticks, labels=[f"{tick:,.0f}" if 1000 <= tick < 1e5 else f"{tick:.3g}" for tick in ticks])
    axes.minorticks_off()
    axes.update_datalim([(values[0], 0), (values[-1], 0)], updatey=False)
    axes.autoscale_view()
