import contextlib
from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import case_id, tiny
from tests.parity import each
from torchtitan.launch.ranks import run_ranks
from torchtitan.planning.dry_run.compat import group_of, named_arguments
from torchtitan.training.job import build_job

VALIDATED = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
CASES = [
    {"pp": 4, "tied": True},
    {"pp": 2, "shard": 2, "schedule": "Interleaved1F1B"},
    {"replicate": 2, "cp": 2, "rotate": "alltoall"},
    {"shard": 2, "tp": 2},
]


class Uses(TorchDispatchMode):
    """The communicators that NCCL would need: a group's, or for a transfer outside a batch, a pair's own."""

    def __init__(self):
        super().__init__()
        self.seen, self.batched = set(), False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        named = named_arguments(operator, args, kwargs or {})
        if "c10d" in operator.namespace and {"process_group", "group_name"} & named.keys():
            group, peer = group_of(named), named.get("dst", named.get("src"))
            if group.size() > 1:
                self.seen.add((group.group_name, peer, peer is not None and self.batched))
        return operator(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self):
        def batch(transfers, original=dist.batch_isend_irecv):
            with mock.patch.object(self, "batched", True):
                return original(transfers)

        with self, mock.patch.object(dist, "batch_isend_irecv", batch):
            yield self.seen


def at_start_up_and_later(world, config):
    with Uses().watching() as at_start_up:
        job = build_job(config, world)
    with Uses().watching() as later:
        job.step(job.feed.next())
        job.validation.run()
    return at_start_up, later


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(4, "cpu", each, at_start_up_and_later, [tiny(**case, **VALIDATED) for case in CASES])


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_no_group_or_pair_of_ranks_is_first_used_after_start_up(by_rank, case):
    for at_start_up, later in (results[CASES.index(case)] for results in by_rank):
        assert later and later <= at_start_up
