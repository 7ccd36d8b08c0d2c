"""Traces a job whose batches hold packed documents."""

import dataclasses

import torch

from torchtitan.parallel.context import SequenceShard
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace_job


class Packed:
    """The job's own batches, with documents of every kind: of one token, across shares, and a whole sequence."""

    def __init__(self, job):
        config, self._feed = job.recipe.config, job.feed
        rows, length = config.training.global_batch_size, config.training.seq_len
        chance = torch.linspace(0, 0.6, rows)[:, None] ** 2
        opens = torch.rand(rows, length, generator=torch.Generator().manual_seed(0)) < chance
        positions = torch.arange(length) - (torch.arange(length) * opens).cummax(1).values
        mine = positions.chunk(job.meshes.dp.size())[job.meshes.dp.get_local_rank()]
        share = SequenceShard.of(job.meshes.cp, config.parallelism).positions(length)
        self._positions = mine[:, share].to(job.world.device).split(job.recipe.batch.local_batch_size)

    def next(self):
        batch = self._feed.next()
        passes = [part._replace(positions=own) for part, own in zip(batch.local_batches, self._positions, strict=True)]
        return batch._replace(local_batches=passes)


def trace_packed(world, config):
    job = build_job(config, world)
    return trace_job(dataclasses.replace(job, feed=Packed(job)))
