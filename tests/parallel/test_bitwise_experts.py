"""Under `training.bitwise`, any degree of expert parallelism gives the bits of none."""

import pytest

from tests.helpers import case_id, ranks_of, tiny
from tests.parallel.bits import BITWISE, bits_of, differing
from tests.parallel.cases import CLAMPED, GATED, LIKE_DEEPSEEK, NEW_LAYERS, POOLED, SPARSE
from tests.parity import SELECTED, Table
from tests.planning.plans import estimated
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe

BY_OP = {"recompute": "selective", "selective": "op"}
COMMON = SPARSE | {"steps": 2, "model__moe__n_shared_experts": 1}
BFLOAT16 = {"precision": "bfloat16"}
# These experts have biases, and an activation that PyTorch's own operators compute.
UNGATED = NEW_LAYERS | {"model__mlp_kind": "ungated"}
# Most experts get no token, and some ranks none from a source.
STARVED = {"seq_len": 2, "batch": 4, "model__moe__top_k": 1, "model__moe__normalize_weights": False}
COMPILED = {"compile__enable": True, "compile__components": "model", "layers": 1}
# Enough tokens and channels for PyTorch to divide each operator among threads.
LONG = {"layers": 1, "seq_len": 701, "batch": 3, "local": 3, "model__dim": 520, "model__moe__hidden_dim": 45}
EP2 = {"shard": 2, "ep": 2}

# Each is a recipe, which is also its reference's layout, and the keys of another layout.
PAIRS = [
    (CLAMPED | GATED, EP2 | BY_OP),
    (LIKE_DEEPSEEK | BFLOAT16, EP2 | {"recompute": "full"}),
    (UNGATED | STARVED | BFLOAT16, EP2),
    ({"reference": True}, EP2),
    (NEW_LAYERS | {"model__frozen_prefix": "layers.1.moe.experts."}, EP2),
    (NEW_LAYERS | {"model__frozen_prefix": "layers.1.moe.experts.w2"}, EP2),
    ({"model__moe__hidden_dim": 260, "layers": 1}, EP2),  # the native matmuls sum it in two blocks
    ({"tp": 2, "model__moe__hidden_dim": 13, "optimizer__name": "Muon"} | BFLOAT16, {"ep": 2}),
    ({"cp": 2}, {"ep": 2}),
    (CLAMPED | GATED | POOLED | BFLOAT16 | {"tp": 2, "optimizer__name": "Muon"}, {"ep": 2}),
    (CLAMPED | {"batch": 4, "experts": 6}, {"shard": 4, "ep": 2}),  # FSDP divides a rank's three biases unevenly
    (CLAMPED | GATED | {"reference": True}, EP2),
    (CLAMPED | GATED | LONG, {"threads": 3}),
    (CLAMPED | GATED | LONG | BFLOAT16, {"threads": 3}),
    (CLAMPED | BFLOAT16 | {"batch": 4}, {"shard": 3, "ep": 3}),  # two ranks run a blank pass
    ({"batch": 4} | BFLOAT16, {"shard": 4, "ep": 2}),
    (STARVED, {"shard": 4, "ep": 4}),
    (BFLOAT16 | {"layers": 4, "batch": 4}, EP2 | {"pp": 2, "schedule": "ZBVZeroBubble"}),
    (COMPILED | {"compile__backend": "aot_eager", "tp": 2}, {"ep": 2, **BY_OP}),
    (COMPILED | BFLOAT16, EP2),
    (COMPILED | CLAMPED | GATED | BFLOAT16, EP2),
]


@pytest.fixture(scope="module")
def outcomes():
    chosen = [pair for pair in PAIRS if id(pair) in SELECTED]
    bits = bits_of(*(COMMON | recipe | more for recipe, layout in chosen for more in ({}, layout)))
    return {id(pair): bits[2 * place : 2 * place + 2] for place, pair in enumerate(chosen)}


def short_id(pair):
    return case_id({name.rpartition("__")[2]: value for name, value in (pair[0] | pair[1]).items()})


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("pair", PAIRS, ids=short_id)
def test_expert_parallelism_changes_no_bit(pair, outcomes):
    reference, found = outcomes[id(pair)]
    assert reference[2, "skipped"] == 0 and reference["sum 1 of layers.0.attention.wv.weight"].any()
    assert not differing(found, reference)


TABLE = Table([BITWISE | COMMON | more for more in (EP2, {"tp": 2})])


@pytest.mark.slow
@pytest.mark.parametrize("case", TABLE.cases, ids=["ep", "tp"])
def test_the_experts_agree_with_the_plain_path(case):
    TABLE.assert_matches(case)


def test_tensor_parallelism_need_not_divide_the_whole_experts():
    case = SPARSE | {"tp": 2, "model__moe__hidden_dim": 13}
    check_recipe(tiny(**BITWISE | case), ranks_of(case))
    with pytest.raises(InputError, match="13 channels of an expert"):
        check_recipe(tiny(**case), ranks_of(case))


@pytest.mark.slow
def test_the_estimate_counts_a_row_for_each_choice():
    case = {"model__dim": 2048, "experts": 16, "model__moe__top_k": 8, "model__moe__hidden_dim": 768, "layers": 1}
    traffic = estimated(**case, shard=4, ep=4, training__bitwise=True).worst.traffic
    # Each row goes there and back in both passes in bfloat16, and its weight once each way. The counts are int64.
    assert traffic["ep"] == (8 * 4096 * (4 * 2048 * 2 + 2 * 4) + 16 * 8) * 3 // 4
