"""Draws the report's plots as inline SVG. No text of the user's goes into them."""

import bisect
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from torchtitan.errors import InputError
from torchtitan.observe.report.history import History
from torchtitan.observe.report.series import NORMS, LayerNorms, LoadSample

# The lowest load of each colour. The scale is fixed, so that runs can be compared.
_LOAD_LEVELS = (1, 1.25, 1.5, 2, 3, 4, 8)
_LOAD_COLOURS = ("#e8f1f8", "#b5d4ea", "#74add1", "#fdc980", "#f4894d", "#d7402b", "#7f0d22")
_LEFT, _TOP, _WIDTH, _HEIGHT = 40, 8, 260, 150

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_BUCKETS, _LAYER_BUCKETS = 600, 100
_MARKED_POINTS = 40
_MARKED_RESTARTS = 200


def style_of(index: int) -> tuple[str, str]:
    """Returns a run's colour and dash."""
    return COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]


def thinned(values: np.ndarray, buckets: int = _BUCKETS) -> np.ndarray:
    """Returns the indices to draw: both ends, and each bucket's lowest and highest, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), buckets):
        kept |= {bucket[values[bucket].argmin()], bucket[values[bucket].argmax()]}
    return np.array(sorted(kept))


def common_axis(runs: Sequence[History]) -> str:
    """Steps of different runs may differ in size, so several runs are drawn against their tokens."""
    return "tokens" if len(runs) > 1 and all(np.isfinite(run.series["tokens"]).all() for run in runs) else "step"


def chart(runs: Sequence[History], name: str, unit: float = 1.0) -> str | None:
    """Plots one series of all runs. Returns None if no run has a value of it."""
    against = common_axis(runs)

    def draw(axes: Any) -> bool:
        if not sum(_draw(axes, run, name, against, unit, index) for index, run in enumerate(runs)):
            return False
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 7))
        if name in ("tokens_per_second", "peak_memory_bytes"):
            axes.set_ylim(0, 1.08 * axes.dataLim.ymax or 1)
        return True

    return _figure(name, draw, against)


def layers_chart(norms: LayerNorms, name: str) -> str | None:
    """Plots one of `NORMS`, with a line for each layer, coloured by its depth."""

    def draw(axes: Any) -> bool:
        from matplotlib import cm, colors

        steps, table = np.array(norms.steps), np.array(norms.rows)[:, :, NORMS.index(name)]
        depths = cm.ScalarMappable(colors.Normalize(0, max(1, len(norms.parts) - 1)), "viridis")
        for depth, values in enumerate(table.T):
            known = np.isfinite(values)
            shown = np.flatnonzero(known)[thinned(values[known], _LAYER_BUCKETS)]
            marker = "o" if len(shown) == 1 else None
            axes.plot(steps[shown], values[shown], color=depths.to_rgba(np.array(depth)), lw=0.8, marker=marker, ms=2.5)
        if not np.isfinite(table).any():
            return False
        axes.set_yscale("log")
        ticks = sorted({round(share * (len(norms.parts) - 1) / 5) for share in range(6)})
        bar = axes.figure.colorbar(
            depths, ax=axes, boundaries=np.linspace(-0.5, len(norms.parts) - 0.5, min(32, len(norms.parts) + 1))
        )
        bar.set_ticks(ticks, labels=[norms.parts[depth].replace("s/", " ") for depth in ticks])
        return True

    return _figure(name, draw) if norms.rows else None


def require_matplotlib(command: str) -> None:
    """Raises `InputError` if that command cannot plot."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError(f"`torchtitan {command}` needs the report extra. Run `pip install matplotlib`.") from None


def svg_document(name: str, draw: Callable[[Any], None], size: tuple[float, float] = (5, 2.7)) -> str:
    """Returns a whole SVG file. `draw` gets the matplotlib `Figure`, of `size` inches, and makes its own axes."""
    require_matplotlib("report")
    import matplotlib
    from matplotlib.figure import Figure

    settings = {"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=size, layout="constrained")
        draw(figure)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()


def inline(svg: str) -> str:
    """Fits an SVG file into HTML, where it needs no prologue or namespaces, and its groups' ids would repeat."""
    return re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])


def style_axes(axes: Any) -> None:
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


class _NothingToDraw(Exception):
    pass


def _figure(name: str, draw: Callable[[Any], bool], against: str = "step") -> str | None:
    def against_time(figure: Any) -> None:
        from matplotlib.ticker import EngFormatter

        if not draw(axes := figure.subplots()):
            raise _NothingToDraw
        axes.set_xlabel(against)
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.xaxis.set_major_formatter("{x:,.0f}" if against == "step" else EngFormatter(sep=""))
        style_axes(axes)

    try:
        return inline(svg_document(name, against_time))
    except _NothingToDraw:
        return None


