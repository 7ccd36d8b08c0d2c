"""Biased routers, clamped experts with biases, and gated shared experts, on every layout against one process."""

import numpy as np
import pytest

from tests.helpers import case_id, curve
from tests.jobs import assert_close, finish, tensors_at
from tests.parallel.cases import CLAMPED, GATED, POOLED, SPARSE, needs_torchao
from tests.parity import Table, tiered

COMMON = SPARSE | CLAMPED | GATED | POOLED | {"steps": 3}
BY_OP = {"recompute": "selective", "selective": "op"}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "compile__components": "model"}
QUICK = [{"tp": 2}, {"shard": 2, "ep": 2, "local": 3, **BY_OP}]
SLOW = [
    {"tp": 2, "ep": 2, "recompute": "full"},
    {"tp": 2, "reference": True},
    {"cp": 2, "ep": 2},
    {"shard": 2, "ep": 2, "optimizer__name": "Muon"},
    {"shard": 2, "ep": 2, "model__frozen_prefix": "layers.1.moe.experts."},
    {"tp": 2, **COMPILED},
    {"shard": 2, "ep": 2, "recompute": "full", **COMPILED, "compile__backend": "inductor"},
    # FSDP cannot divide these experts evenly, so it divides their channels.
    {"shard": 2, "tp": 2, "experts": 5},
    {"shard": 4, "ep": 2, "experts": 6},
    {"pp": 2, "shard": 2, "ep": 2, "schedule": "ZBVZeroBubble", "layers": 4},
]
CASES = [COMMON | case for case in QUICK + SLOW]
TABLE = Table(CASES)


def short_id(case):
    return case_id({name.rpartition("__")[2]: value for name, value in case.items() if COMMON.get(name) != value})


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[: len(QUICK)]), ids=short_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    if not case.get("compile__enable"):
        TABLE.assert_quiet(case)


JOB = COMMON | {"metrics__log_freq": 1, "lr_scheduler__total_steps": 4, "lr_scheduler__warmup_steps": 1, "steps": 4}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("straight"), **JOB)
    return dump


@pytest.mark.slow
def test_a_run_resumes_on_another_layout(straight, tmp_path):
    finish(tmp_path, **JOB | {"steps": 2, "shard": 2, "ep": 2})
    finish(tmp_path, **JOB, tp=2)
    np.testing.assert_allclose(curve(tmp_path, "loss", "aux_loss"), curve(straight, "loss", "aux_loss"), rtol=1e-5)
    assert_close(tensors_at(tmp_path, 4), tensors_at(straight, 4), 1e-3)


@needs_torchao
@pytest.mark.slow
def test_float8_stays_near_float32(straight, tmp_path):
    finish(tmp_path, **JOB, model__converters="float8", quantize__linear__float8__emulate=True, shard=2, ep=2)
    assert 0 < np.abs(np.subtract(curve(tmp_path, "loss"), curve(straight, "loss"))).max() < 0.02
