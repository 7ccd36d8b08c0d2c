"""One HTML page about a sweep. It has no script, and loads nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from torchtitan.observe.report.charts import style_of
from torchtitan.observe.report.page import html_page, html_table, legend_key
from torchtitan.observe.report.sweep_charts import best_marks, highest_shown, loss_chart
from torchtitan.observe.sweep_record import Trial
from torchtitan.observe.sweep_results import (
    BUDGET_KEYS,
    SIZE_KEYS,
    Point,
    Results,
    grouped,
    identity_of,
    is_number,
    listed,
    written,
)

_MOST_PANELS, _MOST_LINES, _MOST_KEYS = 6, 21, 24
_NEAR, _NEAR_ACROSS_SIZES = 0.1, 1.0  # a loss is drawn if it exceeds its line's best by no more than this share
_READING = (
    "Each mark is the best over the keys that its plot does not show, and a bar is the standard deviation over seeds. "
    "A ring is a line's best. At the top, a triangle is a loss too high to draw, and a cross has diverged."
)


def sweep_page(results: Results, marks: Sequence[str]) -> str:
    """`marks` tell this sweep's report from another."""
    sections = list(_charts(results))
    parts = [
        *_best(results),
        *(f"<p><strong>{escape(note)}</strong></p>" for note in results.notes()),
        *(['<h2>Loss against each key</h2><div class="charts">', *sections, "</div>"] if sections else []),
        *([f'<p class="note">{_READING}</p>'] if sections else []),
        "<h2>Trials, by their mean over seeds</h2>",
        _means(results),
        f"<details><summary>Every trial</summary>{_trials(results.trials)}</details>",
    ]
    return html_page(marks, parts)


def _best(results: Results) -> Iterator[str]:
    if results.optima:
        yield "<h2>Best settings</h2>"
        rows = [
            [listed(point.size) or "all", listed(_without(point.settings, SIZE_KEYS)), results.shown_loss(point)]
            for point, _ in results.optima
        ]
        yield _escaped_table(["Size", "Settings", "Loss"], rows)


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _escaped_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return html_table(map(escape, head), (map(escape, row) for row in rows))


def _means(results: Results) -> str:
    def row(point: Point) -> list[str]:
        info, bits = point.trials[0].info, point.bits_per_byte
        return [
            *(written(point.settings[key]) if key in point.settings else "" for key in results.keys),
            results.shown_loss(point),
            "n/a" if bits is None else f"{bits:.4f}",
            *(f"{info.parameters:,}", f"{info.tokens:,}", f"{info.flops:.3g}"),
            ", ".join(str(trial.info.index) for trial in point.trials),
        ]

    head = [*results.keys, "Loss", "Bits per byte", "Parameters", "Tokens", "FLOPs", "Trials"]
    return _escaped_table(head, [*map(row, results.ranked)])


def _trials(trials: Sequence[Trial]) -> str:
    def row(trial: Trial) -> list[str]:
        loss = trial.status if trial.loss is None else f"{trial.loss:.4f}"
        return [str(trial.info.index), listed(trial.info.settings), loss, trial.info.name]

    return _escaped_table(["Trial", "Settings", "Loss", "Folder in trials/"], [*map(row, trials)])


def _charts(results: Results) -> Iterator[str]:
    """Draws the points that have ended. Each held-out set has plots of its own."""
    ended = [point for point in results.points if point.loss is not None or point.diverged]
    for at, scale in enumerate(results.scales):
        points = [point for point in ended if point.scale == scale]
        suffix = [f"set {at + 1}"] if len(results.scales) > 1 else []
        for key in sorted(results.keys, key=SIZE_KEYS.__contains__)[:_MOST_KEYS]:
            for title, panel in _panels(points, key):
                yield from _key_charts(key, panel, [*title, *suffix])
        if any(key in SIZE_KEYS and key not in BUDGET_KEYS for key in results.keys):
            yield from _size_chart(points, suffix)


def _panels(points: Sequence[Point], key: str) -> list[tuple[list[str], list[Point]]]:
    """Divides the points by their other settings that are not numbers, such as the optimizer, if those are few."""

    def choices(point: Point) -> dict[str, Any]:
        others = _without(point.settings, [key, *SIZE_KEYS])
        return {name: value for name, value in others.items() if not is_number(value)}

    groups = grouped(points, lambda point: identity_of(choices(point)))
    is_numeric = all(is_number(point.settings.get(key, 0)) for point in points)
    if not (is_numeric and 1 < len(groups) <= _MOST_PANELS):
        return [([], list(points))]
    return [([listed(choices(group[0])) or "the other settings"], group) for group in groups]


def _key_charts(key: str, points: Sequence[Point], remarks: Sequence[str]) -> Iterator[str]:
    values = [point.settings.get(key) for point in points]
    numbered = not all(map(is_number, values))
    names = list(dict.fromkeys(map(written, values)))
    numbers = {name: at for at, name in enumerate(names, 1)}

    def x_of(point: Point) -> float:
        return numbers[written(point.settings.get(key))] if numbered else point.settings[key]

    groups = grouped(points, lambda point: identity_of(point.size, [key]))[:_MOST_LINES]
    lines = [best_marks(group, x_of) for group in groups]
    if all(len(line) < 2 for line in lines):  # the key changes only with the size
        return
    legend = _legend([listed(_without(group[0].size, [key])) for group in groups])
    if numbered:
        legend += f'<p class="note">{escape("; ".join(f"{at}: {name}" for name, at in numbers.items()))}</p>'
    top = highest_shown(lines, _NEAR_ACROSS_SIZES if key in SIZE_KEYS else _NEAR)
    # The gaps between sizes may dwarf those within one, so a second plot takes them out.
    for relative in (False, True) if len(lines) > 1 and key not in SIZE_KEYS else (False,):
        title = "; ".join([key, *remarks, *(["above each size's best"] if relative else [])])
        yield _section(title, loss_chart(title, lines, top, relative, numbered), legend)


def _size_chart(points: Sequence[Point], remarks: Sequence[str]) -> Iterator[str]:
    def budget(point: Point) -> dict[str, Any]:
        return {key: value for key, value in point.size.items() if key in BUDGET_KEYS}

    groups = grouped(points, lambda point: identity_of(budget(point)))[:_MOST_LINES]
    lines = [best_marks(group, lambda point: point.trials[0].info.parameters) for group in groups]
    if any(len(line) > 1 for line in lines):
        title = "; ".join(["Parameters", *remarks])
        svg = loss_chart(title, lines, highest_shown(lines, _NEAR_ACROSS_SIZES), relative=False, numbered=False)
        yield _section(title, svg, _legend([listed(budget(group[0])) for group in groups]))


def _legend(labels: Sequence[str]) -> str:
    if len(labels) < 2:
        return ""
    keys = [legend_key(*style_of(at)) + escape(label or "the other trials") for at, label in enumerate(labels)]
    more = [f"At most {_MOST_LINES} lines are drawn."] if len(labels) == _MOST_LINES else []
    return f'<p class="note">{"<br>".join([*keys, *more])}</p>'


def _section(title: str, svg: str, legend: str) -> str:
    return f"<section><h3>{escape(title)}</h3>{svg}{legend}</section>"
