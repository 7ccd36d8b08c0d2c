"""Multi-token prediction on each layout against one process: both losses, every gradient, and the updates."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from tests.helpers import case_id, ranks_of, tiny
from tests.models.mtp_jobs import MTP, VALIDATED, chats, packed
from tests.parallel.bits import bits_of, differing
from tests.parallel.cases import ASYNC, SPARSE, needs_torchao, trace_overlapped
from tests.parity import against_one_process, each_watched, replaying
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel.fsdp import prefetch_in_order
from torchtitan.runtime.shards import local
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace, trace_job

SCHEDULES = ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]
BY_OP = {"recompute": "selective", "selective": "op"}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "recompute": "none"}
LATENT = {"model__name": "deepseek_v3", "model__n_kv_heads": 12, "model__head_dim": 8, "model__qk_rope_head_dim": 4}
LATENT |= {"model__v_head_dim": 6, "model__kv_lora_rank": 12, **SPARSE}
GEMMA = {"model__name": "gemma3", "model__sliding_window": 5, "model__logit_softcap": 3}
TABLE = Path(__file__).with_name("v_shaped.csv")
HYBRID = {"layers": 3, "model__linear_attention_layers": "[0,2]", "model__name": "qwen3_5", "model__head_dim": 8}
HYBRID |= {"model__linear_key_heads": 2, "model__linear_value_heads": 4, "model__linear_key_dim": 8}
RECURRENT = {"model__linear_attention_layers": "[0,1]"}  # and so are its depths

# Each launch's cases. They read masked documents unless they name other `text`, so ranks have unequal counts.
LAUNCHES = {
    "two ranks": [
        {"shard": 2, "batch": 5, "local": 2},
        {"cp": 2},
        {"tp": 2},
        {"pp": 2, "schedule": "InterleavedZeroBubble", "layers": 4},
    ],
    "experts": [
        SPARSE | {"pp": 2},  # the first stage has routers, but no depth
        SPARSE | {"shard": 2, "ep": 2, "recompute": "full"},
        SPARSE | {"cp": 2, "text": "tiny documents"},
        LATENT | {"tp": 2, "ep": 2, "text": "conversations"},
    ],
    "hybrids": [
        HYBRID | {"cp": 2},
        SPARSE | HYBRID | {"tp": 2, "ep": 2, "text": "conversations"},
        HYBRID | {"pp": 2, "tied": True, **BY_OP},
        RECURRENT | {"cp": 2, "recompute": "full"},
    ],
    "schedules": [{"pp": 2, "schedule": schedule, "layers": 4, "local": 4} for schedule in SCHEDULES],
    "tied schedules": [
        *({"pp": 2, "schedule": schedule, "layers": 4, "tied": True} for schedule in SCHEDULES),
        {"pp": 2, "csv": TABLE, "layers": 4, "tied": True},
    ],
    "options": [
        {"pp": 2, "cuts": "layers.2", "dropout": 0.1},
        {"pp": 2, "cuts": "norm", "in_backward": True},
        {"tp": 2, "whole_logits": True, "split_attention": "0,3", "split_mlp": "2", "dropout": 0.1},
        {"cp": 2, "rotate": "alltoall", "balancer": "none", "text": "whole rows", "dropout": 0.1, **BY_OP},
        {"shard": 2, "optimizer__name": "Muon", "recompute": "full", "text": "conversations"},
        {"replicate": 2, "text": "tiny documents"},
        {"tp": 2, **GEMMA},
        {"cp": 2, "model__name": "olmo2"},
        SPARSE | {"cp": 2, "model__name": "gpt_oss", "model__sliding_window": 5},
    ],
    "four ranks": [
        {"replicate": 2, "shard": 2, "batch": 7, "local": 1, "tied": True},
        {"tp": 2, "cp": 2, "text": "conversations"},
        {"pp": 2, "tp": 2, "schedule": "ZBVZeroBubble", "layers": 4, "tied": True},
        {"pp": 2, "shard": 2, "schedule": "DualPipeV", "layers": 4, "batch": 9, "local": 4},
        SPARSE | {"pp": 2, "cp": 2, "ep": 2},
    ],
    "compiled": [
        COMPILED | {"tp": 2, **BY_OP},
        COMPILED | SPARSE | {"pp": 2},
        COMPILED | {"cp": 2, "reference": True, "model__mtp__depth": 1, "layers": 1},
        COMPILED | {"shard": 2, "compile__backend": "inductor", "model__mtp__depth": 1, "layers": 1},
    ],
}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    return {
        "whole rows": {},
        "documents": packed(folder, [1, 2, 3, 4, 9, 20]),
        "tiny documents": packed(folder, [1, 2, 3]),  # the second depth has no target
        "conversations": chats(folder),
    }


def filled_in(case, texts):
    keys = {name: value for name, value in case.items() if name != "text"}
    return MTP | {"steps": 2} | texts[case.get("text", "documents")] | keys


def traced(world, config, routing=None):
    torch.compiler.reset()
    counters.clear()
    job = build_job(config, world)
    graphs = counters["stats"]["unique_graphs"]
    record = trace_job(job, routing=routing)
    assert routing or counters["stats"]["unique_graphs"] == graphs, "a step had to compile"
    assert bool(graphs) == config.compile.is_on
    assert not counters["graph_break"], list(counters["graph_break"])
    assert len(record.mtp_losses) == config.training.steps
    return record


@pytest.mark.parametrize(
    "launch", [pytest.param(name, marks=[] if name == "two ranks" else [pytest.mark.slow]) for name in LAUNCHES]
)
def test_each_layout_matches_one_process(launch, texts):
    cases = [filled_in(case, texts) for case in LAUNCHES[launch]]
    options = [replaying(tiny(**case), traced) for case in cases]
    by_rank = run_ranks(ranks_of(cases[0]), "cpu", each_watched, traced, cases, options)
    results = {
        case_id(case): against_one_process(tiny(**filled), [rank[index][0] for rank in by_rank], traced)
        for index, (case, filled) in enumerate(zip(LAUNCHES[launch], cases, strict=True))
    }
    assert {name: str(result) for name, result in results.items() if not result.ok} == {}


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [{}, {"tp": 2, "text": "conversations"}], ids=case_id)
def test_the_bitwise_mode_gives_each_layout_the_same_bits(fixed, texts):
    recipe = filled_in(fixed, texts) | SPARSE | VALIDATED | {"precision": "bfloat16", "optimizer__name": "Muon"}
    recipe |= {"tied": True, "dropout": 0.1, "batch": 5, "metrics__layer_stats_freq": 0}
    layouts = [{"shard": 2, "ep": 2, **BY_OP}, {"pp": 2, "recompute": "full"}]
    reference, *others = bits_of(recipe, *(recipe | layout for layout in layouts))
    assert reference[2, "skipped"] == 0 and reference[2, "mtp_loss"] > 0
    assert [differing(found, reference) for found in others] == [[], []]


@pytest.mark.slow
def test_asynchronous_tensor_parallelism_matches_one_process():
    config = tiny(**MTP | ASYNC)
    result = against_one_process(config, run_ranks(2, "cpu", trace_overlapped, config))
    assert result.ok, str(result)


@needs_torchao
@pytest.mark.slow
def test_float8_under_tensor_parallelism_is_near_one_process():
    case = MTP | {"steps": 2, "quantize__linear__float8__emulate": True}
    traces = run_ranks(2, "cpu", trace, tiny(**case, tp=2, model__converters="float8"))
    result = against_one_process(tiny(**case), traces)
    assert 1e-3 < result.max_grad_error < 0.2 and result.max_loss_error < 0.02


def after_scoring_other_weights(world, config):
    """Scores other weights, as for a running average, and then trains: once as on a CPU, and once as on CUDA."""
    losses = []
    for prefetch in (mock.Mock(), prefetch_in_order):
        job = build_job(config, world)
        prefetch(job.model.stages[0], job.model.description)
        for factor, work in ((2, job.validation.run), (0.5, lambda job=job: job.step(job.feed.next()))):
            for weight in job.model.weights.values():
                local(weight).data.mul_(factor)
            result = work()
        losses.append(result.figures()["mtp_loss"])
    return losses


@pytest.mark.slow
def test_a_depth_that_validation_has_prefetched_is_gathered_again():
    for plain, prefetched in run_ranks(2, "cpu", after_scoring_other_weights, tiny(**MTP, **VALIDATED, shard=2)):
        assert prefetched == plain
