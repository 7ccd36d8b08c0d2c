import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.checks import LAYOUTS, check_native_matmul, layouts, sizes
from torchtitan.kernels.linear import Linear, Matmul
from torchtitan.kernels.native.matmul import add_matmul, matmul, matmuls

LIBRARIES = [Matmul(fuse=True), Matmul(use_native=True, fuse=True), Matmul(use_native=True)]
LIBRARIES.append(Matmul(fuse=True, join_weights=False))
if torch.backends.mkldnn.is_available():
    LIBRARIES.append(Matmul(use_onednn=True, fuse=True))


def test_the_native_matmul_takes_any_sizes_and_strides():
    check_native_matmul()


@given(
    st.lists(
        st.tuples(sizes, sizes, st.lists(st.tuples(sizes, layouts), min_size=1, max_size=3)), min_size=1, max_size=3
    )
)
def test_native_matmuls_at_once_equal_each_alone(sums):
    lefts = [[LAYOUTS[layout](m, k) for k, layout in terms] for m, _, terms in sums]
    rights = [[LAYOUTS[layout](k, n) for k, layout in terms] for _, n, terms in sums]
    found = matmuls([*itertools.chain(*lefts)], [*itertools.chain(*rights)], [len(each) for each in lefts])
    for result, left, right in zip(found, lefts, rights, strict=True):
        assert torch.equal(result, matmul(left, right))
        expected = torch.cat(left, dim=1).double() @ torch.cat(right).double()
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=4e-4)


def test_the_native_matmul_gives_the_same_bits_on_any_threads(threads):
    left, right, results = torch.randn(600, 1100).T, torch.randn(600, 300), []
    for count in (1, 2, 5):
        threads(count)
        results.append(matmul([left], [right]))
    assert all(torch.equal(results[0], other) for other in results)
    torch.testing.assert_close(results[0], left @ right, rtol=0, atol=2e-4)


def test_the_native_matmul_checks_its_arguments():
    square = torch.ones(4, 4)
    for left, right in ((square, square[1:]), (square.double(), square.double()), (square[None], square)):
        with pytest.raises(ValueError, match="matmul needs"):
            matmul([left], [right])
    for total in (square[1:], square.clone().T):
        with pytest.raises(ValueError, match="matmul needs"):
            add_matmul(total, square, square)
    for counts in ([], [1], [2, 0], [3, -1]):
        with pytest.raises(ValueError, match="counts that cover"):
            matmuls([square] * 2, [square] * 2, counts)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("matmul", LIBRARIES, ids=repr)
def test_projections_match_separate_linears(matmul, dtype, tolerance):
    linears = [Linear(24, width, matmul).to(dtype) for width in (40, 8, 8)]
    weights = [torch.nn.init.normal_(linear.weight) for linear in linears]
    x = torch.randn(3, 17, 24, dtype=dtype, requires_grad=True)
    grads = [torch.randn(3, 17, len(weight), dtype=dtype) for weight in weights]
    found, expected = matmul.project(x, *linears), [x.double() @ weight.double().T for weight in weights]
    found, expected = ([*ys, *torch.autograd.grad(ys, [x, *weights], grads)] for ys in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("frozen", [{1}, {0, 1, 2}], ids=str)
@pytest.mark.parametrize("matmul", [Matmul(fuse=True), Matmul(use_native=True, fuse=True)], ids=str)
def test_no_gradient_is_computed_for_a_frozen_projection(matmul, frozen):
    torch.manual_seed(0)
    linears, x = [Linear(24, 8, matmul) for _ in range(3)], torch.randn(40, 24, requires_grad=True)
    for index, linear in enumerate(linears):
        torch.nn.init.normal_(linear.weight).requires_grad_(index not in frozen)
    outputs, grads = matmul.project(x, *linears), torch.randn(3, 40, 8)
    with torch.no_grad():
        _, grad_x, *grad_weights = outputs[0].grad_fn.apply(*grads)
    expected = sum(grad @ linear.weight for grad, linear in zip(grads, linears, strict=True))
    torch.testing.assert_close(grad_x, expected, atol=1e-4, rtol=1e-5)
    for index, (found, grad) in enumerate(zip(grad_weights, grads, strict=True)):
        torch.testing.assert_close(found, None if index in frozen else grad.T @ x, atol=1e-4, rtol=1e-5)


def test_a_replaced_linear_computes_its_own_output():
    matmul = Matmul(fuse=True)
    ours, other, x = Linear(8, 8, matmul), torch.nn.Linear(8, 8), torch.randn(64, 8)
    assert torch.equal(matmul.project(x, ours, other)[1], other(x))
