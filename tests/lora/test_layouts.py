"""Adapters on each layout against one process, in bits and after a kill, and what their frozen base saves."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import case_id, ranks_of, rows, tiny
from tests.launch.conftest import trial  # noqa: F401
from tests.launch.recovering import SETTINGS
from tests.parallel.bits import bits_of, differing
from tests.parallel.cases import ASYNC, GATED, SPARSE, trace_overlapped
from tests.parity import Table, against_one_process, tiered
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job
from torchtitan.training.run import train
from torchtitan.verify.trace import trace

LORA = {"lora__rank": 3, "lora__alpha": 7, "lora__targets": ".", "layers": 2, "steps": 2}
EXPERTS = SPARSE | GATED | LORA
TWO_STAGES = {"pp": 2, "local": 6}
QUICK = [LORA | {"tp": 2, "tied": True, "model__attention_bias": True}]
SLOW = [
    LORA | {"shard": 2, "local": 3, "optimizer__name": "Muon", "model__mtp__depth": 1},
    LORA | {"tied": True, "in_backward": True, **TWO_STAGES},
    LORA | {"lora__targets": "output", "tied": True, **TWO_STAGES},
    LORA | {"schedule": "ZBVZeroBubble", "layers": 4, "recompute": "none", **TWO_STAGES},
    LORA | {"cp": 2, "recompute": "selective", "selective": "op", "training__freeze": r"layers\.0\."},
    LORA | {"tp": 2, "compile__enable": True, "compile__backend": "aot_eager", "recompute": "full"},
    EXPERTS | {"lora__targets": r"experts\.w2", "shard": 2, "ep": 2, "local": 6},
    EXPERTS | {"replicate": 2, "local": 6, "compile__enable": True, "compile__backend": "aot_eager"},
    EXPERTS | {"tp": 2, "shard": 2, "local": 6, "optimizer__name": "Muon"},
    EXPERTS | {"shard": 4, "ep": 2, "local": 3, "optimizer__name": "Muon", "recompute": "selective", "selective": "op"},
]
TABLE = Table(QUICK + SLOW)


@pytest.mark.parametrize("case", tiered(TABLE.cases, QUICK.__contains__), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    gradients = [shard.values for each in TABLE.results(case) for shard in each.gradients.values()]
    assert gradients and all("lora_" in name for each in TABLE.results(case) for name in each.gradients)
    assert "experts" in case or all(values.any() for values in gradients if values.size)


@pytest.mark.slow
def test_async_tensor_parallelism_keeps_the_adapters():
    case = LORA | ASYNC | {"lora__targets": "wq,w2"}
    result = against_one_process(tiny(**case), run_ranks(ranks_of(case), "cpu", trace_overlapped, tiny(**case)), trace)
    assert result.ok, str(result)


@pytest.mark.slow
def test_a_bitwise_job_has_the_same_bits_on_any_layout():
    case = EXPERTS | {"steps": 3, "precision": "bfloat16", "batch": 4, "local": 1}
    layouts = [{"threads": 2, "recompute": "full"}, {"shard": 2, "ep": 2}, {"pp": 2, "local": 4}]
    expected, *others = bits_of(case, *(case | layout for layout in layouts))
    assert [differing(found, expected) for found in others] == [[]] * len(layouts)


@pytest.mark.slow
@pytest.mark.parametrize("saves", [True, False])
def test_a_killed_job_goes_on_from_its_snapshot_with_the_same_bits(trial, tmp_path_factory, saves):  # noqa: F811
    case = LORA | {"steps": 8, "checkpoint__enable": saves, "training__bitwise": True, "batch": 4, "local": 1}
    undisturbed = tmp_path_factory.mktemp("undisturbed")
    run_ranks(1, "cpu", train, tiny(**SETTINGS | case, dump=undisturbed))
    trial.plan(["die", "step", 1, 6], **case)
    assert trial.launch("--ranks=2").wait(600) == 0, trial.log
    assert len(trial.recoveries) == 1 and "snapshot" in trial.recoveries[0]["source"]
    found, expected = (
        [(row["loss"], row["grad_norm"]) for row in rows(each).values()] for each in (trial.dump, undisturbed)
    )
    assert found == expected


def flops_of_step(world, config):
    job = build_job(config, world)
    with FlopCounterMode(display=False) as counter:
        job.step(job.feed.next())
    return counter.get_total_flops()


def flops_of_both(world, configs):
    return [flops_of_step(world, config) for config in configs]


def test_the_base_costs_no_matmul_for_a_weights_gradient():
    """Of a linear's three matmuls, the one for its weight goes."""
    sizes = {"model__dim": 96, "model__ffn_hidden_dim": 192, "precision": "bfloat16", "recompute": "none", "layers": 2}
    configs = [tiny(**sizes), tiny(**LORA | sizes | {"lora__rank": 1})]
    ((whole, adapted),) = run_ranks(1, "cpu", flops_of_both, configs)
    assert 0.55 < adapted / whole < 0.72
