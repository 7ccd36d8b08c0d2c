"""Sparse models on every layout against one process, with all the balancing on."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from tests.helpers import case_id, ranks_of, tiny
from tests.parallel.cases import GLOBAL, LIKE_DEEPSEEK, SPARSE
from tests.parity import Table, each, tiered
from torchtitan.kernels import dispatch
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.layers.router import in_turn
from torchtitan.parallel import expert
from torchtitan.runtime.shards import local
from torchtitan.training.job import build_job

BY_OP = {"recompute": "selective", "selective": "op"}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "steps": 3}
# Two tokens a rank, so that most experts get none, and some ranks too.
STARVED = {"seq_len": 2, "local": 1, "batch": 4, "model__moe__top_k": 1, "model__moe__normalize_weights": False}
SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")
QUICK = [
    {"local": 4, "recompute": "full", **LIKE_DEEPSEEK},
    {"shard": 2, "ep": 2, "local": 3, "model__moe__n_shared_experts": 1, **BY_OP},
    {"tp": 2, **LIKE_DEEPSEEK},
    {"tp": 2, "ep": 2, **GLOBAL},
    {"cp": 2, "ep": 2},
]
SLOW = [
    {"model__name": "gemma3", "model__sliding_window": 5},
    {"in_backward": True, "local": 4, **BY_OP},
    {"shard": 2},
    {"shard": 2, "experts": 3, "model__moe__top_k": 2},
    {"shard": 2, "tp": 2, "experts": 3, "model__moe__top_k": 2, "recompute": "full"},
    {"shard": 3, "ep": 3, "reference": True},
    {"tp": 2, "split_mlp": "1", "reference": True},
    {"pp": 2, "cuts": "layers.1.feed_forward", "local": 4},
    {"shard": 2, "ep": 2, "local": 2, "parallelism__fsdp_keep_unsharded": "weights_and_gradients"},
    {"shard": 2, "ep": 2, "local": 3, "in_backward": True, "training__enable_cpu_offload": True},
    {"shard": 4, "ep": 2, "recompute": "full", **LIKE_DEEPSEEK},
    {"shard": 4, "ep": 4, **STARVED},
    {"replicate": 2, "shard": 2, "ep": 2, "local": 1, **GLOBAL},
    {"tp": 2, "cp": 2, "ep": 4, **LIKE_DEEPSEEK},
    {"tp": 2, "cp": 2, "ep": 2, **BY_OP},
    {"tp": 3, "shard": 2, "ep": 2},
    {"replicate": 2, "shard": 2, "tp": 2, "ep": 2},
    *(
        {"pp": 2, "shard": 2, "ep": 2, "schedule": name, "layers": 4, "recompute": "none", "steps": 2}
        for name in SCHEDULES
    ),
    {"pp": 2, "tp": 2, "cp": 2, "ep": 4, "microbatches": 2, "steps": 3, **LIKE_DEEPSEEK},
    {"shard": 2, "ep": 2, "recompute": "full", **COMPILED},
    {"tp": 2, "ep": 2, **BY_OP, **COMPILED},
    {"tp": 2, "recompute": "none", **COMPILED},
    {"cp": 2, "ep": 2, **BY_OP, **COMPILED, "compile__backend": "inductor"},
    {"shard": 2, "ep": 2, "recompute": "none", "compile__enable_compiled_autograd": True, **COMPILED},
    {"shard": 2, "ep": 2, "recompute": "full", **LIKE_DEEPSEEK, **COMPILED, "compile__backend": "inductor"},
    {"shard": 2, "ep": 2, "recompute": "memory_budget", **LIKE_DEEPSEEK, **COMPILED, "compile__backend": "inductor"},
]
CASES = [SPARSE | case for case in QUICK + SLOW]
TABLE = Table(CASES)


def short_id(case):
    return case_id({name.rpartition("__")[2]: value for name, value in case.items() if SPARSE.get(name) != value})


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[: len(QUICK)]), ids=short_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    if not case.get("compile__enable"):
        TABLE.assert_quiet(case)


def steps_after_compiling(world, config):
    counters.clear()
    job = build_job(config, world)
    graphs, loads = counters["stats"]["unique_graphs"], []
    moe = job.model.stages[0].layers["0"].moe
    assert not moe.expert_counts.any() and not moe.expert_bias.any(), "the warm-up was counted"
    for _ in range(3):
        job.step(job.feed.next())
        loads.append(moe.expert_counts.tolist())
    held = sum(local(weight).numel() for weight in moe.experts.parameters())
    moments = sum(
        state["exp_avg"].numel() for name, state in job.optimizer.state.items() if "layers.0.moe.experts" in name
    )
    return graphs, counters["stats"]["unique_graphs"], dict(counters["graph_break"]), loads, held, moments


@pytest.mark.slow
def test_changing_counts_compile_nothing_and_each_rank_holds_half_of_the_experts():
    case = SPARSE | COMPILED | {"shard": 2, "ep": 2, "compile__components": "model", "recompute": "full"}
    for before, after, breaks, loads, held, moments in run_ranks(2, "cpu", steps_after_compiling, tiny(**case)):
        assert (before, after, breaks) == (1, 1, {})
        assert len(set(map(tuple, loads))) == 3 and {sum(load) for load in loads} == {12 * 36 * 3}
        assert held == moments == 12 * 3 * 40 * 12 // 2


def order_of_work(world, config):
    job, events = build_job(config, world), []
    shared, wait = job.model.stages[0].layers["0"].moe.shared_experts, expert._Transfer.wait
    shared.register_forward_hook(lambda *_: events.append("shared"))
    shared.register_full_backward_hook(lambda *_: events.append("shared"))

    def started(*args, async_op=False, **kwargs):
        events.extend(["start"] * async_op)
        return all_to_all(*args, async_op=async_op, **kwargs)

    all_to_all = dist.all_to_all_single
    with (
        mock.patch.object(dist, "all_to_all_single", started),
        mock.patch.object(expert._Transfer, "wait", lambda transfer: events.append("wait") or wait(transfer)),
    ):
        job.step(job.feed.next())
    return " ".join(events), len(dispatch._BEHIND)


@pytest.mark.slow
def test_the_shared_expert_runs_while_tokens_and_gradients_travel():
    case = SPARSE | {"layers": 1, "shard": 2, "ep": 2, "local": 6, "recompute": "none"}
    for events, kept in run_ranks(2, "cpu", order_of_work, tiny(**case, model__moe__n_shared_experts=1)):
        assert events == "start start shared wait wait start wait " + "start wait start start shared wait wait"
        assert kept == 0


def rows_sent(world, config):
    """By rank: the rows that it was sent, and the tokens that have an expert there."""
    job, found, send = build_job(config, world), [], expert._AllToAll.send

    def counted(dispatcher, routed):
        sent = send(dispatcher, routed)
        owners = routed.choices // dispatcher.held
        found.append((sent[0].sent, [int((owners == rank).any(1).sum()) for rank in range(world.size)]))
        return sent

    with mock.patch.object(expert._AllToAll, "send", counted):
        job.step(job.feed.next())
    return found[0]


@pytest.mark.parametrize("ranks", [2, 3, 12])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (5, 3), (31, 5), (24, 12)])
def test_forced_balance_knows_its_counts_without_reading_them(ranks, tokens, top_k):
    owners = in_turn(tokens, mock.Mock(n_experts=12, top_k=top_k), "cpu") // (12 // ranks)
    sent = [int((owners == rank).any(1).sum()) for rank in range(ranks)]
    assert sum(sent) == tokens * min(top_k, ranks)
    for rank in range(ranks):
        expected = sent, [sent[rank]] * ranks, [int((owners == rank).sum())] * ranks
        assert expert._in_turn(tokens, top_k, 12 // ranks, ranks, rank) == expected


def test_a_token_travels_once_to_each_rank_of_its_experts():
    case = SPARSE | {"layers": 1, "shard": 2, "ep": 2, "local": 6}
    configs = [tiny(**case, debug__moe_force_load_balance=even) for even in (False, True)]
    for (sent, tokens), even in run_ranks(2, "cpu", each, rows_sent, configs):
        assert sent == tokens and 6 * 36 < sum(sent) < 2 * 6 * 36
        assert even == ([6 * 36] * 2,) * 2


def with_idle_experts(world, config):
    """The bias sends every token to the first three experts, which are all on the first rank."""
    job, gradients = build_job(config, world), {}
    for block in job.model.stages[0].layers.values():
        block.moe.expert_bias[:3] = 10
    weight = job.model.weights["layers.1.moe.experts.w2"]
    before = local(weight).clone()
    job.optimizer.observers.append(lambda name, gradient: gradients.update({name: gradient.clone()}))
    result = job.step(job.feed.next())
    return (
        gradients["layers.1.moe.experts.w2"].numpy(),
        (local(weight) / before).numpy(),
        result.grad_norm.item(),
        result.lr,
    )


@pytest.mark.parametrize("case", [{}, pytest.param({"shard": 2, "ep": 2}, marks=pytest.mark.slow)], ids=case_id)
def test_an_expert_or_a_rank_with_no_token_gets_zero_gradients_and_decays(case):
    results = run_ranks(ranks_of(case), "cpu", with_idle_experts, tiny(**SPARSE, **case, lr=0.1))
    gradient, ratio = (torch.cat([torch.from_numpy(result[index]) for result in results]) for index in (0, 1))
    assert gradient[:3].flatten(1).any(1).all() and not gradient[3:].any()
    _, _, norm, lr = results[0]
    assert norm > 0.1  # so it was clipped
    torch.testing.assert_close(ratio[3:], torch.full_like(ratio[3:], 1 - 0.1 * lr), rtol=0, atol=1e-6)
