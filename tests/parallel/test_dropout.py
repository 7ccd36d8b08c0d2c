"""Dropout masks follow the sequence, so every layout has the loss and the gradients of one process."""

import itertools
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from tests.helpers import case_id, tiny
from tests.parallel.cases import ASYNC, SPARSE, trace_overlapped
from tests.parity import Table, tiered
from torchtitan.kernels.dropout import Dropout, dropouts_of
from torchtitan.models.build import build_module
from torchtitan.parallel.dropout import name_dropouts
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.seeds import Selection, selecting
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace_job
from torchtitan.verify.trial import plan_trial

PLUGIN = {"plugins": Path(__file__).with_name("dropping_module.py"), "model__name": "custom"}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "compile__components": "model"}
FULL = {"recompute": "full", "activation_checkpoint__preserve_rng_state": False}
BY_OP = {"recompute": "selective", "selective": "op"}
CUT = {"pp": 2, "schedule": "1F1B", "cuts": "layers.0.feed_forward", "microbatches": 3, "local": 6}
SMALL = {"dropout": 0.3, "layers": 2, "steps": 2, "recompute": "none"}


@pytest.fixture(autouse=True)
def plugin():
    runpy.run_path(str(PLUGIN["plugins"]))


def named(name="site"):
    dropout = Dropout(0.25)
    dropout.set_name(name)
    return dropout


def dropped(dropout, step_seed=0, first=0, rows=2, length=4500, columns=None):
    with selecting(Selection(step_seed, first, rows, length)):
        return dropout(torch.ones(rows, columns or length, 8))


def test_masks_have_the_rate_and_are_independent_between_sequences_blocks_modules_and_steps():
    outputs = [*dropped(named()), *dropped(named("other")), *dropped(named(), step_seed=1)]
    blocks = [block for output in outputs for block in output[:4096].chunk(2)]
    for block in blocks:
        assert block.unique().tolist() == pytest.approx([0, 4 / 3])
        assert (block == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    for one, other in itertools.combinations(blocks, 2):
        assert (one + other == 0).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_a_sequence_has_its_mask_in_any_batch():
    assert dropped(named(), first=3, rows=1).equal(dropped(named(), first=1, rows=4)[2:3])


@pytest.mark.parametrize(("length", "cp", "tp"), [(9000, 2, 3), (12, 3, 4), (12, 1, 4)])
def test_a_share_of_a_sequence_has_its_share_of_the_mask(length, cp, tp):
    chunks = dropped(named(), length=length).chunk(2 * cp, dim=1)
    for cp_rank, tp_rank in itertools.product(range(cp), range(tp)):
        dropout, own = named(), [cp_rank, 2 * cp - 1 - cp_rank]
        dropout.narrow(own, 2 * cp)
        dropout.narrow([tp_rank], tp)
        expected = torch.cat([chunks[chunk] for chunk in own], dim=1).chunk(tp, dim=1)[tp_rank]
        assert dropped(dropout, length=length, columns=length // cp // tp).equal(expected)


def test_calls_on_anything_but_the_selected_sequences_do_not_repeat_a_mask():
    dropout, x = named(), torch.ones(2, 100, 8)
    assert not dropped(dropout, columns=100).equal(dropped(dropout, columns=100))
    assert not dropout(x).equal(dropout(x))
    assert dropped(dropout.eval()).eq(1).all()


@pytest.mark.parametrize("careless", ["", "twice", "time_first", "functional"])
def test_only_a_plugins_suitable_dropouts_follow_the_sequences_and_verify_knows(careless):
    config = tiny(**SMALL | PLUGIN, model__careless=careless or None)
    shape = check_recipe(config, 1).shape
    model = build_module(shape, dropout=0.3)
    name_dropouts([model], shape, 0.3, torch.device("cpu"))
    block = model.h["1"]
    unsuited = [block.mlp.dropout] if careless in ("twice", "time_first") else []
    assert {*dropouts_of(block)} == {block.attn.dropout, block.mlp.dropout, block.on_stream} - {*unsuited}
    assert plan_trial(config, 1, 0, on_cpu=True).layout.model.dropout == (0.0 if careless else 0.3)


def traced(world, config, routing=None):
    """Also checks that the steps and the blocks share one compiled graph, and that each step has its own seed."""
    if config.parallelism.enable_async_tensor_parallel:
        return trace_overlapped(world, config)
    if config.compile.is_on:
        torch.compiler.reset()
    counters.clear()
    job = build_job(config, world)
    with mock.patch("torchtitan.runtime.seeds.Selection", wraps=Selection) as selections:
        record = trace_job(job, routing=routing)
    assert len({call.args[0] for call in selections.call_args_list}) == config.training.steps
    assert counters["stats"]["unique_graphs"] == config.compile.is_on and not counters["graph_break"]
    return record


QUICK = [SMALL | {"shard": 2, "local": 2}, SMALL | CUT | FULL]
CASES = [
    *QUICK,
    *(
        SMALL | case
        for case in (
            {"local": 4, **BY_OP},
            {"local": 6, **COMPILED, **FULL},
            {"pp": 2, "schedule": "ZBVZeroBubble", "layers": 4},
            {"pp": 2, "cuts": "layers.1", **COMPILED, **BY_OP},
            {"tp": 2, "split_mlp": "1", "split_attention": "0", **FULL},
            {"cp": 2, "tp": 2, "split_mlp": "1"},
            {"shard": 2, "ep": 2, "local": 3, **SPARSE},
            {"tp": 2, **SPARSE},
            ASYNC,
            PLUGIN | {"pp": 2, "schedule": "ZBVZeroBubble", "layers": 4},
            PLUGIN | {"tp": 2, "split_mlp": "1"},
            PLUGIN | {"cp": 2, "local": 4},
        )
    ),
]
TABLE = Table(CASES, traced)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in QUICK), ids=case_id)
def test_a_layout_with_dropout_matches_one_process(case):
    TABLE.assert_matches(case)
