"""One HTML page about several runs. It has no script, and loads nothing."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any

import xxhash

from torchtitan.observe.report.analysis import find_spikes, held_out_labels
from torchtitan.observe.report.charts import chart, heatmap, layers_chart, style_of
from torchtitan.observe.report.history import History, number

_CHARTS = (
    ("Loss", "loss", 1),
    ("Validation loss", "val_loss", 1),
    ("Validation accuracy", "val_accuracy", 1),
    ("Gradient norm", "grad_norm", 1),
    ("Learning rate", "lr", 1),
    ("Throughput, tokens per second", "tokens_per_second", 1),
    ("Peak memory of the worst rank, GiB", "peak_memory_bytes", 2**30),
)
_RECIPE_CHARTS = (
    ("Validation bits per byte", "val_bits_per_byte"),
    ("Validation loss of the running average", "val_ema_loss"),
    ("Z-loss", "z_loss"),
    ("Multi-token prediction loss", "mtp_loss"),
    ("Divergence from the teacher", "distillation_loss"),
)
_LAYER_CHARTS = (("Gradient norms", "grad_norm"), ("Weight norms", "weight_norm"), ("Update norms", "update_norm"))
_BALANCING_CHARTS = (
    ("Load-balancing loss", "aux_loss"),
    ("Router z-loss", "router_z_loss"),
    ("Load of the worst layer", "moe/max_load"),
)
_TIME_COLOURS = {"steps": "#4c9a6a", "startup": "#9aa5b1", "data": "#e3b23c", "saves": "#5b8fd0", "redone": "#d1495b"}
_OTHER_TIME = "#9b72b0"
_LISTED_RESTARTS = 8
_LISTED_RECOVERIES = 200
_RECOVERY_COSTS = ("steps_redone", "seconds_lost")
_DRAWN_SCORES = 60
_NOT_ONE_SET = " (on different held-out sets)"
_DIFFERENT_SETS = (
    "<p><strong>These validation losses are not on the same held-out set.</strong> Only those with the same letter "
    "compare. To compare the others, score their checkpoints on one set with <code>torchtitan eval</code>.</p>"
)
_TITLE = b"<title>torchtitan report</title>"
_HEAD_BYTES = 2**16
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>torchtitan report</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 1400px; margin: 0 auto;
  padding: 8px 24px 40px }
h1 { font-size: 22px } h2 { font-size: 17px; margin: 26px 0 8px } h3 { font-size: 14px; margin: 6px 0 0 }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 5px 18px 5px 0; border-bottom: 1px solid #e2e5e9; text-align: left; vertical-align: top }
td { max-width: 32em; min-width: 4em; overflow-wrap: break-word }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 4px 20px }
svg { width: 100%; height: auto } .note { color: #5c6670 }
.key { display: inline-block; width: 20px; margin-right: 6px; vertical-align: middle; border-top: 4px }
.bar { display: flex; width: 280px; height: 16px; margin-top: 2px }
</style></head><body><h1>torchtitan report</h1>
"""


def page(runs: Sequence[History]) -> str:
    labels = [legend_key(*style_of(index)) + escape(name) for index, name in enumerate(_names(runs))]
    figures = [(title, chart(runs, name, unit)) for title, name, unit in _CHARTS]
    absent = [title.partition(",")[0].lower() for title, svg in figures if svg is None]
    figures += _logged(runs, _RECIPE_CHARTS)
    held_out = _set_suffixes(held_out_labels(runs))
    if any(held_out):
        figures = [(title + _NOT_ONE_SET if title.startswith("Validation") else title, svg) for title, svg in figures]
    notes = ["A dotted vertical line is a restart. A cross at the top is a loss that was not finite."]
    if absent:
        notes.append(f"Not logged: {', '.join(absent)}.")
    notes += [f"{run.folder}: skipped {run.unreadable:,} unreadable lines." for run in runs if run.unreadable]
    parts = [
        _summary(runs, labels, held_out),
        *_branches(runs, labels),
        *([_DIFFERENT_SETS] if any(held_out) else []),
        '<h2>Curves</h2><div class="charts">',
        *(f"<section><h3>{title}</h3>{svg}</section>" for title, svg in figures if svg),
        f'</div><p class="note">{escape(" ".join(notes))}</p>',
        *_scores(runs, labels),
        *_spikes(runs, labels),
        *_layers(runs, labels),
        *_experts(runs, labels),
        "<h2>Goodput: where the time went</h2>",
        _time(runs, labels),
        *_recoveries(runs, labels),
        *_changes(runs, labels),
        _configuration(runs, labels),
    ]
    return html_page(map(run_fingerprint, runs), parts)


def html_page(marks: Iterable[str], parts: Iterable[str]) -> str:
    """Joins the parts, which are HTML already. `runs_in` reads the marks back."""
    return _HEAD + f"<!-- runs: {' '.join(marks)} -->\n" + "\n".join(parts) + "\n</body></html>\n"


