import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.kernels.native import library
from torchtitan.kernels.native.matmul import thin_linear


@given(
    st.integers(0, 9), st.integers(1, 70), st.sampled_from([1, 2, 3, 4, 5, 37, 1203]), st.sampled_from(library.DTYPES)
)
def test_equals_linear_and_no_row_depends_on_the_batch(rows, depth, outputs, dtype):
    x, weight = torch.randn(rows, 1, depth + 3).to(dtype)[..., 3:], torch.randn(depth, outputs).to(dtype).T
    found = thin_linear(x, weight)
    torch.testing.assert_close(found, F.linear(x.double(), weight.double()).to(dtype))
    assert torch.equal(found[1:2], thin_linear(x[1:2], weight))


@pytest.mark.parametrize("weight", [torch.ones(4, 5), torch.ones(3), torch.ones(4, 3).bfloat16()])
def test_checks_before_it_reads(weight):
    with pytest.raises(ValueError, match="thin_linear"):
        thin_linear(torch.ones(2, 3), weight)
