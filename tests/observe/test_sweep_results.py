"""The comparison of a sweep's trials, and its page."""

import re

import pytest

from tests.helpers import ROOT
from tests.sweep.sweeps import stored_sweep
from torchtitan.commands.main import run
from torchtitan.errors import InputError
from torchtitan.observe.report.sweep_charts import Mark, highest_shown
from torchtitan.observe.sweep_record import read_sweep
from torchtitan.observe.sweep_results import Results

LR, SEED, DIM = "optimizer.lr", "debug.seed", "model.dim"


def test_seeds_are_averaged_and_a_point_with_a_diverged_or_missing_seed_is_never_the_best(tmp_path):
    losses = {1: (3.0, 3.2), 2: (2.9, 3.1), 4: (2.0, None), 8: (1.0, ...)}
    trials = [({LR: lr, SEED: seed}, loss) for lr, pair in losses.items() for seed, loss in enumerate(pair)]
    results = Results(stored_sweep(tmp_path, trials))
    assert [point.settings for point in results.ranked] == [{LR: 2}, {LR: 1}, {LR: 4}, {LR: 8}]
    assert (results.best.loss, results.best.spread) == pytest.approx((3.0, 0.1 * 2**0.5))
    assert results.notes() == ["There is no result yet for 1 trial of 8."]


def test_a_sweep_in_which_all_diverge_has_no_best_but_a_page(tmp_path):
    assert Results(stored_sweep(tmp_path, [({LR: 1}, None), ({LR: 2}, None)])).as_json()["best"] is None
    assert run(["report", str(tmp_path)]) == 0


def test_the_edge_is_named_for_each_size_unless_the_key_can_go_no_further(tmp_path):
    best = {8: 4, 16: 2, 32: 1}
    trials = [
        ({DIM: dim, LR: lr, "optimizer.weight_decay": decay}, 100 / dim + abs(lr - best[dim]) + decay)
        for dim in best
        for lr in (1, 2, 4)
        for decay in (0.0, 0.1)
    ]
    assert Results(stored_sweep(tmp_path, trials)).notes() == [
        "With model.dim = 8, the best optimizer.lr, 4, lies at the edge of the grid. Add a higher value.",
        "With model.dim = 32, the best optimizer.lr, 1, lies at the edge of the grid. Add a lower value.",
    ]


def test_losses_on_different_held_out_sets_are_not_ranked_together(tmp_path):
    trials = [({"training.seq_len": 8, LR: 1}, 1.0), *(({"training.seq_len": 16, LR: lr}, 2.0 + lr) for lr in (1, 2))]
    results = Results(stored_sweep(tmp_path, trials))
    assert results.best.loss == 3.0 and results.shown_loss(results.points[0]) == "1.0000 (set 2)"
    assert any("2 different held-out sets" in note for note in results.notes())
    assert [[edge.key for edge in edges] for _, edges in results.optima] == [[], [LR]]


def test_a_far_off_loss_does_not_set_the_axis():
    lines = [
        [Mark(x, loss, 0) for x, loss in enumerate(losses)] for losses in ((3.1, 3.0, 3.05, 6.0, None), (2.0, 9.0))
    ]
    assert highest_shown(lines, 0.1) == 3.1


def test_the_page_plots_each_key_for_each_size_and_keeps_text_as_text(tmp_path):
    names = ["<script>alert(1)</script>", "$\\frac{"]
    trials = [
        ({DIM: dim, LR: lr, "job.description": name}, None if lr == 1 else 1 / dim + lr)
        for name in names
        for dim in (8, 16)
        for lr in (1e-4, 1e-2, 1)
    ]
    stored_sweep(tmp_path / "out", trials)
    assert run(["report", str(tmp_path / "out")]) == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and "diverged" in page
    section = next(each for each in page.split("<section>") if each.startswith("<h3>optimizer.lr"))
    assert "model.dim = 8" in section and "model.dim = 16" in section
    low, middle, high = (float(re.search(rf'x="([\d.]+)"[^>]*>{tick}</text>', section)[1]) for tick in (1e-4, 0.01, 1))
    assert middle - low == pytest.approx(high - middle, rel=1e-3)  # the axis is logarithmic

    stored_sweep(tmp_path / "other", trials[:1])
    assert run(["report", str(tmp_path / "other"), "--output", str(tmp_path / "out" / "report.html")]) == 2
    assert run(["report", str(tmp_path / "other"), str(tmp_path / "out")]) == 2


def test_a_stored_sweep_opens_and_a_newer_one_is_refused(tmp_path):
    trials = read_sweep(ROOT / "tests" / "stored" / "v1-sweep")
    assert [trial.status for trial in trials] == ["finished", "finished", "diverged"] * 2
    assert Results(trials).best.settings == {DIM: 64, LR: 0.01}
    (tmp_path / "sweep.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="A newer torchtitan"):
        read_sweep(tmp_path)
