"""CompleteP on layouts, against one process. Gemma 3's tied matrix and centred norms take every kind of factor."""

import pytest

from tests.helpers import case_id
from tests.parity import Table

JOB = {"model__parametrization": "completep", "model__base_dim": 10, "model__base_n_layers": 2}
JOB |= {"model__name": "gemma3", "model__base_head_dim": 2, "optimizer__weight_decay": 1.0}
CASES = [
    JOB | {"shard": 2, "tp": 2, "in_backward": True, "local": 3},
    JOB | {"pp": 2, "shard": 2, "optimizer__name": "Muon"},
]
TABLE = Table(CASES)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
