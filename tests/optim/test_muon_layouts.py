"""Muon on each layout, against one process and against a plain loop over a `transformers` model."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.helpers import case_id, ranks_of, tiny
from tests.models.in_transformers import LR, MODELS, SPARSE_MODELS, make, our_traces, their_trace, training_job
from tests.optim.plain_muon import PlainMuon
from tests.parity import Table, against_one_process, tiered
from torchtitan.launch.ranks import run_ranks
from torchtitan.optim import exchange, optimizer
from torchtitan.optim.rules.muon import MuonRule
from torchtitan.runtime import mesh
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import Trace, compare
from torchtitan.verify.trace import trace, trace_job

MUON = {"optimizer__name": "Muon", "layers": 2}
Z_LOSS = 0.01


def experts(count, width):
    return {"experts": count, "model__moe__top_k": 2, "model__moe__hidden_dim": width}


LAYOUTS = [
    {"shard": 2, "local": 6, "training__enable_cpu_offload": True, **experts(3, 12)},  # FSDP splits rows, not experts
    {"cp": 2, "optimizer__groups": "[{match='w[q1]', offload_state=true, lr_scale=0.5}]"},
    {"pp": 2, "tied": True, "cuts": "layers.0"},  # the first stage has no matrix
    {"replicate": 3, "local": 4},
    {"shard": 3, "local": 4, **experts(2, 10)},  # nothing divides, and one rank has no expert
    {"shard": 4, "local": 3, "model__n_kv_heads": 1, "model__head_dim": 2},  # two ranks have no row of wk
    {"shard": 4, "local": 3, "ep": 2, **experts(6, 9)},  # FSDP splits the columns of w1, and the rows of w2
    {"replicate": 2, "tp": 2, "local": 6, "split_mlp": "1"},  # an MLP has copies along both dimensions
    {"shard": 2, "tp": 2, "local": 6, **experts(4, 12)},
    {"shard": 3, "tp": 2, "local": 4, "model__ffn_hidden_dim": 50},  # FSDP splits TP's rows unevenly
]
CASES = [layout | MUON for layout in LAYOUTS]


class Counted(NamedTuple):
    trace: Trace
    transformed: list[int]  # the size of each matrix, in all steps
    groups: list[int]  # the ranks in each all-to-all


def counted(world, config, routing=None):
    """With buckets so small that several rounds overlap, and with two all-to-alls for FSDP over four ranks."""
    sizes, transform = [], MuonRule.transform

    def counting(rule, matrices):
        assert len(matrices) == 1 or matrices.numel() <= 2500
        sizes.extend([matrices[0].numel()] * len(matrices))
        return transform(rule, matrices)

    with (
        mock.patch.object(optimizer, "bucket_size", lambda on_cpu: 2500),
        mock.patch.object(mesh, "MOST_PEERS", 3),
        mock.patch.object(MuonRule, "transform", counting),
    ):
        job = build_job(config, world)
        record = trace_job(job, routing=routing)
    groups = [group.size() for group in job.optimizer.exchange.all_to_all_groups] if job.optimizer.exchange else []
    return record if world.size == 1 else Counted(record, sizes, groups)


TABLE = Table(CASES, counted)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case is CASES[0]), ids=case_id)
def test_matches_one_process_and_orthogonalises_each_matrix_once(case):
    ranks = TABLE.results(case)
    result = against_one_process(tiny(**case), [rank.trace for rank in ranks], counted)
    assert result.ok, str(result)
    TABLE.assert_quiet(case)
    per_layer = 4 + 3 * case.get("experts", 1)
    assert len(result.matrix_update_errors) == 2 * 7
    assert sum(len(rank.transformed) for rank in ranks) == 6 * 2 * per_layer
    assert all(size <= 3 for rank in ranks for size in rank.groups)
    if "experts" not in case and "pp" not in case:
        loads = [sum(rank.transformed) / 6 for rank in ranks]
        assert max(loads) - min(loads) <= 2 * max(max(rank.transformed) for rank in ranks)


@contextlib.contextmanager
def orthogonalising_shards():
    def run(self, shards, transform, deliver):
        for name, shard in shards.items():
            deliver(name, None, transform(shard[None]))

    with mock.patch.object(exchange.MatrixExchange, "run", run):
        yield


@contextlib.contextmanager
def scaling_by_the_shard():
    finish = MuonRule.finish
    with mock.patch.object(MuonRule, "finish", lambda rule, w, x, shape, step: finish(rule, w, x, w.shape[-2:], step)):
        yield


def with_faults(world, config):
    traces = []
    for fault in (orthogonalising_shards, scaling_by_the_shard):
        with fault():
            traces.append(trace(world, config))
    return traces


@pytest.mark.slow
def test_a_result_that_depends_on_the_shards_is_caught():
    config = tiny(shard=2, local=6, **MUON)
    for traces in zip(*run_ranks(2, "cpu", with_faults, config), strict=True):
        result = against_one_process(config, traces)
        assert result.mismatches[0].measure == "matrix_update" and result.max_matrix_update_error > 0.05


@pytest.mark.slow
def test_it_updates_weights_that_are_gathered_in_float8():
    pytest.importorskip("torchao")
    sizes = {"model__dim": 64, "model__head_dim": 16, "model__ffn_hidden_dim": 96, "seq_len": 32, "lr": 1e-4}
    gathering = {f"quantize__linear__float8__{key}": True for key in ("emulate", "enable_fsdp_float8_all_gather")}
    case = {"shard": 2, "local": 6, **sizes, **MUON}
    traces = run_ranks(2, "cpu", trace, tiny(**case, **gathering, model__converters="float8"))
    result = against_one_process(tiny(**case), traces, precision="float8")
    assert result.ok and result.max_matrix_update_error > 0, str(result)


def their_optimizers(model):
    """`transformers` stacks the experts, and joins each one's gate and up projections."""
    named = dict(model.named_parameters())
    linears = [weight for name, weight in named.items() if name.endswith(("_proj.weight", "_mqa.weight"))]
    downs, joined = ([w for name, w in named.items() if name.endswith(end)] for end in (".down_proj", ".gate_up_proj"))
    groups = [
        {"params": linears},
        {"params": downs, "matrices": list},
        {"params": joined, "matrices": lambda weight: [half for expert in weight for half in expert.chunk(2)]},
    ]
    rest = [weight for weight in named.values() if weight not in {*linears, *downs, *joined}]
    return [PlainMuon(groups, LR), torch.optim.AdamW(rest, LR, betas=(0.9, 0.95), weight_decay=0.1)]


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    found = {}
    for kind, fields in (("qwen3", MODELS["qwen3"]), ("deepseek_v3", SPARSE_MODELS["deepseek_v3"])):
        home = tmp_path_factory.mktemp(kind)
        make(home / "model", kind, **fields)
        found[kind] = home, their_trace(home, their_optimizers, Z_LOSS, samples=12)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        [("qwen3", {"shard": 3, "local": 2})],
        [("qwen3", {"shard": 2, "tp": 2, "local": 2}), ("deepseek_v3", {"shard": 2, "tp": 2, "ep": 2, "local": 2})],
        [("qwen3", {"replicate": 2, "shard": 2, "pp": 2, "local": 3})],
    ],
    ids=["fsdp-3", "fsdp-tp-and-experts", "hsdp-pp"],
)
def test_with_a_z_loss_it_follows_a_plain_loop_over_a_transformers_model(judges, layouts):
    unbalanced = {f"model__moe__{key}": 0 for key in ("aux_loss_weight", "z_loss_weight", "bias_update_rate")}
    keys = {"optimizer__name": "Muon", "training__z_loss_weight": Z_LOSS, "batch": 12}
    references = [judges[kind][1] for kind, _ in layouts]
    jobs = [
        training_job(judges[kind][0], **case, **keys, **(unbalanced if "ep" in case else {})) for kind, case in layouts
    ]
    by_rank = run_ranks(ranks_of(layouts[0][1]), "cpu", our_traces, jobs, [each.routing for each in references])
    for reference, traces in zip(references, zip(*by_rank, strict=True), strict=True):
        reference.matrices.update(*(rank.matrices for rank in traces))
        result = compare(reference, traces)
        assert result.ok and len(result.matrix_update_errors) >= 28, str(result)
