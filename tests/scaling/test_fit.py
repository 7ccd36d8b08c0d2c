"""The law, its intervals, and the runs that do not determine one."""

import numpy as np
import pytest

from tests.helpers import SHARED, needs_shared
from tests.scaling.ladders import LAW, SIZES, fitted, following, grid
from torchtitan.errors import InputError
from torchtitan.scaling.fit import fit_law
from torchtitan.scaling.law import Law
from torchtitan.scaling.prediction import optimum, predict
from torchtitan.scaling.runs import Result, best_runs


def fit_of(rows):
    results = [
        Result(f"run {at}", size, tokens, 6 * size * tokens, loss) for at, (size, tokens, loss) in enumerate(rows)
    ]
    return fit_law(best_runs("runs.csv", results))


@needs_shared
def test_it_gives_the_published_law(capsys):
    found = fitted(capsys, SHARED / "chinchilla_runs.csv")
    assert [round(found[name], 3) for name in ("E", "alpha", "beta")] == [1.817, 0.347, 0.367]
    assert (found["A"], found["B"]) == pytest.approx((478, 2144), rel=1e-3)


@pytest.mark.parametrize("law", [LAW, Law(0.5, 8, 0.1, 30, 0.15), Law(3, 5e5, 0.9, 4e4, 0.6)], ids=str)
def test_it_recovers_the_law_of_exact_runs(law):
    assert fit_of(grid(law=law)).law == pytest.approx(law, rel=1e-3)


def test_one_bad_run_barely_moves_the_law_and_is_named():
    rows = grid(ratios=(5, 10, 20, 40, 80))
    rows[7] = (*rows[7][:2], 1.3 * rows[7][2])
    fit = fit_of(rows)
    assert fit.law.loss(1e9, 2e10) == pytest.approx(LAW.loss(1e9, 2e10), rel=2e-3)
    assert "run 7 (+30.0%)" in " ".join(fit.notes())


def test_a_run_that_has_blown_up_to_a_finite_loss_is_left_out():
    *rows, largest = grid(noise=0.003)
    fit = fit_of([*rows, (*largest[:2], 9.5)])
    assert fit.law == fit_of(rows).law and "left out: run 11." in " ".join(fit.notes())
    assert fit_of([*rows, (1e6, 8e7, 157.0)]).law == fit.law


def test_the_optimum_is_that_of_the_closed_form():
    best = optimum(fit_of(grid()), 1e21)
    _, a, alpha, b, beta = LAW
    size = (alpha * a / (beta * b)) ** (1 / (alpha + beta)) * (1e21 / 6) ** (beta / (alpha + beta))
    assert (best.parameters, best.tokens) == pytest.approx((size, 1e21 / 6 / size), rel=1e-3)
    assert best.extrapolation["flops"] == pytest.approx(1e21 / (6 * 80 * SIZES[-1] ** 2))


def test_the_interval_holds_a_new_run_and_widens_with_the_distance():
    held = 0
    for seed in range(10):
        fit = fit_of(grid(ratios=(5, 10, 20, 40, 80), noise=0.004, seed=seed))
        near, far = (np.array(predict(fit, size, 20 * size).interval) for size in (3e7, 1e10))
        assert 0.005 < near[1] / near[0] - 1 < 0.04 and far[1] / far[0] > near[1] / near[0]
        held += far[0] < following([(1e10, 2e11)], noise=0.004, seed=100 + seed)[0][2] < far[1]
    assert held >= 8


def test_the_order_of_the_runs_changes_nothing():
    rows = grid(noise=0.003)
    assert fit_of(rows).resampled == fit_of(rows[::-1]).resampled


def test_runs_that_show_no_floor_say_so():
    fit = fit_of(grid(law=Law(0, 8, 0.1, 30, 0.15), noise=0.002))
    assert "no floor" in " ".join(fit.notes())


MANY = [10**6 * 2**power for power in range(9)]
UNDETERMINED = {
    "2 model sizes": grid(sizes=SIZES[:2], ratios=(5, 10, 20, 40, 80)),
    "1 model size": grid(sizes=(1_000_000, 1_010_000, 1_020_000)),
    "6 pairs": grid(sizes=SIZES[:3], ratios=(5, 20)),
    "1 token count": following([(size, 1e9) for size in MANY]),
    "2 token counts": following([(size, tokens) for size in MANY for tokens in (1e9, 1e10)]),
    "same tokens per parameter": following([(size, 20 * size + 4096) for size in MANY]),
    "same FLOPs": following([(size, 1e17 / size) for size in MANY]),
    "does not clearly fall as the size grows": grid(law=LAW._replace(A=-20)),
    "does not clearly fall as the token count grows": grid(law=LAW._replace(B=0)),
    "alpha ends at its bound": grid(law=LAW._replace(A=2e6**5, alpha=5), sizes=(2e6, 2.5e6, 3e6, 4e6)),
    "alpha could be anything": grid(sizes=(2e6, 2.5e6, 3e6, 4e6), noise=0.01),
    "from the best law": grid(ratios=(5, 10, 20, 40, 80), noise=0.3),
}


@pytest.mark.parametrize("cause", UNDETERMINED)
def test_runs_that_do_not_determine_a_law_are_refused(cause):
    with pytest.raises(InputError, match=f"runs.csv does not determine a law: .*{cause}"):
        fit_of(UNDETERMINED[cause])
