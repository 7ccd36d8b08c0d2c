import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT, SHARED, case_id, needs_shared, ranks_of, tiny
from torchtitan.config.schema import TrainingConfig
from torchtitan.errors import InputError
from torchtitan.layout.degrees import Layout, resolve_batch
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe


def bitwise(size):
    return {"training__bitwise": True, "training__bitwise_microbatch_size": size}


REFUSED = [
    ({"dump": "s3://bucket/run"}, "A URL goes in checkpoint.folder."),
    ({"tp": 5}, "does not divide the model's 12 heads. Use 1, 2, 3 or 6."),
    ({"tp": 4}, "6 key-value heads"),
    ({"tp": 2, "seq_len": 37}, "Use 36 or 38."),
    ({"cp": 4}, "Use 32 or 40."),
    ({"shard": 13}, "Use at least 13, or a data-parallel degree of at most 12."),
    ({"shard": 4, **bitwise(4)}, "Use at least 16, or a data-parallel degree of at most 3."),
    (bitwise(5), "global_batch_size to 10 or 15, or use a microbatch of 1, 2, 3, 4, 6 or 12."),
    ({"local": 2, **bitwise(4)}, "training.local_batch_size = 2. Raise that to 4"),
    ({"phases": "[{start_step = 2, global_batch_size = 6}]", **bitwise(4)}, "from step 2: training.bitwise_micro"),
    ({"pp": 2, "parallelism__pipeline_parallel_microbatch_size": 3, **bitwise(2)}, "Leave it out, or set it to 2."),
    ({"pp": 4, "microbatches": 3, **bitwise(2)}, "Leave it out, or use 4."),
    ({"model__n_kv_heads": 5}, "Use 1, 2, 3, 4, 6 or 12."),
    ({"model__head_dim": None}, "model.n_heads = 12 does not divide model.dim = 40"),
    ({"tp": 2, "split_mlp": "4"}, "names layer 4. Use 0 to 3."),
    ({"pp": 5}, "more than the model's 4 layers"),
    ({"pp": 3, "schedule": "Interleaved1F1B"}, "a pipeline degree of 2 or less"),
    ({"pp": 4, "local": 2}, "at least 4 microbatches"),
    ({"pp": 2, "microbatches": 5}, "Use 2, 3, 4, 6 or 12."),
    ({"pp": 2, "microbatches": 2, "parallelism__pipeline_parallel_microbatch_size": 6}, "Keep one"),
    ({"pp": 2, "schedule": "2F2B"}, "'GPipe', '1F1B'"),
    ({"pp": 2, "cuts": "layers.9"}, "N from 0 to 3"),
    ({"pp": 3, "cuts": "layers.2,layers.1"}, "must follow the model's order"),
    ({"pp": 2, "cuts": "layers.1,layers.2"}, "makes 3 stages"),
    ({"pp": 2, "parallelism__module_fqns_per_model_part": '[["tok_embeddings"],["norm"]]'}, "where layers.0.attention"),
    ({"pp": 2, "schedule": "PipelineScheduleMulti"}, "needs a CSV file"),
    ({"pp": 2, "schedule": "ZBVZeroBubble", "reshard": "always"}, "wrong gradients"),
    ({"tp": 2, "parallelism__enable_async_tensor_parallel": True}, "needs a compiled model"),
]


@pytest.mark.parametrize(("case", "message"), REFUSED, ids=[case_id(case) for case, _ in REFUSED])
def test_refused_with_values_that_would_work(case, message):
    with pytest.raises(InputError) as error:
        check_recipe(tiny(**case), ranks_of(case))
    assert message in str(error.value)


def test_degrees_must_make_the_rank_count():
    assert check_recipe(tiny(tp=2), 6).layout == Layout(dp_shard=3, tp=2)
    with pytest.raises(InputError, match="Launch 2 or 4 ranks"):
        check_recipe(tiny(tp=2), 3)
    with pytest.raises(InputError, match="multiply to 4, not the rank count of 8"):
        check_recipe(tiny(tp=2, shard=2), 8)


