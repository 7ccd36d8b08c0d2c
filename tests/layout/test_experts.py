import pytest

from tests.helpers import SHARED, case_id, needs_shared, ranks_of, tiny
from torchtitan.commands.main import run
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe, runnable_recipe

GROUPS, TOP_GROUPS, TOP_K = "model__moe__n_groups", "model__moe__top_groups", "model__moe__top_k"
REFUSED = [
    ({"shard": 6, "ep": 3}, "expert_parallel_degree = 3 does not divide the model's 8 experts. Use 1 or 2."),
    ({"shard": 2, "ep": 4}, "the 2 ranks of dp_shard x cp x tp. Use 1 or 2, or launch a multiple of 4 ranks."),
    (
        {"pp": 2, "replicate": 2, "tp": 3, "ep": 2},
        "Use 1, or launch a multiple of 24 ranks.",
    ),
    ({TOP_K: 9}, "model.moe.top_k = 9 is above the 8 experts. Use 1 to 8."),
    ({GROUPS: 3}, "model.moe.n_groups = 3 does not divide the 8 experts into groups of two or more. Use 1, 2 or 4."),
    ({GROUPS: 8}, "Use 1, 2 or 4."),
    ({GROUPS: 4, TOP_GROUPS: 1, TOP_K: 3}, "Use 2 to 4."),
    ({"tp": 2, "model__moe__hidden_dim": 9}, "does not divide the model's 9 channels of an expert. Use 1 or 3."),
    ({"tp": 2, "parallelism__expert_tensor_parallel_degree": 2}, "parallelism.expert_tensor_parallel_degree = 2"),
    ({"parallelism__expert_parallel_comm_backend": "deepep"}, "expert_parallel_comm_backend = 'deepep'"),
    ({"experts": 0, "shard": 2, "ep": 2}, "the model is not a mixture of experts"),
]


@pytest.mark.parametrize(("case", "message"), REFUSED, ids=[case_id(case) for case, _ in REFUSED])
def test_refused_with_values_that_would_work(case, message):
    with pytest.raises(InputError) as error:
        runnable_recipe(tiny(**{"experts": 8} | case), ranks_of(case))
    assert message in str(error.value)


def test_whole_experts_take_their_ranks_from_three_dimensions_and_need_no_even_width():
    layout = runnable_recipe(tiny(experts=8, shard=3, cp=2, tp=2, ep=4, model__moe__hidden_dim=9), 12).layout
    assert (layout.ranks, layout.ep, layout.expert_shards) == (12, 4, 3)


@pytest.mark.parametrize(("experts", "top_k", "first"), [(8, 1, 2), (64, 1, 2), (64, 16, 5)])
def test_stages_are_balanced_by_the_experts_that_a_token_uses(experts, top_k, first):
    """A dense layer costs about three sparse ones with a top-k of 1, and a third of one with a top-k of 16."""
    sizes = {"model__ffn_hidden_dim": 500, "model__moe__hidden_dim": 100, "model__moe__first_dense_layers": 2}
    stages = check_recipe(tiny(pp=2, layers=8, experts=experts, **{TOP_K: top_k}, **sizes), 2).pipeline.stages
    assert sum(unit.endswith(".attention") for unit in stages[0]) == first


@needs_shared
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 2) for name in ("deepseek_v3_debug_model", "qwen3_moe_debug", "gpt_oss_debug_model")),
        ("deepseek_v3_16b", 8),
        ("deepseek_v3_671b", 512),
    ],
)
def test_torchtitans_sparse_files_pass_the_check(capsys, name, ranks):
    path = SHARED / "configs" / "v0.2.2-families" / f"{name}.toml"
    assert run(["config", "check", f"--ranks={ranks}", f"--job.config_file={path}"]) == 0
    assert "warning" not in "".join(capsys.readouterr())
