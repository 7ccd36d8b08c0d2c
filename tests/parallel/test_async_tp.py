"""Async tensor parallelism's form of the sublayers, on CPU ranks. The rehearsal checks that Inductor fuses it."""

import dataclasses

import pytest
import torch

from tests.helpers import ROOT, case_id, tiny
from tests.kernels.attention_checks import GATE_AND_SINKS
from tests.models.gated_delta_checks import HYBRID
from tests.parallel.cases import ASYNC, needs_torchao, trace_overlapped
from tests.parity import Table
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel import async_tp
from torchtitan.parallel.quantization import float8_precision
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace

slow = pytest.mark.slow

SMALL = {"layers": 2, "steps": 2, "recompute": "none"}
BY_OP = {"recompute": "selective", "selective": "op"}


def test_matches_one_process():
    Table([ASYNC], trace_overlapped).assert_matches(ASYNC)


CASES = [
    ASYNC | {"recompute": "full", "local": 1, "batch": 2},
    ASYNC | BY_OP | {"split_mlp": "1", "data__document_masking": True},
    ASYNC | {"tp": 3, "reference": True},
    ASYNC | {"pp": 2},
    ASYNC | {"cp": 2},
    ASYNC | {"model__name": "olmo2", "model__attention_bias": True, "recompute": "full"},
    ASYNC | {"model__name": "gemma3", "model__attention_bias": True, "model__sliding_window": 5},
    ASYNC | GATE_AND_SINKS | {"model__attention_bias": True, "recompute": "full"},
    ASYNC | HYBRID,
]
TABLE = Table(CASES, trace_overlapped)


@slow
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_matches_one_process_in_each_layout(case):
    TABLE.assert_matches(case)


@slow
def test_a_family_with_its_own_linears_matches_one_process():
    gpt2 = {"plugins": ROOT / "examples" / "gpt2.py", "model__name": "gpt2"}
    (reference,) = run_ranks(1, "cpu", trace, tiny(**SMALL, **gpt2, reference=True))
    assert compare(reference, run_ranks(2, "cpu", trace_overlapped, tiny(**ASYNC, **gpt2))).ok


def float8(**keys):
    settings = {f"quantize__linear__float8__{name}": value for name, value in {"emulate": True, **keys}.items()}
    return ASYNC | {"model__converters": "float8", **settings}


ROUNDED = [
    float8(recipe_name="rowwise"),
    float8(recipe_name="rowwise_with_gw_hp"),
    float8(enable_fsdp_float8_all_gather=True, precompute_float8_dynamic_scale_for_fsdp=True)
    | {"shard": 2, "recompute": "full"},
]
FLOAT8_TABLE = Table([SMALL, *ROUNDED], trace_overlapped)


@slow
@needs_torchao
@pytest.mark.parametrize("case", ROUNDED, ids=case_id)
def test_float8_is_near_float32_but_not_equal(case):
    result = compare(FLOAT8_TABLE.results(SMALL)[0], FLOAT8_TABLE.results(case))
    assert 1e-3 < result.max_grad_error < 0.2
    assert result.max_loss_error < 0.02


class Alone:
    size, rank = 1, 0
    gather = scatter = largest = staticmethod(torch.clone)
    cast_and_gather = async_tp._TensorParallelGroup.cast_and_gather


@needs_torchao
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize(
    ("function", "weights"), [(async_tp._RowParallel, 1), (async_tp._ColumnParallel, 1), (async_tp._ColumnParallel, 3)]
)
def test_float8_computes_what_torchao_does(recipe, function, weights):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    linears = [convert_to_float8_training(torch.nn.Linear(64, 48, bias=False), config=config) for _ in range(weights)]
    for index, linear in enumerate(linears):
        linear.weight.data *= 3**index  # so that one's scale does not suit another
    x, grads = torch.randn(96, 64, requires_grad=True), list(torch.randn(weights, 96, 48))
    leaves = [x, *(linear.weight for linear in linears)]

    outputs = function.apply(Alone(), float8_precision(linears[0]), *leaves)
    ours, theirs = list(outputs) if isinstance(outputs, tuple) else [outputs], [linear(x) for linear in linears]
    torch.testing.assert_close(ours, theirs)
    exact = [x @ weight.T for weight in leaves[1:]]
    for got, expected, truth in zip(
        *(torch.autograd.grad(y, leaves, grads) for y in (ours, theirs, exact)), strict=True
    ):
        if weights > 1 and got.shape == x.shape:  # one matmul in place of three, with roundings of its own
            assert (got - truth).norm() < 1.1 * (expected - truth).norm()
        else:
            assert (got - expected).norm() < 1e-3 * expected.norm()
