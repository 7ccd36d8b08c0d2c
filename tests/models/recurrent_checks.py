"""What holds for every model with a recurrent mixer. A job is a table of changes to the tiny one."""

import shutil

import numpy as np
import torch

from tests.helpers import curve, tiny
from tests.jobs import assert_identical, finish, tensors_at
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.evaluation.tasks.packing import Continuation
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.job import build_job


def _likelihoods(world, config, items):
    job = build_job(config, world)
    for weight in job.model.weights.values():
        weight.data.mul_(6 if weight.ndim > 1 else 1)
    if world.size > 1:
        return Likelihoods.distribute(items, job.recipe, 36, job.meshes, world).score(job.validation.scorer)[0]
    scores = []
    for tokens, scored in items:
        ids = torch.from_numpy(tokens)
        logits = job.model.stages[0](ids[None, :-1])[0, -scored:]
        scores.append(logits.log_softmax(-1).gather(1, ids[-scored:, None]).sum().item())
    return scores


def assert_continuations_score_as_each_alone(job):
    items = [Continuation(np.array([*range(length), *[end] * 3]), 3) for length in (2, 19) for end in (50, 60, 70)]
    (expected,) = run_ranks(1, "cpu", _likelihoods, tiny(**job), items)
    for found in run_ranks(2, "cpu", _likelihoods, tiny(**job, cp=2), items):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def assert_resumes_bit_for_bit(dump, job, folder):
    """`dump` has the job's four steps."""
    shutil.copytree(dump / "checkpoint" / "step-2", folder / "checkpoint" / "step-2")
    finish(folder, **job)
    assert curve(folder) == curve(dump)[2:]
    assert_identical(tensors_at(folder, 4), tensors_at(dump, 4))
