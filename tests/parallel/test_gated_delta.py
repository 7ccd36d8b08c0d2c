"""Gated DeltaNet on every layout, and under the tools that must understand it."""

import dataclasses
import itertools
import json
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.foreign_models import command
from tests.helpers import case_id, flags, ranks_of, tiny
from tests.jobs import finish
from tests.models import gated_delta_checks as checks
from tests.models.gated_delta_checks import DIM, HYBRID
from tests.models.recurrent_checks import assert_continuations_score_as_each_alone, assert_resumes_bit_for_bit
from tests.parallel.bits import bits_of, differing
from tests.parallel.packed import trace_packed
from tests.parity import Table, tiered
from torchtitan.formula.device import ACCELERATORS
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.kernels.recurrence import SequencePieces
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.parallel.context import SequenceShard
from torchtitan.planning.estimate import estimate
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.trial import plan_trial

# Three ranks are more than its heads.
SPEC = GatedDeltaSpec(n_key_heads=1, n_value_heads=2, key_dim=8, value_dim=6)
# Each row's documents. With head-tail balancing, the pieces have 20 tokens, 2 and 1.
TEXTS = {
    "long pieces": [[120], [20, 1, 18, 1, 1, 42, 37], [59, 61]],
    "pieces shorter than the convolution": [[12], [2, 1, 4, 5]],
    "pieces of one token": [[6], [1, 4, 1]],
}
SHARED = list(itertools.product(TEXTS, (True, False)))


def on_a_share(world, rows, head_tail, dtype=torch.float64):
    """Returns the whole sequences' results, and the dtype and size of each message."""
    layer, positions, sent = checks.layer_of(SPEC, dtype=dtype), checks.positions_of(rows), []
    SPEC.apply_context_parallel(layer, types.SimpleNamespace(group=dist.group.WORLD, head_tail=head_tail))
    own, gather = SequenceShard(world.rank, world.size, head_tail).positions(positions.size(1)), SequencePieces._gather

    def noting(pieces, tensor):
        sent.append((str(tensor.dtype), tuple(tensor.shape[2:])))
        return gather(pieces, tensor)

    x, cotangent = checks.drawn(*positions.shape, DIM, dtype=dtype)
    with mock.patch.object(SequencePieces, "_gather", noting):
        found = checks.results(checks.packed(layer, positions[:, own]), layer, x[:, own], cotangent[:, own])
    for name in ("output", "input"):
        found[name] = torch.zeros_like(x).index_copy(1, own, found[name])
    return {name: tensor.double().numpy() for name, tensor in found.items()}, sent


def on_each_text(world):
    narrow = {length: on_a_share(world, [[length]], True, torch.bfloat16)[1] for length in (24, 240)}
    return {(text, head_tail): on_a_share(world, TEXTS[text], head_tail)[0] for text, head_tail in SHARED} | narrow


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(3, "cpu", on_each_text)


@pytest.mark.parametrize(("text", "head_tail"), SHARED)
def test_context_parallel_ranks_give_the_recurrence_on_each_document_alone(by_rank, text, head_tail):
    rows, plain = TEXTS[text], checks.layer_of(SPEC, "reference")
    alone = checks.each_alone(checks.unpacked(plain), rows)
    expected = checks.results(alone, plain, *checks.drawn(len(rows), sum(rows[0]), DIM))
    found = {name: torch.from_numpy(sum(rank[text, head_tail][name] for rank in by_rank)) for name in expected}
    checks.assert_close(found, expected, 1e-11)


def test_the_traffic_does_not_grow_with_the_length_and_states_travel_in_float32(by_rank):
    assert by_rank[0][24] == by_rank[0][240]
    states = {message for message in by_rank[0][240] if len(message[1]) == 3}
    assert states == {("torch.float32", (2, 8, 8)), ("torch.float32", (2, 8, 6))}


# A piece of context parallelism holds more than one chunk, and ends inside the last.
PACKED = HYBRID | {"data__document_masking": True, "seq_len": 72, "batch": 4, "local": 4, "steps": 2}
BY_OP, COMPILED = {"recompute": "selective", "selective": "op"}, {"compile__enable": True}
AOT = COMPILED | {"compile__backend": "aot_eager"}
CASES = [
    PACKED | case
    for case in (
        {"tp": 2, "dropout": 0.1},
        {"cp": 2, "recompute": "full", "optimizer__name": "Muon"},
        {"pp": 2, "schedule": "ZBVZeroBubble", "cuts": "layers.1,layers.2,norm", "recompute": "none"},
        {"cp": 2, "balancer": "none", "dropout": 0.1, **BY_OP},
        {"tp": 2, "split_attention": "[0]", "model__linear_negative_eigenvalues": True, **BY_OP},
        {"shard": 2, "local": 2, "recompute": "memory_budget", **AOT},
        {"pp": 2, "model__linear_attention_layers": "[0,1,2]"},
        {"cp": 2, "tp": 2, **BY_OP, **AOT},
        {"cp": 2, "pp": 2, "schedule": "ZBVZeroBubble", "cuts": "layers.1,layers.2,norm", "recompute": "none"},
        {"layers": 1, "model__linear_attention_layers": "[0]", "recompute": "full", **COMPILED},
    )
]
TABLE = Table(CASES, trace_packed)


