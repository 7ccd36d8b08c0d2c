"""Emulated MXFP8. A scale covers 32 values that no layout here divides, so only the order of sums differs."""

import functools
import importlib.metadata
import importlib.util
import re

import pytest
import torch

from tests.helpers import case_id, ranks_of, tiny
from tests.jobs import finish, refusal
from tests.parallel.cases import ASYNC, MX_SMALL, mx, needs_torchao, trace_overlapped
from tests.parity import Table, tiered
from torchtitan.errors import InputError
from torchtitan.kernels import compat
from torchtitan.kernels.choice import choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import build_module
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.parallel.quantization import apply_mx, check_mx_shapes, mx_linears
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace

pytestmark = needs_torchao

CPU, GPU = torch.device("cpu"), torch.device("cuda")
BASE = mx()
RECIPES = [BASE, mx(recipe_name="mxfp8_cublas_rceil")]
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager"}
LAYOUTS = [
    BASE | {"shard": 2},
    BASE | {"tp": 2},
    BASE | {"recompute": "full"},
    BASE | {"recompute": "selective", "selective": "op"},
    BASE | {"pp": 2, "microbatches": 2},
    BASE | {"cp": 2},
    BASE | {"tp": 2, "split_mlp": "1"},
    BASE | COMPILED | {"shard": 2, "tp": 2, "recompute": "selective", "selective": "op"},
]
BFLOAT16 = BASE | {"shard": 2, "precision": "bfloat16"}
TABLE = Table([MX_SMALL, *RECIPES, *LAYOUTS, BFLOAT16])


def error_from(reference, case):
    return compare(TABLE.results(reference)[0], TABLE.results(case))


@pytest.mark.parametrize("case", tiered([*RECIPES, BFLOAT16], lambda case: case in RECIPES), ids=case_id)
def test_is_near_float32_but_not_equal(case):
    result = error_from(MX_SMALL, case)
    assert 1e-3 < result.max_grad_error < 0.2
    assert result.max_loss_error < 0.02


@functools.cache
def plain_trace(seed):
    return run_ranks(1, "cpu", trace, tiny(**BASE, seed=seed))[0]


def assert_matches(case, traces, work=trace):
    """Another order of sums changes a value's last bit. On some seeds, which depend on the processor, one such value
    lies on an edge and is cast to the next float8. So further seeds are tried, and a real fault fails on them all."""
    results = [compare(TABLE.results(BASE)[0], traces)]
    for seed in range(7):
        if not results[-1].ok:
            results.append(compare(plain_trace(seed), run_ranks(ranks_of(case), "cpu", work, tiny(**case, seed=seed))))
    assert results[-1].ok, str(results[0])


@pytest.mark.parametrize("case", tiered(LAYOUTS, lambda case: case in LAYOUTS[:2]), ids=case_id)
def test_matches_mxfp8_in_one_process(case):
    assert_matches(case, TABLE.results(case))


@pytest.mark.slow
def test_async_tensor_parallelism_keeps_it():
    assert_matches(BASE | ASYNC, run_ranks(2, "cpu", trace_overlapped, tiny(**BASE | ASYNC)), trace_overlapped)


def converted(case, device=CPU, dtype=torch.float32):
    config = tiny(**case)
    shape = resolve_shape(config.model)
    model = build_module(shape, choose_kernels(CPU))
    apply_mx(model, describe(shape), config.quantize.linear.mx, device, dtype)
    check_mx_shapes(model, config.quantize.linear.mx)
    return model


