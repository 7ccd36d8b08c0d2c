"""Biased routers, clamped experts with biases, and gated shared experts, on every layout against one process."""

import pytest

from tests.helpers import case_id
from tests.parallel.cases import CLAMPED, GATED, POOLED, SPARSE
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
    {"shard": 2, "tp": 2},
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