def run_fingerprint(run: History) -> str:
    """Returns a hash that tells a run from any other, however far it has come and wherever its folder is."""
    first = [run.first_row.get(name) for name in ("step", "loss", "step_seconds")]
    return xxhash.xxh3_64_hexdigest(json.dumps(first).encode())


def runs_in(file: Path) -> set[str] | None:
    """Returns the fingerprints of the runs on a page, or None if it is no report. An older version wrote none."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if _TITLE not in head:
        return None
    marks = re.search(rb"<!-- runs: ([0-9a-f ]*)", head)
    return set(marks[1].decode().split()) if marks else set()


def _set_suffixes(letters: Sequence[Sequence[str]]) -> list[str]:
    """Returns the label that follows each run's loss. All are empty if every loss is on one held-out set."""
    differ = len({letter for own in letters for letter in own}) > 1
    return [f" (set {', then '.join(own)})" if differ and own else "" for own in letters]


def _names(runs: Sequence[History]) -> list[str]:
    """Returns the shortest ends of the runs' paths that tell them apart."""
    paths = [run.folder.absolute().parts for run in runs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def legend_key(colour: str, dash: str = "solid") -> str:
    return f'<span class="key" style="border-top-style: {dash}; border-color: {colour}"></span>'


def html_table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Builds a table from cells that are HTML already."""
    lines = [
        "".join(f"<th>{cell}</th>" for cell in head),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _figure(value: Any, form: str) -> str:
    return "n/a" if math.isnan(number(value)) else format(value, form)


def _summary(runs: Sequence[History], labels: list[str], held_out: list[str]) -> str:
    def row(run: History, label: str, mark: str) -> list[str]:
        last = run.last_row
        validation = run.latest("val_loss")
        steps = ", ".join(f"{step:.0f}" for step in run.restarts[-_LISTED_RESTARTS:])
        earlier = "…, " if len(run.restarts) > _LISTED_RESTARTS else ""
        return [
            label,
            escape(str(run.settings.get("job.description", ""))),
            _figure(run.info.parameters if run.info else None, ",.0f"),
            _figure(last["step"], ",.0f"),
            _figure(last.get("tokens"), ",.0f"),
            _figure(last.get("loss"), ".4f"),
            _figure(validation, ".4f") + mark,
            _figure(last.get("mfu"), ".1%"),
            _figure(last.get("goodput"), ".1%"),
            _figure(last.get("skipped_steps"), ",.0f"),
            f"{len(run.restarts)} (before step {earlier}{steps})" if run.restarts else "0",
        ]

    head = ["Run", "Description", "Parameters", "Step", "Tokens", "Loss", "Validation"]
    return html_table([*head, "MFU", "Goodput", "Skipped", "Restarts"], map(row, runs, labels, held_out))


def _branches(runs: Sequence[History], labels: list[str]) -> Iterator[str]:
    label_of = {id(run): label for run, label in zip(runs, labels, strict=True)}
    for run, label in zip(runs, labels, strict=True):
        if run.info and (origin := run.info.parent):
            parent = label_of.get(id(run.parent)) or f"{escape(origin.folder or 'a run')}, whose record was not found,"
            yield f"<p>{label} branched from {parent} after step {origin.step:,}.</p>"


def _recoveries(runs: Sequence[History], labels: Sequence[str]) -> Iterator[str]:
    head = ["From step", "What happened", "State from", "Ranks", "Steps redone", "Seconds lost"]
    for run, label in zip(runs, labels, strict=True):
        if listed := run.recoveries[-_LISTED_RECOVERIES:]:
            redone, lost = (sum(number(each.get(key)) for each in run.recoveries) for key in _RECOVERY_COSTS)
            latest = f" The last {len(listed)} are listed." if len(listed) < len(run.recoveries) else ""
            yield (
                f"<h3>Recoveries of {label}</h3><p>{len(run.recoveries):,} in all, with {_figure(redone, ',.0f')} "
                f"steps redone and {_figure(lost, ',.1f')} s lost.{latest}</p>"
            )
            yield html_table(head, map(_recovery, listed))


def _recovery(row: Mapping[str, Any]) -> list[str]:
    texts = [escape(str(row.get(key, ""))) for key in ("cause", "source")]
    counts = [_figure(row.get(key), ",.0f") for key in ("ranks", "steps_redone")]
    return [_figure(row["step"], ",.0f"), *texts, *counts, _figure(row.get("seconds_lost"), ",.1f")]


def _logged(runs: Sequence[History], charts: Iterable[tuple[str, str]]) -> list[tuple[str, str | None]]:
    return [(title, chart(runs, name)) for title, name in charts if any(run.latest(name) is not None for run in runs)]


def _scores(runs: Sequence[History], labels: list[str]) -> list[str]:
    latest = [run.scores.latest() for run in runs]
    if not (names := [*dict.fromkeys(name for scores in latest for name in scores)]):
        return []
    marks = {name: _set_suffixes(held_out_labels(runs, name)) for name in names}
    rows = [
        [escape(name), *(_figure(own.get(name), ".4f") + mark for own, mark in zip(latest, marks[name], strict=True))]
        for name in names
    ]
    titles = {name: escape(name) + _NOT_ONE_SET if any(marks[name]) else escape(name) for name in names}
    drawn = sorted(names, key=lambda name: name.startswith("val/"))[:_DRAWN_SCORES]
    parts = [
        "<h2>Held-out sets and tasks</h2>",
        html_table(["Latest score", *labels], rows),
        '<div class="charts">',
        *(f"<section><h3>{titles[name]}</h3>{chart(runs, name)}</section>" for name in drawn),
        "</div>",
    ]
    if len(names) > _DRAWN_SCORES:
        parts.append(f'<p class="note">Only {_DRAWN_SCORES} of them are drawn.</p>')
    return parts


def _spikes(runs: Sequence[History], labels: list[str]) -> list[str]:
    rows = [
        [
            label,
            str(spike.step),
            f"{spike.loss:.4f}",
            f"{spike.usual_loss:.4f}",
            f"{spike.part}, {spike.gradient_factor:.1f} times" if spike.part else "not logged",
        ]
        for run, label in zip(runs, labels, strict=True)
        for spike in find_spikes(run)
    ]
    if not rows:
        return []
    return [
        "<h2>Loss spikes</h2>",
        html_table(["Run", "Step", "Loss", "Usual loss", "Steepest rise of a gradient norm"], rows),
        '<p class="note"><code>torchtitan data show --step N</code> prints the samples of a step.</p>',
    ]


def _layers(runs: Sequence[History], labels: list[str]) -> list[str]:
    sections = [
        f"<section><h3>{title}: {label}</h3>{svg}</section>"
        for run, label in zip(runs, labels, strict=True)
        for title, name in _LAYER_CHARTS
        if (svg := layers_chart(run.layer_norms, name))
    ]
    return ['<h2>Layers</h2><div class="charts">', *sections, "</div>"] if sections else []


def _experts(runs: Sequence[History], labels: list[str]) -> list[str]:
    """Builds the section on experts, which is empty if every run is dense."""
    figures = _logged(runs, _BALANCING_CHARTS)
    for run, label in zip(runs, labels, strict=True):
        if samples := run.layer_loads.samples():
            figures.append((f"Load of each layer: {label}", heatmap(samples)))
    if not figures:
        return []
    return [
        '<h2>Experts</h2><div class="charts">',
        *(f"<section><h3>{title}</h3>{svg}</section>" for title, svg in figures),
        '</div><p class="note">Load is the tokens of the busiest expert over the mean, so 1 is even.</p>',
    ]


def _time(runs: Sequence[History], labels: list[str]) -> str:
    kinds = {kind: _TIME_COLOURS.get(kind, _OTHER_TIME) for run in runs for kind in run.seconds}
    if not kinds:
        return '<p class="note">Not logged.</p>'

    def row(run: History, label: str) -> list[str]:
        total = sum(run.seconds.values())
        shares = {kind: run.seconds.get(kind, 0) / total if total else 0 for kind in kinds}
        bar = "".join(f'<div style="width: {shares[kind]:.2%}; background: {kinds[kind]}"></div>' for kind in kinds)
        wall = str(timedelta(seconds=round(min(total, 1e12))))
        return [label, wall, f'<div class="bar">{bar}</div>', *(f"{share:.1%}" for share in shares.values())]

    head = ["Run", "Wall time", "", *(legend_key(colour) + escape(kind) for kind, colour in kinds.items())]
    return html_table(head, map(row, runs, labels))


def _changes(runs: Sequence[History], labels: list[str]) -> list[str]:
    """Lists the keys that a resume changed, since the configuration shown is only that of the last launch."""
    rows = [
        [label, f"{launch.first_step:,}", escape(key), escape(json.dumps(value, ensure_ascii=False, default=str))]
        for run, label in zip(runs, labels, strict=True)
        for launch in (run.info.launches if run.info else ())
        for key, value in launch.previous_settings.items()
    ]
    return ["<h2>Changed at a resume</h2>", html_table(["Run", "Before step", "Key", "Was"], rows)] if rows else []


def _configuration(runs: Sequence[History], labels: list[str]) -> str:
    def written(run: History, key: str) -> str:
        return json.dumps(run.settings[key], ensure_ascii=False, default=str) if key in run.settings else "unset"

    known = [run for run in runs if run.settings]
    head = ["Key", *(label for run, label in zip(runs, labels, strict=True) if run.settings)]
    values = {key: [written(run, key) for run in known] for run in known for key in run.settings}
    rows = [[escape(cell) for cell in (key, *cells)] for key, cells in values.items()]
    different = [row for row in rows if len(set(row[1:])) > 1]
    parts = ["<h2>Configuration differences</h2>" if len(runs) > 1 else "<h2>Configuration</h2>"]
    parts += [
        f'<p class="note">{escape(str(run.folder))} has no readable config.toml.</p>'
        for run in runs
        if not run.settings
    ]
    if len(known) > 1:
        parts.append(html_table(head, different) if different else "<p>None.</p>")
    elif known:
        parts.append(f"<details><summary>Every key</summary>{html_table(head, rows)}</details>")
    return "\n".join(parts)
