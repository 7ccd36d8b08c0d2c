"""The ladders in train_configs/."""

import json

import pytest

from tests.helpers import ROOT
from tests.scaling.ladders import fitted, following, save_table
from torchtitan.commands.main import run
from torchtitan.config.loading import named_device
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.scaling.trials import read_trials
from torchtitan.sweep.trials import Sweep

LAPTOP, GPUS = (f"--job.config_file={ROOT}/train_configs/ladder_{name}.toml" for name in ("laptop", "8gpu"))


def test_every_trial_for_8_gpus_can_run_and_together_they_determine_a_law(capsys, tmp_path):
    sweep = Sweep([GPUS], 8, named_device("H100"))
    recipes = [runnable_recipe(sweep.own_config(index), 8) for index in range(len(sweep))]
    assert not [note for recipe in recipes for note in recipe.notes()]
    pairs = [(each.cost.parameters, each.timeline.tokens_after(each.config.training.steps)) for each in recipes]
    assert (round(pairs[0][0] / 1e6), round(pairs[-1][0] / 1e6)) == (37, 383)  # as the file says
    found = fitted(capsys, save_table(tmp_path / "runs.csv", following(pairs, noise=0.002)))
    assert len(found["runs"]) == 20


@pytest.mark.slow
def test_the_laptops_trials_can_run_offline_and_a_trained_one_is_read_back(capsys, tmp_path):
    assert run(["sweep", LAPTOP, "--check", "--json"]) == 0
    trials = json.loads(capsys.readouterr().out)["trials"]
    assert run(["sweep", LAPTOP, "--trial=0"]) == 0
    runs = read_trials(tmp_path / "outputs/ladder_laptop")
    assert (runs.tokens.tolist(), runs.flops.tolist()) == ([trials[0]["tokens"]], [trials[0]["flops"]])
    assert max(trial["tokens"] for trial in trials) < 1.5 * runs.epoch_tokens
