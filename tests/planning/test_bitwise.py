"""The bitwise mode's memory and traffic: the formula against the dry run, and both against theory."""

import pytest

from tests.helpers import case_id, flags, ranks_of
from tests.planning.plans import H100, estimated, job
from torchtitan.commands.main import run
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe

PARAMETERS = 2 * 218_112_000 + 2 * 32000 * 4096 + 4096
GRADIENTS_KEPT = {"parallelism__fsdp_keep_unsharded": "weights_and_gradients"}
THIN = {"model__dim": 2048, "experts": 64, "model__moe__top_k": 8, "model__moe__hidden_dim": 768}
MICROBATCH = "training__bitwise_microbatch_size"
CASES = [
    {"layers": 2, "training__bitwise": True} | case
    for case in (
        {"replicate": 2, "shard": 4, "batch": 20},
        {"pp": 2, "shard": 4, "batch": 12, "layers": 4},
        {"pp": 2, "shard": 2, "batch": 6, "layers": 4, **GRADIENTS_KEPT},
        {},
        {"seq_len": 256, "batch": 2, "tied": True},
        {"shard": 4, "layers": 3},
        {"shard": 64, "recompute": "full", "tied": True},
        {"shard": 8, "local": 4, MICROBATCH: 4, "recompute": "selective", "selective": "op", "layers": 3},
        {"replicate": 2, "batch": 4},
        {"shard": 4, "batch": 12, **GRADIENTS_KEPT},
        {"shard": 2, "tp": 4, "batch": 4},
        {"pp": 2, "tp": 2, "batch": 2, "schedule": "Interleaved1F1B", "recompute": "full", "layers": 4},
        {"cp": 4, "seq_len": 32768},
        THIN | {"shard": 8},
        THIN | {"shard": 4, "tp": 2},
        THIN | {"shard": 8, "ep": 4, "local": 2, MICROBATCH: 2},
        THIN | {"shard": 8, "ep": 8, "batch": 16, "recompute": "full"},
    )
]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_the_formula_agrees_with_the_dry_run(case):
    formula = worst_footprint(check_recipe(job(**case), ranks_of(case)), H100)
    assert HEADROOM < formula.tensors / estimated(**case).worst.tensors < 1.12


@pytest.mark.slow
def test_muon_is_estimated_on_a_cpu(capsys):
    assert run(["estimate", "--ranks=1", *flags(optimizer__name="Muon", training__bitwise=True, layers=2)]) == 0
    assert "It fits" in capsys.readouterr().out


def test_gradients_are_held_and_sent_in_float64_for_blank_passes_too():
    worst, head = estimated(**CASES[0]).worst, 32000 * 4096 + 4096
    assert worst.memory["gradients"] >= 8 * PARAMETERS // 4
    assert worst.traffic["dp_replicate"] == 8 * PARAMETERS // 4
    assert worst.traffic["dp_shard"] == 3 * (2 * (2 * PARAMETERS - head) + 8 * PARAMETERS) * 3 // 4


@pytest.mark.slow
@pytest.mark.parametrize(("index", "reductions"), [(1, 3), (2, 1)])
def test_a_stage_reduces_each_microbatch_unless_it_keeps_its_gradients(index, reductions):
    result, shards = estimated(**CASES[index]), CASES[index]["shard"]
    expected = (2 + 8 * reductions) * result.recipe.cost.parameters * (shards - 1) // shards
    assert sum(stage.traffic["dp_shard"] for stage in result.footprints) == expected


def test_the_time_counts_the_wider_and_more_frequent_reductions():
    def transfers(**case):
        """The job is compiled, since an eager one computes for so long that it hides most of its reductions."""
        recipe = check_recipe(job(pp=2, shard=64, batch=512, local=8, seq_len=512, compile__enable=True, **case), 128)
        return step_time(recipe, H100).communication

    plain, once = transfers(), transfers(training__bitwise=True, **GRADIENTS_KEPT)
    assert 1.5 < once / plain < (2 + 8) / (2 + 4)  # latencies and the activations' transfers do not grow
    assert transfers(training__bitwise=True) > 4 * once
