import pytest

from tests.helpers import case_id, tiny
from tests.parity import Table, tiered
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.trace import trace

SMALL = {"layers": 2, "steps": 3}
OFFLOAD = SMALL | {"training__enable_cpu_offload": True}
# The last group matches on one pipeline stage only.
GROUPS = SMALL | {
    "optimizer__groups": "[{match='norm', weight_decay=0.0}, {match='^out', lr_scale=9.0, offload_state=true}]"
}
CASES = [
    OFFLOAD,
    OFFLOAD | {"shard": 2, "local": 3},
    OFFLOAD | {"tp": 2},
    OFFLOAD | {"pp": 2, "tied": True, "in_backward": True},
    OFFLOAD | {"pp": 2, "schedule": "Interleaved1F1B", "layers": 4, "local": 4},
    GROUPS,
    GROUPS | {"pp": 2},
    GROUPS | {"shard": 2, "in_backward": True},
]
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in (OFFLOAD, GROUPS) or "shard" in case), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def test_groups_change_the_run():
    assert TABLE.results(GROUPS)[0].losses[-1] != pytest.approx(TABLE.results(OFFLOAD)[0].losses[-1], abs=1e-3)


def test_a_wrong_pattern_is_refused():
    with pytest.raises(InputError, match="not a regular expression"):
        runnable_recipe(tiny(optimizer__groups="[{match='*.bias'}]"), 1)
    with pytest.raises(InputError, match="matches no parameter"):
        run_ranks(2, "cpu", trace, tiny(pp=2, optimizer__groups="[{match='bias'}]"))
