"""`estimate` and `plan` for mixtures of experts."""

import time

import pytest

from tests.helpers import ROOT, case_id, flags, ranks_of, tiny
from tests.planning.plans import H100, estimated, job, planned
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.formula.work import candidate_worst_ranks
from torchtitan.planning.estimate import estimate
from torchtitan.planning.search import HEADROOM, Search
from torchtitan.recipe.resolve import check_recipe

# Many thin experts, as in Qwen3 30B-A3B; and few wide ones, as in Mixtral.
THIN = {"model__dim": 2048, "experts": 64, "model__moe__top_k": 8, "model__moe__hidden_dim": 768}
WIDE = {"experts": 8, "layers": 3}
LATENT = {"model__name": "deepseek_v3", "model__flavor": "16B"}
KEEP = "parallelism__fsdp_keep_unsharded"
CASES = [
    THIN | {"shard": 4, "tp": 2, "ep": 4, "local": 8, "layers": 2},
    THIN | {"precision": "float32"},
    THIN | {"shard": 8, "local": 4},
    THIN | {"shard": 8, "ep": 8, "local": 4},
    THIN | {"shard": 4, "tp": 4, "local": 4, "recompute": "selective", "selective": "op"},
    THIN | {"shard": 64, "ep": 8, "local": 8, "recompute": "selective", "selective": "op"},
    THIN | {"replicate": 2, "shard": 4, "ep": 2, "batch": 16, "recompute": "full", "layers": 2},
    THIN | {"shard": 2, "cp": 4, "ep": 8, "seq_len": 32768, "compile__enable": True},
    THIN | {"shard": 8, "ep": 4, "local": 4, "batch": 96, KEEP: "weights", "layers": 2},
    THIN | {"pp": 2, "shard": 4, "ep": 4, "local": 4, "schedule": "Interleaved1F1B"},
    WIDE | {"shard": 16, "recompute": "full"},
    WIDE | {"shard": 32, "ep": 4},
    WIDE | {"shard": 8, "ep": 8, "recompute": "full"},
    WIDE | {"pp": 2, "shard": 8, "ep": 2, "local": 2, "recompute": "full"},
    LATENT | {"shard": 8, "ep": 8, "local": 4},
    LATENT | {"shard": 32, "ep": 8, "local": 8, "recompute": "selective", "selective": "op"},
    LATENT | {"pp": 2, "shard": 2, "tp": 2, "ep": 4, "local": 4},
    LATENT | {"model__flavor": "671B", "layers": 6, "shard": 256, "tp": 2, "ep": 64, "recompute": "full"},
    LATENT
    | {
        "model__flavor": "671B",
        "layers": 6,
        "shard": 256,
        "tp": 2,
        "ep": 32,
        "local": 4,
        "recompute": "selective",
        "selective": "op",
    },
]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_the_formula_agrees_with_the_dry_run(case):
    formula = worst_footprint(check_recipe(job(**case), ranks_of(case)), H100)
    assert HEADROOM < formula.tensors / estimated(**case).worst.tensors < 1.12


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("index", "tokens", "calls", "forwards"),
    [(0, 8 * 4096 // 2, 2, 1), (5, 8 * 4096, 4, 1), (6, 4096, 2 * 2, 2), (9, 4096, 4 * 4, 1)],
    ids=["with tp", "op-level", "recomputed and accumulated", "pipeline"],
)
def test_all_to_all_traffic_is_what_theory_says(index, tokens, calls, forwards):
    """`tokens` are a rank's in one call of a sparse layer, and `calls` counts those over all ranks of a pipeline."""
    result, ep = estimated(**CASES[index]), CASES[index]["ep"]
    rows, counts = min(8, ep) * tokens, ep * 2 * 8
    # There and back in bfloat16. In float32, the weights and the choices go there, and the weights' gradients back.
    each_pass, routing = rows * 2 * 2048 * 2, rows * 8 * 4
    expected = calls * (forwards * (each_pass + 2 * routing + counts) + each_pass + routing) * (ep - 1) // ep
    assert sum(rank.traffic["ep"] for rank in result.footprints) == expected


def test_the_estimate_has_a_line_for_it_and_says_that_the_load_is_even():
    text = str(estimated(**CASES[0]))
    assert "\n  ep   " in text and "note: Every expert is assumed to get as many tokens" in text


@pytest.mark.slow
def test_experts_are_sharded_and_replicated_like_the_rest():
    result = estimated(**CASES[6])
    worst, parameters, experts = result.worst, result.recipe.cost.parameters, 2 * 64 * 3 * 2048 * 768
    assert worst.memory["parameters"] == parameters
    assert worst.traffic["dp_replicate"] == pytest.approx(parameters, rel=1e-4)
    # In each accumulation step: two gathers in bfloat16 and a reduction in float32. The output is gathered once.
    rest = 8 * (parameters - experts) - 2 * 32000 * 2048
    assert worst.traffic["dp_shard"] == pytest.approx(2 * (rest * 3 / 4 + 8 * experts / 2 / 2), rel=1e-4)


@pytest.mark.slow
def test_reference_kernels_can_be_estimated():
    assert "stand in for the plain loop" in estimate(tiny(experts=4, layers=1, reference=True), 1, H100).notes[-1]


@pytest.mark.slow
def test_real_tensors_give_the_figures_of_fake_ones():
    case = {"experts": 4, "shard": 2, "ep": 2, "layers": 2, "batch": 2, "seq_len": 512}
    fake, real = (estimate(tiny(memory_estimation__disable_fake_mode=real, **case), 2, H100) for real in (False, True))
    assert real.worst.tensors == pytest.approx(fake.worst.tensors, rel=0.01)
    assert real.worst.traffic == fake.worst.traffic


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ({"cuts": "layers.2,layers.4,layers.6"}, [0, 1, 3]),
        ({"cuts": "layers.2,layers.4,layers.6", "model__moe__first_dense_layers": 3}, [0, 1, 2, 3]),
        ({"cuts": "layers.1,layers.2.feed_forward,layers.4"}, [0, 1, 2, 3]),
    ],
)
def test_a_later_stage_with_more_experts_is_dry_run_too(case, ranks):
    assert candidate_worst_ranks(check_recipe(tiny(experts=4, layers=8, pp=4, **case), 4)) == ranks


