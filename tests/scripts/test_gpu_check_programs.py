"""The programs of `gpu_check.sh`, on a CPU and at small sizes."""

import dataclasses
import json

import pytest

from benchmarks.sides import SHAPES
from scripts.gpu_check.checks import FIGURES, Machine, checks_for
from scripts.gpu_check.programs import benchmark, parity, two_ranks
from tests.helpers import ROOT
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe

TINY = ["--job.device=cpu", "--model.dim=256", "--model.n_heads=4", "--model.n_kv_heads=2", "--model.ffn_hidden_dim=96"]
TINY += ["--model.vocab_size=128", "--training.seq_len=64"]


def test_parity_keeps_each_layer_at_its_real_width():
    shapes = {}
    for check in checks_for(Machine("", 1), ROOT):
        module, _, *flags = check.commands[0].words
        if module == parity.__name__:
            trial = parity.trial_of([flag for flag in flags if flag != "--plant-error"], shrink=False)
            assert trial.layout.training.mixed_precision_param == "bfloat16" and trial.layout.training.seq_len == 2048
            assert trial.reference.training.mixed_precision_param == "float32"
            assert trial.reference.debug.reference_kernels and not trial.layout.debug.reference_kernels
            assert trial.layout.compile.enable == ("compiled" in check.name)
            shapes[check.name.removeprefix("parity-")] = runnable_recipe(trial.layout, 1).shape
    assert all(shape.dim >= 2048 and shape.n_layers == 1 for shape in shapes.values())
    assert shapes["dense"].ffn_hidden_dim == 14336
    assert shapes["experts"].spec.routers[0].n_experts == 128
    assert shapes["latent"].spec.layers[0].attention.kv_rank == 512
    assert shapes["windows"].spec.layers[0].attention.window == 1024


def right_and_planted(world, kind):
    return [parity.KINDS[kind](world, parity.trial_of(TINY, shrink=False), plant) for plant in (False, True)]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("kind", ["snapshots", "tasks", "training"])
def test_parity_passes_what_is_right_and_catches_a_planted_error(kind):
    ((right, planted),) = run_ranks(1, "cpu", right_and_planted, kind)
    assert right.ok and not right.caught, right
    assert planted.caught and not planted.ok, planted


@pytest.mark.slow
def test_the_probe_passes_on_cpu_ranks():
    assert run_ranks(2, "cpu", two_ranks.wrong_collectives) == [[], []]


@pytest.mark.slow
def test_the_benchmark_gives_figures_and_a_profile(monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "S", dataclasses.replace(SHAPES["S"], seq_len=32))
    assert benchmark.main(["transformers", "--shape=S", "--layers=1", "--micro-batch=4"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(FIGURES)]
    speed, profile = (json.loads(line.removeprefix(FIGURES)) for line in lines)
    assert speed["tokens_per_second"] * speed["step_seconds"] == pytest.approx(8 * 32)
    assert "aten::mm" in [kernel["name"] for kernel in profile["top_kernels"]]
