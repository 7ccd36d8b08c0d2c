import random

import numpy as np
import pytest

from torchtitan.data.quotas import counts_after, next_sources, quotas_of
from torchtitan.data.schedule import SampleSchedule
from torchtitan.layout.skipping import skipped_steps
from torchtitan.layout.timeline import StepPlan, Timeline

STEPS = 14


def random_weights(chance, count):
    weights = [chance.choice([0, 1e-12, 0.003, 1 / 3, 1, 2, 7, round(chance.random(), 2)]) for _ in range(count)]
    return weights if any(weights) else random_weights(chance, count)


def random_timeline(chance, sources, lengths):
    firsts = [1, *sorted(chance.sample(range(2, STEPS), chance.randint(0, 3)))]
    sizes = ((chance.randint(1, 9), 1, chance.choice(lengths)) for _ in firsts)
    plans = zip(firsts, sizes, strict=True)
    return Timeline(tuple(StepPlan(at, 0, *size, 1, tuple(random_weights(chance, sources))) for at, size in plans))


def walk(schedule, steps, position=None):
    draws = []
    for _ in range(steps):
        draws.append(schedule.next_step(draws[-1].after if draws else position or schedule.beginning))
    return draws


def samples(draw):
    return [(draw.after.sample_len, *pair) for pair in zip(draw.sources.tolist(), draw.indices.tolist(), strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_the_counts_after_any_number_of_samples_are_those_of_drawing_them(seed):
    chance = random.Random(seed)
    for _ in range(25):
        quotas = quotas_of(random_weights(chance, chance.randint(1, 9)))
        order = next_sources(quotas, [0] * len(quotas), 700)
        for count in [*range(30), *chance.sample(range(700), 30)]:
            assert counts_after(quotas, count) == np.bincount(order[:count], minlength=len(quotas)).tolist(), quotas


@pytest.mark.parametrize(("later_length", "number"), [(4, None), (8, 6), (16, 6)])
def test_a_streams_sample_has_a_number_only_if_skipping_that_passes_all_of_it(later_length, number):
    phases = StepPlan(1, 0, 2, 1, 8, 1, (1.0,)), StepPlan(6, 80, 2, 1, later_length, 1, (1.0,))
    schedule = SampleSchedule(Timeline(phases), skipped_steps([2]), [False])
    assert schedule.unskipped_step(0, int(walk(schedule, 5)[-1].indices[0]), 9) == number


def test_a_far_step_needs_no_walk():
    plan = StepPlan(1, 0, 4096, 1, 8, 1, tuple(random.Random(0).random() for _ in range(200)))
    schedule = SampleSchedule(Timeline((plan,)), skipped_steps(["900000-900009"]), [True] * 200)
    position = schedule.after(schedule.beginning, 10**6)
    assert sum(position.next_sample) == (10**6 + 10) * 4096 and sum(position.tokens) == 10**6 * 4096 * 8


@pytest.mark.parametrize("seed", range(60))
def test_skipped_samples_never_come_and_a_jump_lands_where_a_walk_does(seed):
    chance = random.Random(seed)
    sources, skipped = chance.randint(1, 4), chance.sample(range(1, STEPS), chance.randint(1, 5))
    timeline = random_timeline(chance, sources, [4, 9])
    plain, skipping = (SampleSchedule(timeline, skipped_steps(steps), [True] * sources) for steps in ([], skipped))
    unskipped, draws = walk(plain, STEPS), walk(skipping, STEPS)

    taken = [sample for draw in draws for sample in samples(draw)]
    assert len(set(taken)) == len(taken)
    assert not set(taken) & {sample for step in skipped for sample in samples(unskipped[step - 1])}
    for step, draw in enumerate(draws, 1):
        plan = timeline.at(step)
        assert len(draw.sources) == plan.global_batch_size and all(plan.weights[at] for at in draw.sources)
        assert skipping.after(skipping.beginning, step) == draw.after
        for window, source, index in samples(unskipped[step - 1])[:2]:
            assert skipping.unskipped_step(source, index, window) == step
        assert skipping.unskipped_at(step) == unskipped[step - 1].after

    resumed, cut = SampleSchedule(timeline, skipped_steps(skipped), [True] * sources), chance.randrange(1, STEPS)
    resumed.start_from(skipping.unskipped_at(cut))
    assert [*map(samples, walk(resumed, STEPS - cut, draws[cut - 1].after))] == [*map(samples, draws[cut:])]


@pytest.mark.parametrize("seed", range(10))
def test_within_a_phase_training_takes_the_steps_that_follow_and_knows_their_numbers(seed):
    chance = random.Random(seed)
    timeline = Timeline((StepPlan(1, 0, chance.randint(1, 9), 1, 4, 1, tuple(random_weights(chance, 3))),))
    plain, skipping = (SampleSchedule(timeline, skipped_steps(steps), [True] * 3) for steps in ([], [2, "5-7", "6-8"]))
    unskipped = walk(plain, 12)
    for draw, step in zip(walk(skipping, 6), (1, 3, 4, 9, 10, 11), strict=True):
        assert samples(draw) == samples(unskipped[step - 1])
        assert {skipping.unskipped_step(source, index, window) for window, source, index in samples(draw)} == {step}
