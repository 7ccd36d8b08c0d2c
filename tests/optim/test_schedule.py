import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.config.schema import LrSchedulerConfig
from torchtitan.optim.schedule import lr_factor


def factors(steps, **settings):
    return [lr_factor(step, LrSchedulerConfig(**settings), steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]),
        ({"decay_type": "sqrt"}, [1 / 3, 2 / 3, 1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
        ({"decay_type": "cosine"}, [1 / 3, 2 / 3, 1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
        ({"decay_ratio": 0.34, "min_lr_factor": 0.2}, [1 / 3, 2 / 3, 1, 1, 1, 0.6]),
        ({"decay_ratio": 0.0}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"total_steps": 4, "min_lr_factor": 0.1}, [1 / 3, 2 / 3, 1, 0.55, 0.1, 0.1]),
        ({"warmup_steps": 0}, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ({"warmup_steps": 200}, [step / 7 for step in range(1, 7)]),
    ],
)
def test_formulas(settings, expected):
    assert factors(6, **{"warmup_steps": 2} | settings) == pytest.approx(expected)


@given(
    st.integers(1, 40),
    st.integers(0, 50),
    st.none() | st.floats(0, 1),
    st.sampled_from(["linear", "sqrt", "cosine"]),
    st.floats(0, 1),
)
def test_rises_and_then_falls_within_its_bounds(steps, warmup, ratio, kind, floor):
    curve = factors(steps, warmup_steps=warmup, decay_ratio=ratio, decay_type=kind, min_lr_factor=floor)
    assert all(0 < factor <= 1 for factor in curve)
    assert all(before < after for before, after in itertools.pairwise(curve[: warmup + 1]))
    assert all(before >= after >= floor for before, after in itertools.pairwise(curve[warmup:]))
