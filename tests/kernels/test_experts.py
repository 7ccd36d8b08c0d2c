"""The grouped experts against the plain loop."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan.kernels import experts
from torchtitan.kernels.experts import GroupedExperts, Routed, looped, register, run_experts
from torchtitan.kernels.grouped import combined_matmul, grouped_matmul, grouped_outer
from torchtitan.kernels.native import library
from torchtitan.kernels.options import Activation
from torchtitan.kernels.pointwise import Pointwise

SILU = Activation("silu")
needs_native = pytest.mark.skipif(bool(library.obstacle()), reason="needs a C++ compiler")


def inputs(tokens, dim, hidden, count, top_k, dtype=torch.float32, device="cpu"):
    """The last expert gets no token, unless all must."""
    torch.manual_seed(0)
    choices = torch.rand(tokens, max(top_k, count - 1)).argsort(-1)[:, :top_k].to(device)
    sizes = (count, hidden, dim), (count, dim, hidden), (count, hidden, dim)
    matrices = [(torch.randn(size) / size[2] ** 0.5).to(device, dtype).requires_grad_() for size in sizes]
    x, weights = torch.randn(tokens, dim).to(device, dtype), torch.rand(tokens, top_k, device=device)
    return Routed(x.requires_grad_(), weights.requires_grad_(), choices), matrices


def assert_like_the_loop(grouped, routed, matrices, share):
    leaves = [*routed[:2], *matrices]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    found = run_experts(register(grouped), routed, matrices)
    expected = looped(Routed(*wide[:2], routed.choices), wide[2:], grouped.activation)
    # With random signs, the gradient of a matrix of one element could cancel to less than its terms' rounding.
    grad = torch.randn_like(found).copysign(found.detach())
    ours, theirs = torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, wide, grad.double())
    for one, other in zip((found, *ours), (expected, *theirs), strict=True):
        assert one.shape == other.shape
        assert not one.numel() or (one - other).abs().max() <= share * other.abs().max()


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=needs_native)])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    tokens=st.sampled_from([0, 1, 7, 60, 1100]),
    dim=st.sampled_from([1, 8, 33, 264]),
    hidden=st.sampled_from([1, 12, 17, 260]),
    count=st.integers(1, 5),
    top_k=st.integers(1, 3),
    activation=st.sampled_from(["silu", "gelu_tanh"]),
    recompute=st.booleans(),
)
def test_any_sizes(native, tokens, dim, hidden, count, top_k, activation, recompute):
    grouped = GroupedExperts(Activation(activation), Pointwise(native), native, recompute)
    assert_like_the_loop(grouped, *inputs(tokens, dim, hidden, count, min(top_k, count)), share=2e-5)


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=needs_native)])
def test_bfloat16(native):
    assert_like_the_loop(
        GroupedExperts(SILU, Pointwise(native), native), *inputs(90, 32, 24, 5, 2, torch.bfloat16), 0.03
    )


@needs_native
@pytest.mark.parametrize("choice", [-1, 3])
def test_the_native_kernels_refuse_an_expert_that_does_not_exist(choice):
    routed, matrices = inputs(9, 8, 8, 3, 2)
    routed.choices[4, 1] = choice
    with pytest.raises(ValueError, match="bounds that cover them"):
        run_experts(register(GroupedExperts(SILU, Pointwise(True), True)), routed, matrices)


@needs_native
@pytest.mark.parametrize("picks", [[0, 2], [-1, 0], [0]])
def test_the_native_kernels_refuse_picks_outside_the_rows(picks):
    rows, bounds = torch.ones(2, 3), torch.tensor([0, 2])
    with pytest.raises(ValueError, match=r"picks among|bounds that cover"):
        grouped_matmul([rows], [torch.ones(1, 3, 4)], bounds, True, torch.tensor(picks))
    with pytest.raises(ValueError, match=r"picks among|bounds that cover"):
        grouped_outer(rows, rows, bounds, True, None, torch.tensor(picks))
    with pytest.raises(ValueError, match=r"picks among|bounds that cover"):
        combined_matmul([rows], [torch.ones(1, 3, 4)], bounds, torch.tensor(picks), 2)


@needs_native
def test_the_native_combination_refuses_places_that_two_threads_would_share():
    with pytest.raises(ValueError, match="ascend within each group"):
        combined_matmul([torch.ones(3, 3)], [torch.ones(2, 3, 4)], torch.tensor([0, 1, 3]), torch.tensor([0, 1, 0]), 2)


@needs_native
@pytest.mark.parametrize(("tokens", "dim"), [(1500, 300), (40, 200), (3, 600)])
def test_the_native_experts_give_the_same_bits_on_any_threads(threads, tokens, dim):
    key, (routed, matrices) = register(GroupedExperts(SILU, Pointwise(True), True)), inputs(tokens, dim, 270, 5, 3)
    results = []
    for count in (1, 2, 7):
        threads(count)
        out = run_experts(key, routed, matrices)
        results.append([out, *torch.autograd.grad(out, [*routed[:2], *matrices], out)])
    assert all(torch.equal(*pair) for other in results for pair in zip(results[0], other, strict=True))


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=needs_native)])
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_experts_of_each_rank_add_up_to_all(native, tokens):
    grouped, (routed, matrices) = GroupedExperts(SILU, Pointwise(native), native), inputs(tokens, 24, 16, 6, 3)
    expected = looped(routed, matrices, SILU)
    expected = [expected, *torch.autograd.grad(expected, [*routed[:2], *matrices], grad := torch.randn_like(expected))]
    parts = []
    with torch.no_grad():
        for first in (0, 3):
            held, mine = [each[first : first + 3] for each in matrices], routed.choices // 3 == first // 3
            arrived = routed._replace(choices=(routed.choices - first).where(mine, 3))
            out, kept = grouped.forward(arrived, held, int(mine.sum()))
            parts.append([out, *grouped.backward(grad, arrived, held, kept)])
    for index, pair in enumerate(zip(*parts, strict=True)):
        torch.testing.assert_close(sum(pair) if index < 3 else torch.cat(pair), expected[index])


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("tokens", [0, 3, 1001])
def test_on_a_gpu(dtype, share, tokens):
    assert_like_the_loop(GroupedExperts(), *inputs(tokens, 256, 192, 8, 2, dtype, "cuda"), share)


def test_what_forward_keeps_goes_with_its_graph():
    gc.collect()
    key, before, (routed, matrices) = register(GroupedExperts()), len(experts._KEPT), inputs(9, 8, 8, 3, 2)
    out = run_experts(key, routed, matrices)
    assert len(experts._KEPT) == before + 1
    out.sum().backward()
    with torch.no_grad():
        out = run_experts(key, routed, matrices)
    assert len(experts._KEPT) == before
