"""Emulated float8. Its scales follow the values that a rank sees, so layouts agree to its rounding, not float32's."""

import functools
import re

import numpy as np
import pytest
import torch

from tests.helpers import case_id, ranks_of, tiny
from tests.jobs import finish
from tests.kernels.attention_checks import GATE_AND_SINKS
from tests.parallel.cases import needs_torchao
from tests.parity import Table, tiered
from torchtitan.errors import InputError
from torchtitan.kernels.choice import choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import build_module
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.parallel.quantization import apply_float8, check_float8_shapes, float8_linears
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace_job
from torchtitan.verify.trial import plan_trial

pytestmark = needs_torchao

CPU = torch.device("cpu")
SMALL = {"layers": 2, "steps": 3, "recompute": "none"}


def float8(**keys):
    settings = {f"quantize__linear__float8__{name}": value for name, value in {"emulate": True, **keys}.items()}
    return SMALL | {"model__converters": "float8", **settings}


def trace_same_data(world, config):
    """Every rank reads the same sequences, so that each sees the values that one process does."""
    job = build_job(config, world)
    rows = torch.randint(101, (12, 37), generator=torch.Generator().manual_seed(0))
    read = job.feed.next

    def repeated():
        batch = read()
        size = len(batch.local_batches[0].tokens)
        tokens = rows[:6].repeat(size // 6, 1)
        return batch._replace(
            local_batches=[batch.local_batches[0]._replace(tokens=tokens[:, :-1], labels=tokens[:, 1:])]
        )

    job.feed.next = repeated
    return trace_job(job)


GATHER = {"enable_fsdp_float8_all_gather": True}
PRECOMPUTE = GATHER | {"precompute_float8_dynamic_scale_for_fsdp": True}
RECIPES = [float8(recipe_name=name) for name in ("tensorwise", "rowwise", "rowwise_with_gw_hp")]
EXACT = [
    RECIPES[0] | {"selective": "op", "recompute": "selective"},
    *(case | {"shard": 2} for case in (float8(), float8(**GATHER), float8(**PRECOMPUTE))),
    float8() | {"pp": 2, "microbatches": 2},
]
ROUNDED = [
    float8() | {"tp": 2, "precision": "bfloat16"},
    float8(**PRECOMPUTE) | {"shard": 2, "tp": 2, "split_mlp": "1"},
    float8(**PRECOMPUTE) | {"shard": 2, "pp": 2},
    float8(**GATHER) | {"shard": 2, "compile__enable": True, "compile__backend": "eager"},
]
TABLE = Table([SMALL, *RECIPES, *EXACT, *ROUNDED], trace_same_data)


def error_from(reference, case):
    return compare(TABLE.results(reference)[0], TABLE.results(case))


@pytest.mark.parametrize("case", tiered([*RECIPES, *ROUNDED], lambda case: case in RECIPES), ids=case_id)
def test_is_near_float32_but_not_equal(case):
    result = error_from(SMALL, case)
    assert 1e-3 < result.max_grad_error < 0.2
    assert result.max_loss_error < 0.02


def test_the_recipes_differ():
    grads = [TABLE.results(case)[0].gradients["layers.0.attention.wo.weight"].values for case in RECIPES]
    assert len(np.unique(grads, axis=0)) == 3


@pytest.mark.parametrize("case", tiered(EXACT, lambda case: case == float8(**PRECOMPUTE) | {"shard": 2}), ids=case_id)
def test_matches_float8_in_one_process(case):
    result = error_from(RECIPES[0], case)
    assert result.ok, (result.max_grad_error, result.max_loss_error, result.max_grad_norm_error)


def converted(case, sharded=False, device=CPU):
    config = tiny(**case)
    shape = resolve_shape(config.model)
    model = build_module(shape, choose_kernels(CPU, reference=True))
    apply_float8(model, describe(shape), config.quantize.linear.float8, device, torch.float32, sharded)
    return model


def test_the_gate_of_attention_is_converted():
    assert "layers.0.attention.wg" in float8_linears(converted(float8() | GATE_AND_SINKS))


def test_the_filter_and_the_head_are_left_out():
    names = float8_linears(converted(float8(filter_fqns="attention,layers.1")))
    assert list(names) == [f"layers.0.feed_forward.w{index}" for index in (1, 2, 3)]
    large = float8(filter_fqns="auto_filter_small_kn") | {"layers": 1, "model__dim": 48, "model__ffn_hidden_dim": 2048}
    assert list(float8_linears(converted(large))) == [f"layers.0.feed_forward.w{index}" for index in (1, 3)]


def test_a_filter_that_matches_nothing_is_noted(tmp_path):
    log = finish(tmp_path, **float8(filter_fqns="layers.1.attention,atention,output"), pp=2)
    assert re.findall(r"note: '(.*)' in quantize", log) == ["atention"]


def test_what_the_device_or_shape_cannot_run_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"float8 \(rowwise\), which needs a GPU"):
        converted(float8(emulate=False, recipe_name="rowwise"))
    with pytest.raises(InputError, match=r"5 ranks do not divide the 48 rows of layers\.0\.attention\.wq"):
        check_float8_shapes(converted(float8(**GATHER), sharded=True), shards=5)
    with pytest.raises(InputError, match="leaves no linear"):
        run_ranks(1, "cpu", trace_same_data, tiny(**float8(filter_fqns="layers")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    on_gpu = functools.partial(converted, device=torch.device("cuda"))
    with pytest.raises(InputError, match="48 by 40"):
        check_float8_shapes(on_gpu(float8(emulate=False)), shards=1)
    with pytest.raises(InputError, match="bfloat16"):
        on_gpu(float8(emulate=False, recipe_name="rowwise"))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (float8(scaling_type_weight="delayed"), "scaling_type_weight"),
        (float8(recipe_name="rowwise", **GATHER), "one scale per weight"),
        (float8(**GATHER) | {"training__enable_cpu_offload": True}, "in host memory"),
        (float8(emulate=False) | {"local": 2}, "multiple of 16 tokens"),
    ],
)
def test_keys_that_cannot_work_are_refused(case, reason):
    with pytest.raises(InputError, match=reason):
        runnable_recipe(tiny(**case), ranks_of(case))


def test_verify_checks_the_layout_without_it():
    trial = plan_trial(tiny(**float8(), shard=2), 2, 101, on_cpu=True)
    assert not trial.layout.model.converters
    assert any("model.converters" in change for change in trial.changes)
