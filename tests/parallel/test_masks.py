"""Packed documents on each layout and back end, against one process with the reference kernels."""

import pytest

from tests.helpers import case_id, ranks_of, tiny
from tests.parallel.packed import trace_packed
from tests.parity import Table, against_one_process, tiered

MASKED = {"data__document_masking": True, "layers": 2, "steps": 2}
CASES = [
    MASKED | case
    for case in (
        {},
        {"model__attention": "sdpa", "recompute": "selective", "selective": "op"},
        {"tp": 2, "split_attention": "1"},
        {"pp": 2},
        {"cp": 2, "model__attention": "sdpa", "recompute": "selective", "selective": "op"},
        {"cp": 2, "rotate": "alltoall", "reference": True},
        {"cp": 3},
        {"cp": 3, "rotate": "alltoall", "local": 4},
        {"cp": 3, "balancer": "none", "model__attention": "sdpa"},
        {"cp": 3, "rotate": "alltoall", "balancer": "none"},
        {"cp": 2, "tp": 2},
        {"cp": 2, "pp": 2, "rotate": "alltoall"},
    )
]
TABLE = Table(CASES, trace_packed)


@pytest.mark.parametrize(
    "case", tiered(CASES, lambda case: case == MASKED or ranks_of(case) == case.get("cp") == 2), ids=case_id
)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def test_the_comparison_would_notice_a_missing_mask():
    unmasked = tiny(**MASKED | {"data__document_masking": False})
    assert not against_one_process(unmasked, TABLE.results(MASKED), trace_packed).ok