@pytest.mark.parametrize("given", [{}, {"ep": 4, "model__moe__first_dense_layers": 1}], ids=case_id)
def test_the_flags_give_the_very_job_that_was_judged(given):
    words = flags(experts=4, batch=4, **given)
    for candidate in Search(load_config(words), 4, H100).best(4):
        assert resolve_auto(check_recipe(load_config([*words, *candidate.flags]), 4), H100) == candidate.recipe


def test_pruning_loses_no_layout():
    search = Search(job(**WIDE, batch=4), 4, H100)
    fastest = {}
    for layout in search._layouts(4):
        for candidate in search._fitting(layout):
            mesh = tuple(layout.dimensions().values())
            fastest[mesh] = min(candidate.time.total, fastest.get(mesh, candidate.time.total))
    for top in (None, 3):
        assert [found.time.total for found in search.best(4, top)] == sorted(fastest.values())[:top]


def timed(ranks, **case):
    return step_time(check_recipe(job(**THIN | case), ranks), H100)


def test_held_experts_cost_time_only_where_their_matmuls_are_thin():
    def slowdown(**case):
        few, many = (timed(1, model__dim=4096, experts=experts, **case).compute for experts in (64, 256))
        return many / few

    assert slowdown(local=64) < 1.1 and slowdown(local=1) > 1.5


def test_an_all_to_all_between_nodes_is_bound_by_the_network():
    def seconds(ranks):
        """Without FSDP's transfers, which happen once a step."""
        few, many = (timed(ranks, ep=ranks, local=local).communication for local in (64, 128))
        return many - few

    # Of a layer's four trips, only the last runs beside compute. It then costs its bytes' way through memory.
    trip = 4 * 64 * 4096 * 8 * 2048 * 2
    assert seconds(8) == pytest.approx(trip * 7 / 8 * (3 / (0.8 * 450e9) + 2 / (0.8 * 3350e9)))
    assert 3.75 < seconds(32) / (trip * 3 / 4 / (0.8 * 50e9)) < 4


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_qwen3_on_64_cards_is_planned_with_expert_parallelism(capsys, compiled):
    file = f"--job.config_file={ROOT / 'train_configs' / 'qwen3_30b_a3b.toml'}"
    (best,) = planned(capsys, 64, file, f"--compile.enable={compiled}", "--top=1")["layouts"]
    assert best["degrees"]["ep"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [512, 2048])
def test_deepseek_v3_is_planned_quickly_and_with_expert_parallelism(capsys, ranks):
    words = flags({"training.seq_len": 4096}, **LATENT | {"model__flavor": "671B", "local": 4})
    start = time.process_time()
    document = planned(capsys, ranks, *words)
    assert time.process_time() - start < 30
    best = document["layouts"][0]
    assert f"--parallelism.expert_parallel_degree={best['degrees']['ep']}" in best["flags"]
    assert "Every expert is assumed" in document["notes"][0]


@pytest.mark.parametrize("command", ["plan", "estimate"])
@pytest.mark.parametrize(
    ("case", "key"),
    [
        ({"ep": 2}, "expert_parallel_degree"),
        ({"experts": 4, "parallelism__expert_parallel_comm_backend": "deepep"}, "comm_backend"),
    ],
)
def test_what_is_unsupported_depends_on_whether_the_model_is_sparse(capsys, command, case, key):
    assert run([command, "--ranks=2", "--device=h100", *flags(**case)]) == 2
    assert key in capsys.readouterr().err
