"""Validation on each layout against a plain model that scores one window at a time."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, ranks_of, tiny
from tests.parity import each, plain
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.job import build_job
from torchtitan.training.validation import Validation

STEPS, TOKENS = 2, 37 * 4 + 12  # five windows, the last one short
SMALL = {"validation__local_batch_size": 1}
MASKED = {"data__document_masking": True}
SHORT = {"validation__seq_len": 13}  # which no degree divides
CASES = [
    {},
    {"reference": True, **SMALL},
    {"validation__seq_len": 200, "shard": 3},  # one window: two ranks have none
    {"shard": 3, **SMALL},
    {"tp": 3, **SHORT},
    {"cp": 3, "rotate": "alltoall", **MASKED},
    {"pp": 3, "tied": True, **SMALL},
    {"shard": 4, "recompute": "selective", "selective": "op"},
    {"replicate": 2, "shard": 2, **MASKED},
    {"tp": 2, "shard": 2, "whole_logits": True},
    {"tp": 2, "cp": 2, **SHORT, **MASKED},
    {"pp": 2, "shard": 2, "schedule": "ZBVZeroBubble", "tied": True, **SMALL},
    {"pp": 2, "tp": 2, "schedule": "DualPipeV", **SMALL, **SHORT},
    {"pp": 2, "cp": 2, "schedule": "Interleaved1F1B", **SMALL, **MASKED},
]


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Documents of nine tokens, mostly the commonest ids, so that some guesses are right."""
    chance, path = np.random.default_rng(0), tmp_path_factory.mktemp("held-out") / "tokens.npy"
    tokens = np.where(chance.random(TOKENS) < 0.7, chance.integers(0, 4, TOKENS), chance.integers(0, 2000, TOKENS))
    tokens[::9] = 2000
    np.save(path, tokens)
    return path


def config_of(path, **case):
    common = {"steps": STEPS, "lr": 0.02, "lr_scheduler__warmup_steps": 0, "model__vocab_size": 2003}
    return tiny(**common | {"validation__enable": True, "validation__dataset_path": path} | case)


def train_and_score(world, config):
    job, losses, scores = build_job(config, world), [], []
    validation = job.validation
    for step in range(1, STEPS + 1):
        losses.append(job.step(job.feed.next()).loss.item())
        if config.validation.enable and (validation.due(step) or step == 1):
            scores.append(validation.run())
    return losses, scores


def by_hand(world, config):
    """Each window alone; with masking, each document of it alone."""
    job = build_job(config, world)
    losses = [job.step(job.feed.next()).loss.item() for _ in range(STEPS)]
    tokens = torch.from_numpy(np.load(config.validation.dataset_path))
    logits, labels = [], []
    for window in tokens.split((config.validation.seq_len or config.training.seq_len) + 1):
        split_points = (window[1:-1] == 2000).nonzero()[:, 0] + 1 if config.data.document_masking else []
        logits += [job.model.stages[0](part[None])[0].detach() for part in window[:-1].tensor_split(list(split_points))]
        labels.append(window[1:])
    logits, labels = torch.cat(logits), torch.cat(labels)
    return losses, F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item(), len(labels)


@functools.cache
def launched(path, ranks):
    cases = [case for case in CASES if ranks_of(case) == ranks]
    by_rank = run_ranks(ranks, "cpu", each, train_and_score, [config_of(path, **case) for case in cases])
    return dict(zip(map(case_id, cases), zip(*by_rank, strict=True), strict=True))


@functools.cache
def expected(path):
    results = run_ranks(1, "cpu", each, by_hand, [plain(config_of(path, **case)) for case in CASES])[0]
    return dict(zip(map(case_id, CASES), results, strict=True))


@pytest.mark.slow(except_first=3)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_scores_every_window_once(case, held_out):
    curve, loss, right, tokens = expected(held_out)[case_id(case)]
    assert 0 < right < tokens
    for losses, scores in launched(held_out, ranks_of(case))[case_id(case)]:
        assert losses == pytest.approx(curve, abs=1e-4)
        assert scores[-1].tokens == tokens
        assert scores[-1].loss == pytest.approx(loss, abs=1e-4)
        assert scores[-1].accuracy == right / tokens


def test_leaves_the_curve_bit_identical_and_drops_nothing_out(held_out):
    layout = {"pp": 2, "tied": True, "precision": "bfloat16"}
    changes = [{"dropout": 0.3}, {"dropout": 0.3, "validation__enable": False}, {"dropout": 0.3, "lr": 0}, {"lr": 0}]
    configs = [config_of(held_out, **layout, **change) for change in changes]
    scored, unscored, with_dropout, without = run_ranks(2, "cpu", each, train_and_score, configs)[0]
    assert scored[0] == unscored[0]
    assert len({score.loss for score in with_dropout[1] + without[1]}) == 1


def new_graphs(world, config):
    """Those that a score makes, and those that the step after it makes."""
    job, counts = build_job(config, world), []
    for work in (lambda: job.step(job.feed.next()), job.validation.run, lambda: job.step(job.feed.next())):
        work()
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return np.diff(counts).tolist()


@pytest.mark.slow
def test_compiled_blocks_stay_whole(held_out):
    """A block that the compiler gives up on while scoring would stay in pieces for training too."""
    config = config_of(held_out, compile__enable=True, compile__backend="eager", layers=1, **MASKED)
    assert run_ranks(1, "cpu", new_graphs, config) == [[1, 0]]


def test_steps_count_global_batches(held_out):
    config = config_of(held_out, batch=2, validation__steps=2)
    assert run_ranks(2, "cpu", train_and_score, config)[0][1][0].tokens == 4 * 36


def test_is_due_at_its_period_and_at_the_end():
    recipe = check_recipe(tiny(steps=7, validation__enable=True, validation__freq=3), 1)
    assert [step for step in range(1, 8) if Validation(recipe, None, object()).due(step)] == [3, 6, 7]
    assert not Validation(recipe, None, None).due(3)


def build_on_own_file(world, folder):
    np.save(path := folder / f"{world.rank}.npy", np.arange(100 + 400 * world.rank))
    build_job(config_of(path), world)


def test_nodes_with_different_held_out_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="different held-out data"):
        run_ranks(2, "cpu", build_on_own_file, tmp_path)


def test_a_bad_id_is_named_before_training(held_out):
    with pytest.raises(InputError, match="token 0 has the id 2000"):
        run_ranks(2, "cpu", train_and_score, config_of(held_out, model__vocab_size=101))
