"""The measure on which `verify` and the parity tests rest, on traces made by hand."""

import dataclasses

import numpy as np
import pytest

from torchtitan.verify.comparison import Trace, TracedShard, compare

SIZES = {"large": 1.0, "small": 1e-4, "zero": 1e-9}


def whole(values):
    return TracedShard((range(len(values)),), np.asarray(values, dtype=np.float32))


def made(**factors):
    pattern = np.array([1.0, -0.5, 0.25, 1e-5])
    gradients = {name: whole(pattern * size * factors.get(name, 1.0)) for name, size in SIZES.items()}
    updates = {name: whole(np.sign(pattern) * 1e-3) for name in SIZES}
    return Trace([2.0, 1.0], [1.0, 1.0], gradients, updates, dict.fromkeys(SIZES, 0.0))


def test_a_small_gradient_cannot_hide_behind_a_large_one():
    result = compare(made(), [made(small=1.002)])
    assert result.max_grad_error < result.limits.gradient
    assert not result.ok and result.first_mismatch == "small"
    assert result.max_tensor_error == pytest.approx(0.002, rel=1e-3)


def test_the_largest_gradient_has_the_tightest_limit():
    assert not compare(made(), [made(large=1.00005)]).ok
    assert compare(made(), [made(small=1.00005)]).ok


def test_a_gradient_that_is_zero_but_for_rounding_must_only_stay_small():
    assert compare(made(), [made(zero=-3)]).ok
    assert compare(made(), [made(zero=1e5)]).first_mismatch == "zero"


def test_the_worst_weight_comes_first():
    result = compare(made(), [made(large=1.001, small=2)])
    assert [each.name for each in result.mismatches] == ["small", "large"]
    assert "2 of 3 parameters differ" in str(result)


@pytest.mark.parametrize(("element", "ok"), [(0, False), (3, True)])
def test_an_update_counts_unless_its_gradient_is_under_the_floor(element, ok):
    found = made()
    found.updates["small"].values[element] *= -1
    result = compare(made(), [found])
    assert (result.ok, result.first_mismatch) == (ok, None if ok else "small")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float8"])
def test_what_is_missing_or_not_a_number_is_wrong(precision):
    assert compare(made(), [made()], precision).ok
    half = made().gradients | {"small": TracedShard((range(2),), made().gradients["small"].values[:2])}
    for changes in (
        {"gradients": half},
        {"gradients": made(zero=np.nan).gradients},
        {"updates": {}},
        {"losses": [2.0, np.nan]},
        {"grad_norms": [1.0]},
    ):
        assert not compare(made(), [dataclasses.replace(made(), **changes)], precision).ok, changes


def test_every_replica_counts():
    assert not compare(made(), [made(), made(small=1.002)]).ok
