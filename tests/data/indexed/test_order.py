import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.data import quotas as quota_method
from torchtitan.data.indexed.shuffle import permute, samples_for, sequences_for
from torchtitan.data.quotas import counts_after, next_sources, quotas_of

WEIGHTS = st.lists(st.floats(1e-3, 1e3) | st.integers(1, 9).map(float), min_size=1, max_size=8)


@given(st.integers(1, 3000), st.integers(0, 2**63), st.integers(0, 10**9))
def test_each_epoch_has_every_window_once(size, seed, epoch):
    assert sorted(sequences_for(range(epoch * size, (epoch + 1) * size), size, seed)) == list(range(size))


@given(st.integers(1, 3000), st.integers(0, 4000), st.integers(0, 50), st.integers(0, 50))
def test_a_sample_does_not_depend_on_those_read_with_it(size, start, first, second):
    cut, stop = start + first, start + first + second
    parts = [sequences_for(samples, size, 1) for samples in (range(start, cut), range(cut, stop))]
    assert np.concatenate(parts).tolist() == sequences_for(range(start, stop), size, 1).tolist()


def test_epochs_and_seeds_are_unrelated():
    orders = [*sequences_for(range(6000), 3000, 1).reshape(2, -1), sequences_for(range(3000), 3000, 2), range(3000)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.08


def test_with_no_seed_windows_come_in_order():
    assert sequences_for(range(2, 7), 3, None).tolist() == [2, 0, 1, 2, 0]


def test_a_huge_corpus_needs_no_table():
    found = permute(np.arange(1000), 10**13, 5)
    assert len(set(found)) == 1000
    assert 0.9e13 < found.max() < 10**13


def test_weights_mean_what_was_written():
    assert quotas_of([0.7, 0.2, 0.1]) == [7, 2, 1]
    assert np.bincount(next_sources([7, 2, 1], [0, 0, 0], 33)[13:]).tolist() == [14, 4, 2]


@given(WEIGHTS)
def test_a_mixture_keeps_to_its_weights_over_every_stretch(weights):
    order = next_sources(quotas_of(weights), [0] * len(weights), 300)
    ahead = np.cumsum(np.eye(len(weights))[order] - np.array(weights) / sum(weights), axis=0)
    assert np.abs(ahead).max() < 1  # and so within 2 between any two places


@given(WEIGHTS, st.integers(1, 99))
def test_a_mixture_does_not_depend_on_where_steps_end(weights, cut):
    quotas = quotas_of(weights)
    order = next_sources(quotas, [0] * len(quotas), 100)
    drawn = np.bincount(order[:cut], minlength=len(quotas)).tolist()
    assert next_sources(quotas, drawn, 100 - cut).tolist() == order[cut:].tolist()


@given(st.lists(st.integers(1, 3) | st.integers(1, 400), min_size=1, max_size=8))
def test_the_counts_are_found_without_going_through_the_samples(quotas):
    counts = np.cumsum(np.eye(len(quotas), dtype=int)[next_sources(quotas, [0] * len(quotas), 600)], axis=0)
    assert [counts_after(quotas, count) for count in range(1, 601, 7)] == counts[::7].tolist()


def test_a_tiny_weight_does_not_lengthen_the_search(monkeypatch):
    calls, ready = [], quota_method._Turns.ready
    monkeypatch.setattr(quota_method._Turns, "ready", lambda *arguments: calls.append(0) or ready(*arguments))
    counts_after(quotas_of([1e-5, 0.31, 0.53, 0.77]), 8_000_000)
    assert len(calls) < 100


def test_with_several_tiny_weights_close_counts_share_one_search():
    quotas = quotas_of([3e-6, 4e-6, 5e-6, 0.31, 0.53, 0.77])
    order = next_sources(quotas, [0] * 6, 300_000)
    searches = quota_method._searched.cache_info().misses
    for count in range(299_500, 300_000, 50):
        assert counts_after(quotas, count) == np.bincount(order[:count], minlength=6).tolist()
    assert quota_method._searched.cache_info().misses == searches + 1


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("windows", [1, 5, 1500])
def test_a_window_is_found_again_among_an_epochs_samples(windows, seed):
    found = samples_for(range(windows), 2, windows, seed)
    assert sequences_for(range(3 * windows), windows, seed)[found].tolist() == list(range(windows))
    assert (found // windows == 2).all()
