"""`torchtitan fit`, on tables and on sweeps."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.helpers import ROOT
from tests.scaling.ladders import LAW, fitted, grid, refusal, save_sweep, save_table, trial
from torchtitan.commands.main import run
from torchtitan.scaling.fit import fit_law
from torchtitan.scaling.plot import is_plot
from torchtitan.scaling.summary import summarize
from torchtitan.scaling.table import read_runs
from torchtitan.scaling.trials import read_trials


@pytest.fixture
def table(tmp_path):
    return save_table(tmp_path / "runs.csv", grid())


def test_it_answers_in_words_and_draws_a_plot(capsys, table, tmp_path):
    assert run(["fit", str(table), "--flops", "1e21", "--parameters", "1B", "--tokens", "2e10"]) == 0
    printed = capsys.readouterr().out
    assert "loss = 1.700 + 400 / N^0.340 + 1,500 / D^0.360" in printed and "127 times the most FLOPs" in printed
    assert "The run that you asked for, of 1.2e+20 FLOPs" in printed and "loss        2.3420" in printed
    assert ElementTree.parse(tmp_path / "outputs/fit_runs.svg").getroot().tag == "{http://www.w3.org/2000/svg}svg"


@pytest.mark.parametrize("asked", [(None, 1e9, 2e10), (1.2e20, None, 2e10), (1.2e20, 1e9, None)], ids=str)
def test_any_two_of_flops_size_and_tokens_describe_a_run(table, asked):
    found = summarize(fit_law(read_runs(table)), *asked).as_json()["prediction"]
    expected = {"parameters": 1e9, "tokens": 2e10, "flops": 1.2e20, "loss": float(LAW.loss(1e9, 2e10))}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--flops nan", "should be a number"),
        ("--flops 0", "should be a number"),
        ("--tokens 1e9", "Add --parameters or --flops"),
        ("--flops 1e6 --tokens 1e9", "too little"),
        ("--output runs.csv --overwrite", "ends in .svg"),
        ("--output logo.svg", "no plot of a fit"),
    ],
)
def test_bad_arguments_are_refused(capsys, table, tmp_path, words, phrase):
    (tmp_path / "logo.svg").write_text("<svg/>")
    assert phrase in refusal(capsys, table, *words.split())


def test_a_source_that_is_neither_is_refused(capsys, tmp_path):
    assert "has no sweep.json" in refusal(capsys, tmp_path)
    assert "Cannot read" in refusal(capsys, tmp_path / "absent.csv")


def test_it_needs_neither_torch_nor_matplotlib(table):
    code = (
        "import sys; sys.modules.update(torch=None, matplotlib=None); from torchtitan.commands.main import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", code, "fit", table], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "needs the report extra" in result.stdout, result.stderr


def test_a_sweeps_optimum_spends_the_budget_by_the_models_own_count(capsys, tmp_path):
    def cost(size):
        return 6 * size * (1e9 / size) ** 0.25

    folder = save_sweep(tmp_path / "sweep", [trial(*row, cost(row[0])) for row in grid()], epoch_tokens=1e8)
    found = fitted(capsys, folder, "--flops", "1e17")
    sizes = np.geomspace(2e6, 1e8, 10_000)
    size, best = sizes[LAW.loss(sizes, 1e17 / cost(sizes)).argmin()], found["optimum"]
    assert (best["parameters"], best["tokens"]) == pytest.approx((size, 1e17 / cost(size)), rel=2e-3)
    assert best["epochs"] == pytest.approx(best["tokens"] / 1e8) and "bends the law: trial-5," in found["notes"][0]
    assert found["output"] == str(folder / "fit.svg") and is_plot(folder / "fit.svg")


def test_the_best_setting_counts_by_its_mean_over_seeds(tmp_path):
    losses = {(8, 0): 3.0, (8, 1): 3.2, (16, 0): 2.9, (16, 1): 3.5, (32, 0): 2.0, (32, 1): None}
    trials = [
        trial(10**6, 10**7 + 1024 * batch, loss, settings={"training.global_batch_size": batch, "debug.seed": seed})
        for (batch, seed), loss in losses.items()
    ]
    runs = read_trials(save_sweep(tmp_path, [*trials, trial(10**6, 10**8, None, finished=False)]))
    assert runs.loss == pytest.approx([3.1])
    unfinished, differences, diverged, *_ = runs.notes
    assert unfinished.endswith("has run them: trial-6.") and differences.endswith("in training.global_batch_size.")
    assert diverged.startswith("Diverged") and diverged.endswith(": trial-5.")


ON_TRAINING_DATA = {"loss_kind": "training", "held_out": None}


@pytest.mark.parametrize(
    ("most", "last"),
    [
        ({}, {"held_out": "another"}),
        ({}, ON_TRAINING_DATA),
        (ON_TRAINING_DATA, ON_TRAINING_DATA | {"settings": {"training.dataset_path": "other"}}),
    ],
)
def test_losses_on_different_sets_are_refused(capsys, tmp_path, most, last):
    *rows, row = grid()
    folder = save_sweep(tmp_path, [*(trial(*each, **most) for each in rows), trial(*row, **last)])
    assert "different held-out sets, which do not compare: those of trial-0 and trial-11" in refusal(capsys, folder)
