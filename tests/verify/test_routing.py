import dataclasses
import json

import pytest

from tests.helpers import ROOT, tiny, torchtitan
from tests.parallel.cases import LIKE_DEEPSEEK, SPARSE
from tests.parity import reference_for
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace_job
from torchtitan.verify.trial import plan_trial

CONFIG = tiny(**SPARSE | LIKE_DEEPSEEK | {"steps": 2})


def with_nudged_choices(world, config, routing, nudges):
    """It changes only the choices, as rounding may, and no score."""
    traces = []
    for nudge in nudges:
        job = build_job(config, world)
        for block in list(job.model.stages[0].layers.values())[1:]:
            block.moe.router.register_forward_pre_hook(
                lambda _, args, nudge=nudge: (
                    args[0],
                    args[1] + nudge * (args[1].new_ones(12).cumsum(0) % 2),
                    *args[2:],
                )
            )
        traces.append(trace_job(job, routing=routing))
    return traces


def test_a_near_tie_is_replayed_and_a_wrong_choice_is_an_error():
    reference = reference_for(CONFIG)
    traces = run_ranks(1, "cpu", with_nudged_choices, CONFIG, reference.routing, [2.5e-4, 0.05])[0]
    slightly, badly = (compare(reference, [trace]) for trace in traces)
    assert slightly.ok and slightly.routing.near_ties > 0 and "near ties flipped in 1,728 decisions" in str(slightly)
    assert not badly.ok and not badly.mismatches and "were no near tie" in str(badly)

    for change in ({"losses": [1.001 * loss for loss in reference.routing.losses]}, {"buffers": {}}):
        wrong = dataclasses.replace(traces[0], routing=dataclasses.replace(traces[0].routing, **change))
        assert not compare(reference, [wrong]).ok


@pytest.mark.parametrize("as_configured", [False, True])
@pytest.mark.parametrize(("name", "ranks"), [("olmoe_1b_7b", 8), ("qwen3_30b_a3b", 32), ("deepseek_v3_671b", 512)])
def test_a_shipped_job_shrinks_and_keeps_its_degree(name, ranks, as_configured):
    config = load_config([f"--job.config_file={ROOT}/train_configs/{name}.toml"], ranks)
    small = runnable_recipe(plan_trial(config, ranks, 512, True, as_configured).layout, ranks)
    assert small.layout == runnable_recipe(config, ranks).layout and small.layout.ep > 1
    assert small.cost.parameters < runnable_recipe(config, ranks).cost.parameters / 50


@pytest.mark.slow
def test_the_command():
    job = ["--job.config_file=train_configs/debug_moe.toml", "--training.local_batch_size=1", "--model.n_layers=2"]
    result = torchtitan("verify", "--ranks=2", *job, "--parallelism.expert_parallel_degree=2", "--json")
    routing = json.loads(result.stdout)["routing"]
    assert result.returncode == 0 and routing["decisions"] == 6 * 2 * 2 * 128 and not routing["wrong_choices"]