@given(st.integers(1, 16), st.integers(1, 64), st.integers(1, 8))
def test_a_share_runs_in_the_fewest_equal_accumulation_steps(local, share, dp):
    plan = resolve_batch(TrainingConfig(local_batch_size=local, global_batch_size=share * dp), Layout(dp_shard=dp))
    assert plan.accumulation_steps * plan.local_batch_size == share and plan.local_batch_size <= local
    assert all(share % passes or share // passes > local for passes in range(1, plan.accumulation_steps))


@given(st.integers(1, 16), st.integers(1, 200), st.integers(1, 9), st.sampled_from([None, 1, 2, 3]))
def test_shares_are_consecutive_and_differ_by_at_most_one_microbatch(local, more, dp, microbatch):
    unit, mode = microbatch or 1, {"bitwise": True, "bitwise_microbatch_size": microbatch} if microbatch else {}
    size, local = (dp + more) * unit, max(local, unit)
    plan = resolve_batch(TrainingConfig(local_batch_size=local, global_batch_size=size, **mode), Layout(dp_shard=dp))
    lengths = [len(plan.share(replica)) for replica in range(dp)]
    assert [index for replica in range(dp) for index in plan.share(replica)] == list(range(size))
    assert {*lengths} <= {plan.longest_share, plan.longest_share - unit} and lengths[0] == plan.longest_share
    if microbatch:
        assert plan.local_batch_size == microbatch and plan.rows == lengths[0]
    elif size % dp:
        assert plan.local_batch_size <= local and plan.accumulation_steps == math.ceil(lengths[0] / local)
        assert 0 <= plan.rows - lengths[0] < plan.accumulation_steps


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"batch": 25, "local": 8}, (2, 7, 1)),
        ({"batch": 26, "local": 8}, (2, 7, 1)),  # equal steps would hold one sequence, which 1F1B cannot run
        ({"batch": 25, "local": 16, "schedule": "Interleaved1F1B"}, (1, 14, 1)),
        ({"batch": 25, "local": 12, "microbatches": 4}, (2, 4, 2)),
        ({"batch": 25, "local": 8, "parallelism__pipeline_parallel_microbatch_size": 3}, (3, 2, 3)),
        ({"batch": 3, "schedule": "DualPipeV"}, (1, 4, 1)),
        ({"batch": 4, "local": 2, "schedule": "DualPipeV", **bitwise(2)}, (1, 4, 2)),
        ({"batch": 100, "local": 2, **bitwise(2)}, (2, 13, 2)),
        ({"batch": 100, "local": 2, "schedule": "GPipe", **bitwise(2)}, (7, 4, 2)),
        ({"batch": 14, "local": 2, "microbatches": 3, **bitwise(2)}, (2, 3, 2)),
        ({"batch": 5, "local": 1, "csv": ROOT / "tests/parallel/eight_microbatches.csv", **bitwise(1)}, (1, 8, 1)),
    ],
    ids=lambda each: case_id(each) if isinstance(each, dict) else None,
)
def test_a_pipeline_pads_a_share_to_what_its_schedule_runs(case, expected):
    recipe = check_recipe(tiny(pp=2, **case), 4)
    assert (recipe.batch.accumulation_steps, recipe.pipeline.microbatches, recipe.pipeline.microbatch_size) == expected
    assert recipe.batch.local_batch_size == expected[1] * expected[2]


def test_the_summary_counts_blank_sequences_and_a_bitwise_batch_should_be_set():
    assert "shares" not in describe(check_recipe(tiny(), 4))
    assert "has 2 or 3 of 12 sequences and runs 3, so 20.0% are blank" in describe(check_recipe(tiny(), 5))["shares"]
    assert not check_recipe(tiny(**bitwise(2)), 2).notes()
    assert "Set it to 24 for the same bits" in check_recipe(tiny(batch=None, **bitwise(2)), 2).notes()[0]


@given(st.integers(2, 6), st.integers(6, 30), st.integers(100, 5000))
def test_balanced_split_points_cover_the_model_and_no_move_would_help(pp, layers, vocab):
    recipe = check_recipe(tiny(pp=pp, layers=layers, model__vocab_size=vocab), pp)
    stages = recipe.pipeline.stages
    assert tuple(itertools.chain(*stages)) == tuple(recipe.cost.units)
    assert len(recipe.cost.units) == 2 * layers + 3
    block = recipe.shape.block_flops(36)
    counts = [sum(unit.endswith(".attention") for unit in stage) for stage in stages]
    costs = [
        count * block + ("output" in stage) * recipe.shape.head_flops
        for count, stage in zip(counts, stages, strict=True)
    ]
    assert all(cost <= min(costs) + block for cost, count in zip(costs, counts, strict=True) if count)


def test_both_dialects_name_the_same_split_point():
    first, second = ["tok_embeddings", "layers.0", "layers.1.attention"], ["layers.1.feed_forward", "layers.2"]
    parts = [first, [*second, "layers.3", "norm", "output"]]
    by_point = check_recipe(tiny(pp=2, cuts="layers.1.feed_forward"), 2)
    assert by_point.pipeline == check_recipe(tiny(pp=2, parallelism__module_fqns_per_model_part=parts), 2).pipeline


def table(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content.encode())
    return check_recipe(tiny(pp=2, csv=tmp_path / "table.csv"), 2).pipeline


def test_a_csv_schedule_as_a_spreadsheet_saves_it(tmp_path):
    assert table(tmp_path, '\ufeff"0F0";;0b0\r\n;1F0;1B0;\r\n;;\r\n') == table(tmp_path, "0F0,0B0\n1F0,1B0")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0F0,0B0\n1F0,1X0", "line 2 has '1X0'"),
        ("0F0,0B0", "has 1 rows"),
        ("0F0,0B0\n1F0,1I0", "needs F and B, or F, I and W"),
        ("0F0,0B0,0B0\n1F0,1B0", "0B0 appears twice"),
        ("0F0,1F0,0B0\n1B0", "stage 1 is on both"),
        ("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "deadlock: rank 0 waits at 0B0 for 1B0, and rank 1 waits at 1F1 for 0F1"),
    ],
)
def test_a_csv_schedule_that_cannot_run(tmp_path, content, message):
    with pytest.raises(InputError) as error:
        table(tmp_path, content)
    assert message in str(error.value)


@needs_shared
def test_upstreams_csv_schedule():
    plan = check_recipe(tiny(pp=2, batch=8, csv=SHARED / "configs" / "custom_schedule.csv"), 2).pipeline
    assert (plan.stage_ranks, plan.microbatches) == ((0, 1, 0, 1), 8)
