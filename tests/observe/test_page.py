import json
import math
import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.commands.main import run
from torchtitan.observe.report.charts import heatmap, thinned
from torchtitan.observe.report.history import History, read_history
from torchtitan.observe.report.series import MOST_SAMPLES, LayerLoads, LoadSample

MARKUP = '<script>alert("$x^$")</script> & <img src=x>'


def row(step, startup=1.0, **figures):
    usual = {"loss": 5 / step, "grad_norm": 1.0, "lr": 1e-3, "tokens_per_second": 900.0, "peak_memory_bytes": 2**30}
    return {"step": step, **usual, "seconds": {"steps": 3.0 * startup, "startup": startup}, **figures}


def write_run(folder, rows, tail="", encoding="utf-8", newline="\n", **sections):
    folder.mkdir(parents=True)
    text = "".join(json.dumps(each) + "\n" for each in rows) + tail
    (folder / "metrics.jsonl").write_text(text, encoding=encoding, newline=newline)
    (folder / "config.toml").write_text(tomli_w.dumps(sections))
    return str(folder)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_runs_are_overlaid_with_their_differences_and_text_stays_text(tmp_path):
    rows = [row(1), row(2, val_loss=2.625), row(3, loss=None, grad_norm=math.nan), row(4, loss=math.inf)]
    job = {"description": MARKUP}
    first = write_run(tmp_path / "<b>" / "out", rows, job=job, optimizer={"lr": 0.125, "eps": 0.5})
    second = write_run(tmp_path / "other" / "out", rows[:1], job=job, optimizer={"lr": 0.375, "eps": 0.5})
    assert run(["report", first, second, "--output", str(tmp_path / "new" / "page.html")]) == 0
    page = Page(tmp_path / "new" / "page.html")
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 6
    assert {MARKUP, "<b>/out", "other/out", "2.6250", "optimizer.lr", "0.125", "0.375", "75.0%"} <= set(page.texts)
    assert "optimizer.eps" not in page.texts


def test_sets_and_tasks_of_several_runs_stand_side_by_side_against_tokens(tmp_path, capsys):
    name = f"val/{MARKUP}/loss"
    rows = [row(step, tokens=step * 10**6, **{name: step / 8, "tasks/quiz/acc": 0.5}) for step in (1, 2, 3, 4, 2)]
    first = write_run(tmp_path / "first", [*rows, row(3, tokens=3 * 10**6)])
    second = write_run(tmp_path / "second", [row(1, tokens=10**7, **{name: 0.75})])
    assert run(["report", first, second, "--json"]) == 0
    scores = [each["scores"] for each in json.loads(capsys.readouterr().out)["runs"]]
    assert scores == [{name: 0.25, "tasks/quiz/acc": 0.5}, {name: 0.75}]
    page = Page(tmp_path / "first" / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert {name, "tasks/quiz/acc", "0.2500", "0.7500", "tokens", "10M"} <= set(page.texts)
    assert "step" not in page.texts


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}])
def test_a_cut_last_line_is_no_damage(tmp_path, saved):
    history = read_history(write_run(tmp_path / "run", [row(1), row(2)], '{"step": 3, "lo', **saved))
    assert (list(history.series["step"]), history.unreadable) == ([1, 2], 0)


def test_lines_that_are_not_rows_are_counted(tmp_path):
    tail = "\n[1]\n" + "[" * 5000 + '\n{"step": "x"}\n{"step": 2, "loss": "high", "seconds": 3, "lr": 1e999}\n'
    history = read_history(write_run(tmp_path / "run", [row(1)], tail))
    assert (list(history.series["step"]), history.unreadable) == ([1, 2], 3)
    assert run(["report", str(tmp_path / "run")]) == 0


def test_restarts_are_found_whether_or_not_they_repeat_steps(tmp_path):
    rows = [row(1), row(2), row(3), row(4), row(3, startup=2.0, loss=9.0), row(4, startup=3.0)]
    history = read_history(write_run(tmp_path / "run", rows))
    assert history.restarts == [3, 4]
    assert list(history.series["loss"]) == [5, 2.5, 9, 1.25]


@given(st.lists(st.integers(1, 20), min_size=1))
def test_the_latest_row_of_a_step_stands(steps):
    history = History(None, {})
    for index, step in enumerate(steps):
        history.add({"step": step, "loss": index})
    standing = [index for index, step in enumerate(steps) if all(later > step for later in steps[index + 1 :])]
    assert list(history.series["loss"]) == standing


def test_only_sparse_runs_show_their_balancing_and_loads(tmp_path):
    figures = {"aux_loss": 0.01, "router_z_loss": 0.1, "moe/max_load": 2.5, "layers/1/max_load": 2.5}
    sparse = write_run(tmp_path / "sparse", [row(1, **figures), row(2, **figures, **{"layers/2/max_load": "high"})])
    dense = write_run(tmp_path / "dense", [row(1)])
    assert run(["report", sparse, dense]) == run(["report", dense]) == 0
    page = Page(tmp_path / "sparse" / "report.html")
    assert {"Load-balancing loss", "Router z-loss", "Load of the worst layer"} <= set(page.texts)
    assert page.texts.count("Load of each layer: ") == 1 and all(link.startswith("#") for link in page.links)
    assert not re.search("expert|balancing|router|load", " ".join(Page(tmp_path / "dense" / "report.html").texts), re.I)


