"""Data-parallel degrees that do not divide the batch, against one process: no blank sequence may count anywhere."""

import pytest

from tests.helpers import case_id, ranks_of, tiny
from tests.parallel.cases import CUSTOM, SPARSE, custom_family  # noqa: F401
from tests.parity import Table, tiered
from torchtitan.recipe.resolve import check_recipe

SHORT = {"layers": 2, "steps": 2}
THREE = SHORT | {"shard": 3, "batch": 4}
ANY_TOKEN = CUSTOM | {"model__every_token": True}

QUICK = [
    THREE | {"local": 1, "training__z_loss_weight": 0.01},
    THREE | SPARSE | {"local": 2, "ep": 3},
    THREE | ANY_TOKEN | {"local": 2, "dropout": 0.1},
    SHORT | ANY_TOKEN | {"pp": 3, "layers": 3, "batch": 7, "local": 4},
]
CASES = [
    *QUICK,
    SHORT | {"replicate": 3, "batch": 7, "local": 2, "phases": "[{start_step = 2, global_batch_size = 5}]"},
    THREE | SPARSE | {"local": 1, "model__moe__aux_loss_scope": "global", "recompute": "full"},
    SHORT | SPARSE | {"pp": 2, "shard": 2, "batch": 5, "local": 2},
    SHORT | ANY_TOKEN | {"pp": 2, "shard": 2, "batch": 5, "local": 4, "microbatches": 2},
    SHORT | {"pp": 2, "shard": 2, "batch": 3, "layers": 4, "schedule": "DualPipeV", "tied": True},
    SHORT | ANY_TOKEN | {"tp": 2, "shard": 2, "batch": 3},
    SHORT | SPARSE | {"cp": 2, "shard": 2, "batch": 3},
]
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in QUICK), ids=case_id)
def test_uneven_shares_match_one_process(case):
    assert check_recipe(tiny(**case), ranks_of(case)).batch.blank_share
    TABLE.assert_matches(case)
