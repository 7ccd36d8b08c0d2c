"""The planner counts the teacher, of which it reads only the sizes."""

import json

import pytest

from tests.helpers import case_id, flags, ranks_of
from tests.planning.plans import H100, JOB, estimated, job, planned
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe

SIZES = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 4}
DENSE = SIZES | {"model_type": "llama", "intermediate_size": 28672, "vocab_size": 32128}
SPARSE = DENSE | {"model_type": "mixtral", "intermediate_size": 4096, "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("dense", "sparse")}
    for folder, sizes in zip(folders.values(), (DENSE, SPARSE), strict=True):
        (folder / "config.json").write_text(json.dumps(sizes))
    return folders


def test_the_teachers_weights_and_forward_pass_are_counted(teachers):
    alone, taught = (check_recipe(job(shard=8, distillation__teacher=each), 8) for each in (None, teachers["dense"]))
    cost, head = taught.teacher.cost, 32128 * 8192
    added = worst_footprint(taught, H100).memory["parameters"] - worst_footprint(alone, H100).memory["parameters"]
    assert added == pytest.approx(2 * (cost.parameters - head) / 8 + 2 * 32000 * 8192, rel=1e-3)
    assert taught.flops_per_token(0, 1) - alone.flops_per_token(0, 1) == cost.flops_per_token(4096) / 3
    more_flops = taught.flops_per_token(0, 1) / alone.flops_per_token(0, 1)
    assert step_time(taught, H100).compute / step_time(alone, H100).compute == pytest.approx(more_flops, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teacher", "case"),
    [
        ("dense", {}),
        ("dense", {"shard": 16, "tp": 2}),
        ("dense", {"pp": 2, "shard": 8, "local": 4}),
        ("sparse", {"shard": 8, "ep": 4}),
    ],
    ids=lambda each: each if isinstance(each, str) else case_id(each),
)
def test_the_formula_agrees_with_the_dry_run(teachers, teacher, case):
    case = case | {"layers": 2, "distillation__teacher": teachers[teacher]}
    formula, measured = worst_footprint(check_recipe(job(**case), ranks_of(case)), H100), estimated(**case).worst
    assert HEADROOM < formula.tensors / measured.tensors < 1.12, (formula.memory, measured.memory)


def test_a_plan_divides_the_experts_of_a_dense_students_teacher(teachers, capsys):
    words = flags(JOB, distillation__teacher=teachers["sparse"], batch=8)
    layouts = planned(capsys, 8, *words)["layouts"]
    assert any("--parallelism.expert_parallel_degree=8" in each["flags"] for each in layouts), layouts