@pytest.mark.parametrize(
    "case",
    tiered(CASES, lambda case: case in CASES[:3]),
    ids=lambda case: case_id({key: value for key, value in case.items() if (key, value) not in PACKED.items()}),
)
def test_packed_documents_match_one_process(case):
    TABLE.assert_matches(case)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_bitwise_mode_gives_the_same_bits_on_any_threads_and_layout(precision):
    """The sizes are large enough for PyTorch to use threads, and odd enough to leave them unequal shares."""
    sizes = {"key_heads": 3, "value_heads": 9, "key_dim": 36, "value_dim": 37}
    recipe = HYBRID | {f"model__linear_{name}": size for name, size in sizes.items()} | {"precision": precision}
    recipe |= {"seq_len": 700, "batch": 3, "steps": 2, "optimizer__name": "Muon", "dropout": 0.1}
    layouts = [{"threads": 3}, {"threads": 7, **BY_OP}, {"shard": 2, "threads": 2}, {"pp": 2, "recompute": "full"}]
    reference, *others = bits_of(recipe, *(recipe | layout for layout in layouts))
    assert reference[2, "skipped"] == 0 and reference[2, "grad_norm"] > 0
    assert [differing(found, reference) for found in others] == [[]] * len(layouts)


@pytest.mark.slow
def test_tasks_score_continuations_of_one_context_as_each_alone():
    assert_continuations_score_as_each_alone(HYBRID)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = HYBRID | {"steps": 4, "dataset": "sample", "model__vocab_size": None, "data__document_masking": True}
    job |= {"fault_tolerance__audit_interval": 1, "dropout": 0.1}
    finish(dump := tmp_path_factory.mktemp("hybrid"), **job)
    return dump, job


@pytest.mark.slow
def test_an_audited_job_resumes_bit_for_bit(trained, tmp_path):
    assert_resumes_bit_for_bit(*trained, tmp_path)


@pytest.mark.slow
def test_the_command_generates_the_same_under_tensor_parallelism_and_without_the_cache(trained, capfd):
    prompts = [f"--prompt={text}" for text in ("The", "A longer prompt than the first")]
    exact = ["--training.mixed_precision_param=float32", "--job.device=cpu", "--seed=1", "--max-new-tokens=8", "--json"]
    samples = []
    for way in ("--ranks=2", "--no-cache"):
        capfd.readouterr()
        assert command("generate", f"--checkpoint={trained[0]}/checkpoint/step-4", *prompts, *exact, way) == 0
        samples.append(json.loads(capfd.readouterr().out)["samples"])
    assert samples[0] == samples[1]


# The widths of Qwen3.5 9B, with few layers, since a dry run's time grows with them.
LARGE = {"dim": 4096, "n_heads": 16, "n_kv_heads": 4, "head_dim": 256, "ffn_hidden_dim": 12288}
LARGE |= {"linear_key_heads": 16, "linear_value_heads": 32, "linear_key_dim": 128, "linear_value_dim": 128}
LARGE = HYBRID | {f"model__{name}": size for name, size in LARGE.items()}
LARGE |= {"seq_len": 4096, "local": 8, "batch": None, "precision": "bfloat16", "compile__enable": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"shard": 8, "recompute": "none", "model__linear_attention": "fla"},
        {"cp": 4, "recompute": "none"},
        {"tp": 2, "cp": 2, "recompute": "full"},
        {"shard": 8, **BY_OP},
    ],
    ids=case_id,
)
def test_the_formula_agrees_with_the_dry_run(case):
    config, device = tiny(**LARGE | case), ACCELERATORS["h100"]
    formula = worst_footprint(check_recipe(config, ranks_of(case)), device)
    measured = estimate(config, ranks_of(case), device).worst
    assert HEADROOM < formula.tensors / measured.tensors < 1.12, (formula.memory, measured.memory)


def test_plan_offers_context_parallelism_and_only_tensor_degrees_that_divide_the_heads(capsys):
    job = flags(**LARGE | {"batch": 2, "local": 1, "model__linear_key_heads": 2})
    assert command("plan", "--json", "--ranks=8", "--device=h100", *job) == 0
    offered = {flag for layout in json.loads(capsys.readouterr().out)["layouts"] for flag in layout["flags"]}
    assert "--parallelism.context_parallel_degree=4" in offered
    assert {flag[-1] for flag in offered if "tensor_parallel_degree" in flag} <= {"1", "2"}


def test_verify_shrinks_the_heads_as_far_as_the_layout_allows():
    config = tiny(**LARGE | {"tp": 4, "model__linear_attention": "fla"})
    planned = plan_trial(config, 4, 101, on_cpu=True)
    (spec, _) = check_recipe(planned.layout, 4).description.gated_deltas
    assert dataclasses.astuple(spec)[:4] == (4, 8, 8, 8)
    assert planned.layout.model.linear_attention == planned.reference.model.linear_attention == "auto"
