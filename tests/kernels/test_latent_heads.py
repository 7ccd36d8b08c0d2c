"""Heads whose values differ in size from their keys, as in latent attention."""

from unittest import mock

import pytest
import torch

from tests.helpers import case_id, tiny
from tests.kernels.attention_checks import assert_near, defined, documents, unequal
from tests.kernels.cudnn_stand_in import GPU, hopper
from tests.parity import Table, tiered
from torchtitan.kernels import attention, compat
from torchtitan.kernels.attention import BACKENDS, register_attention
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.model_builder import kernels_for
from torchtitan.models.build import build_module
from torchtitan.models.specs.mixer import MixerInputs
from torchtitan.recipe.resolve import runnable_recipe

LATENT = {"model__name": "deepseek_v3", "model__n_kv_heads": None, "experts": 8, "layers": 2, "steps": 2}
NARROW = LATENT | {"model__head_dim": 6, "model__qk_rope_head_dim": 2, "model__v_head_dim": 4}
WIDE = NARROW | {"model__v_head_dim": 10}
DEEPSEEK = LATENT | {"model__head_dim": 192, "model__n_heads": 2}


def check(backend, q, k, v, grad, starts=None):
    expected, lse, *grads = defined(q, k, v, grad, starts, 0)
    out = backend.function(q, k, v, starts)
    assert_near([out, *torch.autograd.grad(out, (q, k, v), grad)], [expected, *grads], q.dtype)
    if backend.blocks:
        q, k, v = q.detach(), k.detach(), v.detach()
        results = backend.blocks.forward(q, k, v, starts, True)
        found = backend.blocks.backward(grad, q, k, v, *results, starts, True)
        assert_near([*results, *found], [expected, lse, *grads], q.dtype)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("sizes", [(24, 16), (6, 10)], ids=str)
@pytest.mark.parametrize("name", ["native", "sdpa", "reference"])
def test_each_back_end_takes_them(name, sizes, masked):
    check(BACKENDS[name], *unequal(*sizes), documents(2, 37) if masked else None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_takes_them_unpadded(monkeypatch):
    monkeypatch.setattr(compat, "compiled_kernel", lambda function, opaque=False: function)
    (q, k, v, grad), starts = (x.detach() for x in unequal(24, 16)), documents(2, 37)
    results = BACKENDS["flex"].blocks.forward(q, k, v, starts, True)
    grads = BACKENDS["flex"].blocks.backward(grad, q, k, v, *results, starts, True)
    assert_near([*results, *grads], defined(q, k, v, grad, starts, 0), torch.float32)


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
def test_deepseeks_heads_on_a_gpu(masked):
    work = Workload(torch.bfloat16, 192, document_masking=masked, value_dim=128)
    starts = documents(2, 256, "cuda") if masked else None
    check(choose_kernels(GPU, work=work).attention, *unequal(192, 128, torch.bfloat16, "cuda", 256), starts)


@pytest.mark.parametrize("sizes", [(24, 16), (6, 10)], ids=str)
def test_a_plugins_back_end_gets_one_size(monkeypatch, sizes):
    def attend(q, k, v):
        assert q.shape == k.shape == v.shape
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    monkeypatch.setattr(attention, "BACKENDS", {})
    monkeypatch.setattr(attention, "PLUGGED_IN", set())
    register_attention("mine", attend)
    check(attention.BACKENDS["mine"], *unequal(*sizes))


def test_a_deepseek_job_gives_cudnn_its_heads_unpadded():
    recipe = runnable_recipe(tiny(**DEEPSEEK), 1)
    with hopper() as calls:
        kernels = kernels_for(recipe, GPU, torch.bfloat16)
    assert kernels.attention.name == "cudnn"
    layer = build_module(recipe.shape, kernels).layers["0"].attention.to_empty(device="cpu")
    positions = torch.arange(4)[None]
    rotations = recipe.shape.spec.layers[0].attention.position_embedding(positions)
    with mock.patch.object(layer, "pointwise", mock.Mock(rotate=lambda x, rotation: x)):
        layer(torch.randn(1, 4, 40), MixerInputs(positions, rotations))
    assert calls == [(4, 4, 192, 128)]


@pytest.mark.parametrize(("sizes", "given"), [((256, 128), (256, 256)), ((64, 20), (64, 64)), ((64, 32), (64, 32))])
def test_cudnn_gets_padded_heads_only_if_it_has_no_kernel_for_the_real_ones(sizes, given):
    with hopper() as calls:
        backend = choose_kernels(GPU, work=Workload(torch.bfloat16, sizes[0], value_dim=sizes[1])).attention
    check(backend, *unequal(*sizes))
    assert set(calls) == {(37, 37, *given)}


CASES = [
    NARROW | {"cp": 2, "model__attention": "reference"},
    WIDE | {"cp": 2, "rotate": "alltoall", "data__document_masking": True},
    NARROW | {"cp": 2, "model__attention": "sdpa", "recompute": "selective", "selective": "op"},
    NARROW | {"cp": 2, "compile__enable": True, "compile__backend": "aot_eager"},
    NARROW | {"cp": 2, "tp": 2, "balancer": "none"},
]
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[:2]), ids=case_id)
def test_layouts_match_one_process(case):
    TABLE.assert_matches(case)
