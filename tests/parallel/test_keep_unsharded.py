"""`parallelism.fsdp_keep_unsharded` against one process, and the collectives that it spares."""

import pytest
import torch

from tests.helpers import case_id, tiny
from tests.parity import Table, each
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job

KEEP = "parallelism__fsdp_keep_unsharded"
SMALL = {"shard": 2, "local": 2, "layers": 2, "steps": 3}
WEIGHTS, BOTH = SMALL | {KEEP: "weights"}, SMALL | {KEEP: "weights_and_gradients"}
OFFLOAD = {"training__enable_cpu_offload": True}
INTERLEAVED = {"pp": 2, "schedule": "Interleaved1F1B", "layers": 4}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "recompute": "none"}
QUICK = [WEIGHTS | OFFLOAD, BOTH | {"in_backward": True, "tied": True}]
SLOW = [
    kept | case
    for kept in (WEIGHTS, BOTH)
    for case in (
        {"recompute": "full"},
        {"reshard": "always"},
        OFFLOAD | {"in_backward": True},
        COMPILED | {"compile__enable_compiled_autograd": True},
        {"shard": 1, "replicate": 2},
        {"shard": 1, "cp": 2},
        {"replicate": 2, "local": 1},
        {"tp": 2, "tied": True},
        {"pp": 2, "tied": True, "in_backward": True},
        INTERLEAVED | OFFLOAD,
        {"pp": 2, "schedule": "ZBVZeroBubble", "layers": 4, "recompute": "none", "tied": True},
    )
]
TABLE = Table([*QUICK, *SLOW])


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def collectives(world, config):
    """The gathers and reduce-scatters of the second step, and its loss."""
    job = build_job(config, world)
    job.step(job.feed.next())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = job.step(job.feed.next())
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    return *(sum(kind in name for name in names) for kind in ("gather", "scatter")), result.loss.item()


@pytest.mark.parametrize(
    "case",
    [{}, *(pytest.param(case, marks=pytest.mark.slow) for case in ({"pp": 2}, INTERLEAVED))],
    ids=case_id,
)
def test_three_accumulation_steps_gather_and_reduce_once(case):
    configs = [tiny(**kept | case, precision="bfloat16") for kept in (SMALL | {"reshard": "never"}, WEIGHTS, BOTH)]
    for (gathers, reductions, loss), weights, both in run_ranks(
        2 * case.get("pp", 1), "cpu", each, collectives, configs
    ):
        assert gathers and reductions
        assert weights == (gathers / 3, reductions, loss)
        assert both == (gathers / 3, reductions / 3, pytest.approx(loss, abs=1e-3))
