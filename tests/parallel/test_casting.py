"""Mixed precision on one rank, which does without FSDP, against the same job under FSDP."""

import importlib.util

import numpy as np
import pytest
from torch.distributed.fsdp import FSDPModule

from tests.helpers import ROOT, case_id, tiny
from tests.parity import each, tiered
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace_job

SMALL = {"precision": "bfloat16", "layers": 2, "steps": 3, "recompute": "none"}
QUICK = [{"tied": True, "local": 4, "recompute": "full"}, {"experts": 4, "model__moe__top_k": 2}]
SLOW = [
    {},
    {"recompute": "selective", "selective": "op", "model__name": "qwen3"},
    {"in_backward": True, "training__max_norm": 0},
    {"optimizer__name": "Muon", "training__z_loss_weight": 0.01},
    {"reference": True, "dropout": 0.2, "recompute": "full"},
    {"compile__enable": True, "compile__backend": "aot_eager"},
    {"compile__enable": True, "compile__backend": "aot_eager", "compile__enable_compiled_autograd": True},
]
if importlib.util.find_spec("torchao"):
    WIDTHS = {"model__dim": 32, "model__n_heads": 8, "model__n_kv_heads": 4}
    SLOW.append({"model__converters": "float8", "quantize__linear__float8__emulate": True, **WIDTHS})


def traced(world, config):
    job = build_job(config, world)
    return isinstance(job.model.stages[0], FSDPModule), trace_job(job)


@pytest.mark.parametrize("case", tiered(QUICK + SLOW, QUICK.__contains__), ids=case_id)
def test_casting_gives_the_bits_of_fsdp(case):
    configs = [tiny(**SMALL | case, reshard=reshard) for reshard in ("default", "always")]
    (((sharded, found), (was_sharded, expected)),) = run_ranks(1, "cpu", each, traced, configs)
    assert was_sharded and not sharded
    assert found.losses == expected.losses and found.gradients.keys() == expected.gradients.keys()
    for name, gradient in expected.gradients.items():
        assert np.array_equal(found.gradients[name].values, gradient.values), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"training__enable_cpu_offload": True},
        {"local": 4, "parallelism__fsdp_keep_unsharded": "weights"},
        {"compile__enable": True, "compile__backend": "aot_eager", "recompute": "full"},
        {"model__name": "gpt2", "plugins": ROOT / "examples" / "gpt2.py"},
    ],
    ids=case_id,
)
def test_a_job_that_casts_would_not_serve_keeps_fsdp(case):
    ((sharded, _),) = run_ranks(1, "cpu", traced, tiny(**SMALL | case))
    assert sharded
