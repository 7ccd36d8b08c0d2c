"""`validation.prompts` on each layout, against a plain model that reads one prompt at a time."""

import functools

import numpy as np
import pytest
import torch

from tests.helpers import case_id, ranks_of, tiny
from tests.jobs import finish, refusal
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.keyed_seeds import keyed_generator
from torchtitan.training.job import build_job

PROMPTS = ["The function returns", ""]
SIZES = {"model__vocab_size": 2300, "layers": 2, "lr": 0.05, "validation__seq_len": 13, "validation__enable": True}
CASES = [{"tp": 2, "shard": 2}, {"pp": 2, "cp": 2, "tied": True}, {"tied": True}]


def config_of(**case):
    config = tiny(**SIZES | {"validation__dataset": "synthetic", "validation__steps": 1} | case)
    return config.model_copy(update={"validation": config.validation.model_copy(update={"prompts": PROMPTS})})


def trained(world, config):
    job = build_job(config, world)
    for _ in range(2):
        job.step(job.feed.next())
    return job


def continued(world, config):
    job = trained(world, config)
    texts = job.prompts.continuations(job.validation.scorer)
    return texts, job.step(job.feed.next()).loss.item()


def by_hand(world, config):
    job, texts = trained(world, config), []
    vocab = job.tokenizer.vocab_size
    for row, prompt in enumerate(job.prompts.tokens):
        ids, generator = list(prompt), keyed_generator(config.debug.seed, "prompt", row)
        for _ in range(13 - max(map(len, job.prompts.tokens))):
            logits = job.model.stages[0](torch.tensor([ids]))[0, -1, :vocab].detach().double().numpy()
            ids.append(int(np.argmax(logits / 0.7 + generator.gumbel(size=vocab))))
        texts.append(job.tokenizer.decode(ids[len(prompt) :]))
    return texts, job.step(job.feed.next()).loss.item()


@functools.cache
def expected(tied):
    return run_ranks(1, "cpu", by_hand, config_of(tied=tied))[0]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_rank_samples_the_plain_models_text_and_training_goes_on_unchanged(case):
    texts, loss = expected(case.get("tied", False))
    assert all(texts)
    for found, next_loss in run_ranks(ranks_of(case), "cpu", continued, config_of(**case)):
        assert found == texts
        assert next_loss == pytest.approx(loss, rel=1e-4)


def test_each_validation_prints_a_sample(tmp_path):
    settings = SIZES | {"validation__dataset": "synthetic", "validation__steps": 1, "validation__freq": 2, "steps": 3}
    log = finish(tmp_path / "short", **settings, validation__prompts="The")
    assert [line.split("->")[0] for line in log.splitlines() if line.startswith("sample")] == [
        "sample step:  2  'The' ",
        "sample step:  3  'The' ",
    ]
    assert "raise validation.seq_len" in refusal(tmp_path / "long", **settings, validation__prompts="word " * 13)
