"""Gathers the state that a job has loaded, before its first step."""

import numpy as np
import torch

from tests.helpers import ranks_of, tiny
from tests.jobs import SAVING
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import average_shards, optimizer_shards, weight_shards
from torchtitan.training.start import find_start


def _loaded_parts(world, config):
    job, _ = resume_job(config, find_start(config, world), world)
    weights = weight_shards(job, job.model.weights)
    parts = weights | optimizer_shards(job, job.model.weights) | average_shards(job, weights)
    return {name: (part.shape, part.box, part.values.numpy()) for name, part in parts.items()}


def loaded_state(dump, **case):
    """All the state that the job's first step would see, with every rank's part checked against its replicas."""
    tensors = {}
    for own in run_ranks(ranks_of(case), "cpu", _loaded_parts, tiny(**SAVING | case, dump=dump)):
        for name, (shape, box, values) in own.items():
            place = tensors.setdefault(name, torch.full(shape, torch.nan))[tuple(slice(a.start, a.stop) for a in box)]
            assert place.isnan().all() or np.array_equal(place, values)
            place.copy_(torch.from_numpy(values))
    return tensors
