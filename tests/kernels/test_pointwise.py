import pytest
import torch

from tests.kernels.checks import check_native_steps, rotation, run, steps
from torchtitan.kernels.native import rows
from torchtitan.kernels.pointwise import Pointwise


@pytest.mark.parametrize("dim", [2, 6, 16, 40, 256])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 5e-3)])
def test_native_steps_match_their_references(dtype, tolerance, dim):
    check_native_steps(dtype, tolerance, dim)


def test_native_steps_give_the_same_bits_on_any_threads(threads):
    for name, tensors, rest in steps(256):
        tensors, grad, results = [x.requires_grad_() for x in tensors], torch.randn(tensors[0].shape), []
        for count in (1, 3):
            threads(count)
            results.append(run(Pointwise(use_native=True), name, tensors, rest, grad))
        assert all(map(torch.equal, *results))


def test_bfloat16_rounds_to_nearest_even_and_keeps_nan():
    gate = torch.full([4001], 64.0).bfloat16() + torch.randint(64, [4001])  # silu is the identity up there
    up = torch.cat([torch.randn(4000), torch.tensor([torch.nan])]).bfloat16()
    torch.testing.assert_close(rows.swiglu(gate, up), gate * up, rtol=0, atol=0, equal_nan=True)


def test_they_are_well_formed_operators():
    x, weight = torch.randn(2, 3, 2, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(rows.rms_norm, (x, weight, 1e-5), test_utils=checks)
    torch.library.opcheck(rows.swiglu, (x, x + 1), test_utils=checks)
    torch.library.opcheck(rows.rope, (x, rotation(2, 3, 8), False), test_utils=checks)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: rows.rms_norm(x, torch.ones(7), 1e-5),
        lambda x: rows.rms_norm(x, torch.ones(8).bfloat16(), 1e-5),
        lambda x: rows.swiglu(x, x[1:]),
        lambda x: rows.swiglu(x.half(), x.half()),
        lambda x: rows.rope(x, rotation(2, 2, 8), False),
        lambda x: rows.rope(x, rotation(2, 3, 8).double(), False),
        lambda x: rows.logsumexp(x),
        lambda x: rows.softmax_gradient(x[0, 0], torch.ones(1), torch.ones(2, dtype=torch.int64)),
    ],
)
def test_they_check_their_arguments(misuse):
    with pytest.raises(ValueError, match="needs"):
        misuse(torch.randn(2, 3, 2, 8))
