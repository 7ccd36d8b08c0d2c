"""Each layer's load against the step, as inline SVG. matplotlib would embed an image, or write a path for each cell."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchtitan.observe.report.layer_loads import LoadSample

# The lowest load of each colour. The scale is fixed, so that runs can be compared.
_LEVELS = (1, 1.25, 1.5, 2, 3, 4, 8)
_COLOURS = ("#e8f1f8", "#b5d4ea", "#74add1", "#fdc980", "#f4894d", "#d7402b", "#7f0d22")
_LEFT, _TOP, _WIDTH, _HEIGHT = 40, 8, 260, 150


def heatmap(samples: Sequence[LoadSample]) -> str:
    layers = sorted({layer for sample in samples for layer in sample.loads})
    scale = f"scale({_WIDTH / len(samples):.6g} {_HEIGHT / len(layers):.6g})"
    return (
        '<svg viewBox="0 0 360 194" font-size="9">'
        f'<g transform="translate({_LEFT} {_TOP}) {scale}" shape-rendering="crispEdges">'
        f"{''.join(_cells(samples, layers))}</g>{''.join(_axes(samples, layers))}{''.join(_legend())}</svg>"
    )


def _cells(samples: Sequence[LoadSample], layers: list[int]) -> Iterator[str]:
    """One path for each colour, with a line for each run of cells. The first layer is at the top."""
    lines = defaultdict(list)
    for y, layer in enumerate(layers):
        x = 0
        for colour, cells in itertools.groupby(_colour(sample.loads.get(layer)) for sample in samples):
            length = len(list(cells))
            lines[colour].append(f"M{x} {y}.5h{length}")
            x += length
    return (f'<path stroke="{colour}" d="{"".join(parts)}"/>' for colour, parts in lines.items())


def _colour(load: float | None) -> str:
    return "none" if load is None else _COLOURS[max(0, bisect.bisect_right(_LEVELS, load) - 1)]


def _axes(samples: Sequence[LoadSample], layers: list[int]) -> Iterator[str]:
    for index in range(0, len(layers), -(-len(layers) // 10)):
        yield _text(_LEFT - 4, _TOP + 3 + (index + 0.5) * _HEIGHT / len(layers), str(layers[index]), "end")
    for index in sorted({(len(samples) - 1) * third // 3 for third in range(4)}):
        yield _text(_LEFT + (index + 0.5) * _WIDTH / len(samples), _TOP + _HEIGHT + 13, f"{samples[index].step:,.0f}")
    yield _text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 27, "step")
    yield f'<g transform="rotate(-90)">{_text(-_TOP - _HEIGHT / 2, 12, "layer")}</g>'


def _legend() -> Iterator[str]:
    x = _LEFT + _WIDTH + 10
    for index, (level, colour) in enumerate(zip(_LEVELS[::-1], _COLOURS[::-1], strict=True)):
        y = _TOP + 14 * index
        yield f'<rect x="{x}" y="{y}" width="10" height="12" fill="{colour}"/>'
        yield _text(x + 14, y + 9, f"≥ {level}", "start")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
