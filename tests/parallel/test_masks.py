"""Packed documents on each layout and back end, against one process with the reference kernels."""

import dataclasses

import pytest
import torch

from tests.helpers import case_id, ranks_of, tiny
from tests.parity import Table, against_one_process, tiered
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


MASKED = {"data__document_masking": True, "layers": 2, "steps": 2}
CASES = [
    MASKED | case
    for case in (
        {},
        {"model__attention": "sdpa", "recompute": "selective", "selective": "op"},
        {"tp": 2, "split_attention": "1"},
        {"pp": 2},
        {"cp": 2, "model__attention": "sdpa", "recompute": "selective", "selective": "op"},
        {"cp": 2, "rotate": "alltoall", "reference": True},
        {"cp": 3},
        {"cp": 3, "rotate": "alltoall", "local": 4},
        {"cp": 3, "balancer": "none", "model__attention": "sdpa"},
        {"cp": 3, "rotate": "alltoall", "balancer": "none"},
        {"cp": 2, "tp": 2},
        {"cp": 2, "pp": 2, "rotate": "alltoall"},
    )
]
TABLE = Table(CASES, trace_packed)


@pytest.mark.parametrize(
    "case", tiered(CASES, lambda case: case == MASKED or ranks_of(case) == case.get("cp") == 2), ids=case_id
)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def test_the_comparison_would_notice_a_missing_mask():
    unmasked = tiny(**MASKED | {"data__document_masking": False})
    assert not against_one_process(unmasked, TABLE.results(MASKED), trace_packed).ok
