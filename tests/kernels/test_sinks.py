"""Attention sinks on each back end, against their definition in float64."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.attention_checks import assert_near, documents, inputs, unequal
from torchtitan.kernels import compat
from torchtitan.kernels.attention import BACKENDS, register_attention
from torchtitan.kernels.options import PLUGGED_IN
from torchtitan.kernels.tree_attention import TreeAttention


def defined(q, k, v, sinks, grad, seen):
    """Returns the output and the four gradients. `seen` is [batch or 1, queries, keys]."""
    q, k, v, sinks = leaves = [x.detach().double().requires_grad_() for x in (q, k, v, sinks)]
    head = torch.arange(q.size(1)) // (q.size(1) // k.size(1))
    powers = (q @ k[:, head].mT / q.size(3) ** 0.5).exp() * seen[:, None]
    out = powers / (sinks.exp()[:, None, None] + powers.sum(-1, keepdim=True)) @ v[:, head]
    return out, *torch.autograd.grad(out, leaves, grad.double())


def check(name, tensors, masked=False, window=None, sinks=None, wrap=lambda attend: attend):
    q, k, v, grad = tensors
    sinks = (3 * torch.randn(q.size(1)) if sinks is None else sinks).to(q).requires_grad_()
    index = torch.arange(q.size(2), device=q.device)
    starts = documents(len(q), len(index), q.device) * masked
    age = index[:, None] - index
    seen = (age >= 0) & (age < (window or len(index))) & (index >= starts[..., None])
    out = wrap(replace(BACKENDS[name], document_masking=masked).attend)(q, k, v, index - starts, window, sinks)
    assert out.dtype == q.dtype
    assert_near([out, *torch.autograd.grad(out, (q, k, v, sinks), grad)], defined(q, k, v, sinks, grad, seen), q.dtype)


@pytest.mark.parametrize(("masked", "window"), [(False, None), (True, None), (False, 7), (True, 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["native", "sdpa", "reference"])
def test_output_and_gradients(name, dtype, masked, window):
    for length in (1, 37, 270):
        check(name, inputs(4, 2, length, length, 8, dtype), masked, window)


@pytest.mark.parametrize("name", ["native", "sdpa", "reference"])
def test_sinks_that_take_everything_or_nothing(name):
    check(name, inputs(2, 1, 20, 20, 8, torch.float32), sinks=torch.tensor([-200.0, 200.0]))


@pytest.mark.parametrize("sizes", [(12, 8), (8, 12)], ids=str)
@pytest.mark.parametrize("name", ["native", "sdpa", "reference"])
def test_values_of_another_size_than_the_keys(name, sizes):
    check(name, unequal(*sizes), masked=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_unfused(monkeypatch, compiled):
    monkeypatch.setattr(compat, "compiled_kernel", lambda function, opaque=False: compat._with_vmap()(function))
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, disable=not compiled)
    check("flex", inputs(4, 2, 150, 150, 16, torch.float32), True, 20, wrap=wrap)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "masked"), [("native", True), ("sdpa", False), ("sdpa", True)])
def test_it_compiles_as_one_graph(name, masked):
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    check(name, inputs(4, 2, 37, 37, 8, torch.float32), masked, wrap=wrap)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "window"), [("sdpa", None), ("sdpa", 40), ("cudnn", None), ("flex", 40)])
def test_cuda_back_ends(name, window, compiled):
    wrap = functools.partial(torch.compile, fullgraph=True, disable=not compiled)
    check(name, inputs(8, 2, 256, 256, 64, torch.bfloat16, "cuda"), bool(window), window, wrap=wrap)


def test_a_plugin_that_knows_nothing_of_them():
    with mock.patch.dict(BACKENDS), mock.patch("torchtitan.kernels.attention.PLUGGED_IN", set(PLUGGED_IN)):
        register_attention("mine", functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True))
        check("mine", inputs(4, 2, 37, 37, 8, torch.float32))
        check("mine", unequal(12, 8))


@pytest.mark.parametrize("window", [None, 2])
def test_a_prefix_tree(window):
    depths = torch.tensor([0, 1, 2, 3, 2, 3, 0, 1])
    paths = [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 4], [0, 1, 4, 5], [6], [6, 7]]
    seen = torch.tensor([[[key in path[-(window or 8) :] for key in range(8)] for path in paths]])
    (q, k, v, grad), sinks = inputs(4, 2, 8, 8, 6, torch.float32, batch=1), 3 * torch.randn(4)
    found = TreeAttention(depths, torch.arange(8))(q, k, v, window, sinks)
    assert_near([found], defined(q, k, v, sinks, grad, seen)[:1], torch.float32)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        tensors = results if isinstance(results, tuple | list) else [results]
        self.elements = max([self.elements, *(x.numel() for x in tensors if isinstance(x, torch.Tensor))])
        return results


@pytest.mark.parametrize(("name", "holds_scores"), [("native", False), ("sdpa", False), ("reference", True)])
def test_only_the_reference_holds_the_scores(name, holds_scores):
    (q, k, v, grad), sinks = inputs(2, 1, 300, 300, 8, torch.float32), torch.zeros(2, requires_grad=True)
    with Largest() as largest:
        BACKENDS[name].attend(q, k, v, None, None, sinks).backward(grad)
    assert (largest.elements > q.numel()) == holds_scores