def _draw(axes: Any, run: History, name: str, against: str, unit: float, index: int) -> bool:
    steps, values = np.asarray(run.series[against]), np.asarray(run.values(name))
    known = np.isfinite(values)
    if not known.any() and name != "loss":  # every row has one, so a missing loss was not finite
        return False
    colour, dash = style_of(index)
    shown = np.flatnonzero(known)[thinned(values[known])]
    marker = "o" if len(shown) <= _MARKED_POINTS else None
    axes.plot(steps[shown], values[shown] / unit, color=colour, linestyle=dash, linewidth=1.2, marker=marker, ms=2.5)
    if known.any() and (fork := _fork(run, name, against)):
        ends = (fork[0], steps[shown[0]]), (fork[1] / unit, values[shown[0]] / unit)
        axes.plot(*ends, color=colour, linestyle=dash, linewidth=1.2, marker="D", ms=4, markevery=[0], zorder=3)
    along_the_top = {"transform": axes.get_xaxis_transform(), "color": colour, "clip_on": False}
    restarts = run.restarts[-_MARKED_RESTARTS:]
    for step in restarts if against == "step" else np.interp(restarts, run.series["step"], steps):
        axes.axvline(step, color=colour, linestyle=(0, (1, 2)), linewidth=1)
    if name == "loss" and not known.all():
        bad = steps[~known][thinned(steps[~known])]
        axes.plot(bad, np.ones(len(bad)), linestyle="none", marker="x", ms=5, **along_the_top)
    return True


def _fork(run: History, name: str, against: str) -> tuple[float, float] | None:
    """Returns the parent's last point before a branch left it."""
    if not (run.parent and run.info and run.info.parent):
        return None
    values = np.asarray(run.parent.values(name))
    shared = np.flatnonzero(np.isfinite(values) & (np.asarray(run.parent.series["step"]) <= run.info.parent.step))
    return (run.parent.series[against][shared[-1]], values[shared[-1]]) if len(shared) else None


def heatmap(samples: Sequence[LoadSample]) -> str:
    """Draws each layer's load against the step. matplotlib would embed an image, or write a path for each cell."""
    layers = sorted({layer for sample in samples for layer in sample.loads})
    scale = f"scale({_WIDTH / len(samples):.6g} {_HEIGHT / len(layers):.6g})"
    return (
        '<svg viewBox="0 0 360 194" font-size="9">'
        f'<g transform="translate({_LEFT} {_TOP}) {scale}" shape-rendering="crispEdges">'
        f"{''.join(_heatmap_cells(samples, layers))}</g>"
        f"{''.join(_heatmap_axes(samples, layers))}{''.join(_heatmap_legend())}</svg>"
    )


def _heatmap_cells(samples: Sequence[LoadSample], layers: list[int]) -> Iterator[str]:
    """Returns one path for each colour, with a line for each run of cells. The first layer is at the top."""
    lines = defaultdict(list)
    for y, layer in enumerate(layers):
        x = 0
        for colour, cells in itertools.groupby(_load_colour(sample.loads.get(layer)) for sample in samples):
            length = len(list(cells))
            lines[colour].append(f"M{x} {y}.5h{length}")
            x += length
    return (f'<path stroke="{colour}" d="{"".join(parts)}"/>' for colour, parts in lines.items())


def _load_colour(load: float | None) -> str:
    return "none" if load is None else _LOAD_COLOURS[max(0, bisect.bisect_right(_LOAD_LEVELS, load) - 1)]


def _heatmap_axes(samples: Sequence[LoadSample], layers: list[int]) -> Iterator[str]:
    for index in range(0, len(layers), -(-len(layers) // 10)):
        yield _text(_LEFT - 4, _TOP + 3 + (index + 0.5) * _HEIGHT / len(layers), str(layers[index]), "end")
    for index in sorted({(len(samples) - 1) * third // 3 for third in range(4)}):
        yield _text(_LEFT + (index + 0.5) * _WIDTH / len(samples), _TOP + _HEIGHT + 13, f"{samples[index].step:,.0f}")
    yield _text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 27, "step")
    yield f'<g transform="rotate(-90)">{_text(-_TOP - _HEIGHT / 2, 12, "layer")}</g>'


def _heatmap_legend() -> Iterator[str]:
    x = _LEFT + _WIDTH + 10
    for index, (level, colour) in enumerate(zip(_LOAD_LEVELS[::-1], _LOAD_COLOURS[::-1], strict=True)):
        y = _TOP + 14 * index
        yield f'<rect x="{x}" y="{y}" width="10" height="12" fill="{colour}"/>'
        yield _text(x + 14, y + 9, f"≥ {level}", "start")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