@pytest.mark.parametrize(
    ("keys", "rounding"),
    [
        ({}, "floor"),
        ({"recipe_name": "mxfp8"}, "floor"),
        ({"recipe_name": "mxfp8_emulated", "emulate": False}, "floor"),
        ({"recipe_name": "mxfp8_cublas_rceil"}, "rceil"),
    ],
)
def test_fused_projections_compute_what_torchaos_linears_do(keys, rounding):
    attention = converted(mx(**keys) | {"model__attention_bias": True}).layers["0"].attention.to_empty(device="cpu")
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Linear, ScaleCalculationMode

    options = {"kernel_preference": KernelPreference.EMULATED, "scale_calculation_mode": ScaleCalculationMode(rounding)}
    ours, theirs = (attention.wk, attention.wv), [MXFP8Linear(64, 64, **options) for _ in range(2)]
    for our, their in zip(ours, theirs, strict=True):
        our.load_state_dict(their.state_dict())
    x, grads = torch.randn(2, 32, 64, requires_grad=True), torch.randn(2, 2, 32, 64).unbind()

    def results(outputs, linears):
        leaves = [x, *(weight for linear in linears for weight in linear.parameters())]
        return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]

    found, expected = results(attention.project(x, *ours), ours), results([each(x) for each in theirs], theirs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_filter_the_head_and_the_router_are_left_out():
    names = mx_linears(converted(mx(filter_fqns="attention,layers.1")))
    assert list(names) == [f"layers.0.feed_forward.w{index}" for index in (1, 2, 3)]
    sparse = mx(filter_fqns="attention") | {"experts": 4, "model__moe__n_shared_experts": 1}
    assert {name.split(".")[3] for name in mx_linears(converted(sparse))} == {"shared_experts"}


@pytest.mark.slow
def test_a_job_validates_saves_and_goes_on_without_it(tmp_path):
    saving = {"checkpoint__enable": True, "checkpoint__last_save_model_only": False, "model__vocab_size": None}
    validating = {"validation__enable": True, "validation__seq_len": 37, "validation__steps": 1}
    log = finish(tmp_path, **mx(filter_fqns="atention,layers.1.attention"), **saving, **validating)
    assert re.findall(r"note: '(.*)' in quantize.linear.mx", log) == ["atention"]
    assert "the head is never in MXFP8" in log and "emulated MXFP8" in log
    assert "model.converters = [], was ['mx']" in finish(tmp_path, **MX_SMALL | {"steps": 3}, **saving)


def test_what_the_device_cannot_run_is_refused(monkeypatch):
    on_gpu = functools.partial(converted, device=GPU, dtype=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(InputError, match=r"compute capability 10\.0"):
        on_gpu(mx(emulate=False))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    with pytest.raises(InputError, match="bfloat16"):
        converted(mx(emulate=False), GPU)
    with pytest.raises(InputError, match=r'128 divides, but layers\.0\.attention\.wq is 128 by 64.* = "torch"'):
        on_gpu(mx(emulate=False))
    assert mx_linears(on_gpu(mx(emulate=False, mxfp8_dim1_cast_kernel_choice="torch")))
    if not torch.cuda.is_available():
        with pytest.raises(InputError, match="could not load"):
            on_gpu(mx(emulate=False, mxfp8_dim1_cast_kernel_choice="cuda"))


@pytest.mark.parametrize("kernel", ["triton", "cuda", "torch"])
def test_the_chosen_kernel_reaches_torchao(monkeypatch, kernel):
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Dim1CastKernelChoice, mx_mm

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr(compat, "has_mxfp8_cuda_cast", lambda: True)
    monkeypatch.setattr(mx_mm, "apply", lambda x, weight, *settings: settings)
    case = mx(emulate=False, mxfp8_dim1_cast_kernel_choice=kernel) | {"model__dim": 128, "model__head_dim": 64}
    settings = converted(case, GPU, torch.bfloat16).layers["0"].attention.wq(torch.empty(0))
    assert {KernelPreference.AUTO, MXFP8Dim1CastKernelChoice(kernel)} <= set(settings)


def test_a_missing_or_old_torchao_is_refused(monkeypatch):
    case, version = mx(), importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.9.0+cpu" if name == "torchao" else version(name))
    with pytest.raises(InputError, match=r"torchao 0\.18 or later, but 0\.9\.0"):
        converted(case)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"MXFP8, which needs torchao\. Install"):
        converted(case)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (mx() | {"tp": 2, "model__ffn_hidden_dim": 96}, r"layers\.0\.feed_forward\.w1 is 48 by 64 on a rank"),
        (mx(filter_fqns="layers"), "leaves no linear to compute in MXFP8"),
    ],
)
def test_linears_that_cannot_work_are_refused(case, reason):
    with pytest.raises(InputError, match=reason):
        run_ranks(ranks_of(case), "cpu", trace, tiny(**case))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (mx() | {"model__converters": "float8,quantize.linear.mx"}, "both float8 and MXFP8"),
        (mx(recipe_name="mxfp4_cutlass"), "recipe_name = 'mxfp4_cutlass' is not supported"),
        (mx() | {"seq_len": 24}, "multiple of 32 tokens.* gives 48"),
        (mx() | {"seq_len": 16, "cp": 2}, "multiple of 32 tokens.* gives 16"),
        (mx() | {"seq_len": 16, "tp": 2}, "multiple of 32 tokens.* gives 16"),
        (mx() | {"seq_len": 16, "pp": 2, "microbatches": 2}, "multiple of 32 tokens.* gives 16"),
        (mx(emulate=False) | {"seq_len": 32}, 'multiple of 128 tokens.* = "torch"'),
    ],
)
def test_keys_that_cannot_work_are_refused(case, reason):
    with pytest.raises(InputError, match=reason):
        runnable_recipe(tiny(**case), ranks_of(case))


def test_a_cpu_is_refused_with_status_2(tmp_path):
    assert "quantize.linear.mx.emulate" in refusal(tmp_path, **mx(emulate=False))
    assert "cannot compile MXFP8 for a CPU" in refusal(tmp_path, **mx(), compile__enable=True)


@pytest.mark.parametrize(
    ("case", "note"),
    [
        (mx(mxfp8_dim1_cast_kernel_choice="cuda"), "no effect, since MXFP8 is emulated"),
        (mx() | {"quantize__linear__float8__emulate": True}, "no effect, since float8 is off"),
        (mx(emulate=False) | {"compile__enable": False}, "unless its casts are fused"),
    ],
)
def test_a_key_without_effect_is_noted(case, note):
    (found,) = runnable_recipe(tiny(**case), 1).notes()
    assert note in found
