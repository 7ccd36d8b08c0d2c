"""Muon on each layout against one process: six clipped steps of loss, gradient norm and updates."""

import pytest

from tests.helpers import case_id
from tests.parity import Table, tiered

MUON = {"optimizer__name": "Muon", "layers": 2}
SPARSE = {"experts": 4, "model__moe__top_k": 2, "model__moe__hidden_dim": 12}
LAYOUTS = [
    {"shard": 3, "local": 4},
    {"replicate": 3, "local": 4},
    {"shard": 2, "tp": 2, "local": 6},
    {"replicate": 2, "tp": 2, "local": 6, "split_mlp": "1"},
    {"shard": 4, "ep": 2, "local": 3, **SPARSE},
]
CASES = [layout | MUON for layout in LAYOUTS]
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: False), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    TABLE.assert_quiet(case)
