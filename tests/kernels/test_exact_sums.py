import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.kernels.exact_sums import GRADIENT_GRID, GradientGrid, norm_of, summed_squares

CPU = torch.device("cpu")


def spread(seed, *shape):
    """Returns values of both signs, from 2^-50 to about 1."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * 2 ** (-50 * torch.rand(shape, generator=generator))


@given(st.integers(0, 1000), st.sampled_from([torch.float32, torch.bfloat16]))
def test_terms_sum_exactly_whether_they_are_widened_early_or_late(seed, dtype):
    grid, terms = GradientGrid(CPU, 1), spread(seed, 64, 5).to(dtype)
    grid.begin_step(64)
    wide, narrow = grid.round(terms, widen=True), grid.round(terms, widen=False)
    assert narrow.dtype == dtype and torch.equal(narrow.double(), wide)
    assert (wide - terms.double()).abs().max() <= GRADIENT_GRID / 2
    assert not wide[wide == 0].signbit().any()
    exact = [sum(map(Fraction, column)) for column in wide.T.tolist()]
    assert [Fraction(each) for each in wide.sum(0).tolist()] == exact


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_element_that_could_make_a_sum_inexact_becomes_infinite(dtype):
    grid = GradientGrid(CPU, 2)
    grid.begin_step(3)  # 6 terms count as 8, which share a range of 2,048
    assert grid.round(torch.tensor([255.0, -255.0], dtype=dtype), True).tolist() == [255, -255]
    for large in (256.0, -256.0, 1e38):
        assert grid.round(torch.tensor([1.0, large], dtype=dtype), True).tolist() == [1, math.inf]
    assert grid.round(torch.tensor([math.nan], dtype=dtype), True).isnan().all()


@given(st.integers(0, 1000), st.integers(1, 9), st.sampled_from([1e-5, 1.0, 100.0]))
def test_the_norm_does_not_depend_on_the_shards(seed, shards, scale):
    values = spread(seed, 999) * scale
    whole = summed_squares(values)
    assert torch.equal(sum(map(summed_squares, values.flip(0).chunk(shards))), whole)
    assert float(norm_of(whole)) == pytest.approx(float(values.double().norm()), rel=1e-6)


def test_a_norm_beyond_the_range_is_not_finite():
    assert float(norm_of(summed_squares(torch.tensor([65535.0])))) == 65535
    for value in (65536.0, math.inf, math.nan):
        assert not norm_of(summed_squares(torch.tensor([value, 1.0]))).isfinite()


@given(st.integers(0, 1000), st.sampled_from([1, 7, 100, 40_001]), st.integers(1, 5))
def test_a_cpu_gives_a_row_the_same_norm_in_any_shard(seed, columns, rows):
    matrix = torch.randn(6, columns, generator=torch.Generator().manual_seed(seed))
    parts = [torch.linalg.vector_norm(part.clone(), dim=-1) for part in matrix.split(rows)]
    assert torch.equal(torch.cat(parts), torch.linalg.vector_norm(matrix, dim=-1))