def test_a_heat_map_colours_each_cell_by_its_load():
    svg = heatmap([LoadSample(1, {3: 1.1, 4: 9}), LoadSample(2, {3: 1.2, 4: 2}), LoadSample(3, {3: 9})])
    assert dict(re.findall(r'<path stroke="(#\w+)" d="([^"]*)"', svg)) == {
        "#e8f1f8": "M0 0.5h2",
        "#7f0d22": "M2 0.5h1M0 1.5h1",
        "#fdc980": "M1 1.5h1",
    }


def test_the_loads_of_a_long_and_deep_run_take_little_room():
    noise = np.random.default_rng(0).uniform(1, 5, (101, 94)).tolist()
    rows = [{f"layers/{layer}/max_load": load for layer, load in enumerate(loads)} for loads in noise]
    loads = LayerLoads()
    for index in range(10**6):
        rows[index % 101]["step"] = index + 1
        loads.add(rows[index % 101], index)
    samples = loads.samples()
    assert MOST_SAMPLES / 2 < len(samples) <= MOST_SAMPLES + 1 and (samples[0].step, samples[-1].step) == (1, 10**6)
    assert len(heatmap(samples)) < 150_000


@pytest.mark.parametrize("resumed", [1, 200, 201, 202, 300])
def test_the_loads_of_steps_that_were_lost_are_dropped(resumed):
    history = History(None, {})
    for load, steps in ((9, range(1, 301)), (1, range(resumed, resumed + 6))):
        for step in steps:
            history.add({"step": step, "layers/0/max_load": load})
    samples = history.layer_loads.samples()
    assert [sample.step for sample in samples] == sorted({*range(1, resumed + 6, 4), resumed + 5})
    assert all(sample.loads == {0: 9 if sample.step < resumed else 1} for sample in samples)


def test_a_million_points_are_thinned_and_keep_their_spikes():
    values = np.linspace(5, 1, 10**6)
    values[[123_457, 900_001]] = 50, -3
    kept = thinned(values)
    assert len(kept) <= 1202 and {0, 123_457, 900_001, 10**6 - 1} <= set(kept)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "has no metrics.jsonl"),
        ("", "holds no logged step"),
        ('{"step": 1, "format_version": 2}\n', "newer torchtitan"),
        ("x" * 10**6, "characters"),
    ],
    ids=["absent", "empty", "newer", "endless"],
)
def test_a_folder_with_no_usable_metrics_is_refused(tmp_path, capsys, content, phrase):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    assert run(["report", str(tmp_path)]) == 2
    assert re.fullmatch(f"error: .*{phrase}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "report.html").exists()


def test_without_matplotlib_it_says_what_to_install(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run(["report", write_run(tmp_path / "run", [row(1)])]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_a_run_with_no_finite_loss_shows_its_crosses(tmp_path):
    assert run(["report", write_run(tmp_path / "run", [row(step, loss=None) for step in (1, 2, 3)])]) == 0
    assert "Not logged: validation loss," in (tmp_path / "run" / "report.html").read_text()


def test_rows_of_many_sources_are_read_and_json_has_their_losses(tmp_path, capsys):
    sources = {f"data/{'folder/' * 20}{index}/{name}": 1 for index in range(200) for name in ("tokens", "epochs", "x")}
    rows = [row(1, **sources), row(2, val_loss=3.5, **sources), row(4, loss=None, **sources), row(5, **sources)]
    assert run(["report", write_run(tmp_path / "run", rows), "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["runs"]
    assert (found["step"], found["loss"], found["val_loss"]) == (5, 1, 3.5)
    assert (found["losses"], found["val_losses"]) == ([[1, 5], [2, 2.5], [5, 1]], [[2, 3.5]])


def test_a_full_disk_is_not_wrong_input(tmp_path):
    assert run(["report", write_run(tmp_path / "run", [row(1)]), "--output", "/dev/full"]) == 1


def test_the_secrets_of_an_older_run_are_not_shown(tmp_path, capsys):
    url = "https://me:hunter2hunter2@example.org/a.jsonl?Signature=opensesame"
    folder = write_run(tmp_path / "run", [row(1, **{f"val/{url}/loss": 2.0})], training={"dataset_path": url})
    (tmp_path / "run" / "recoveries.jsonl").write_text(json.dumps({"step": 1, "cause": f"Cannot read {url}."}) + "\n")
    assert run(["report", folder, "--json"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text()):
        assert "example.org/a.jsonl" in text and "hunter2" not in text and "opensesame" not in text
