import os

import pytest
import torch

from torchtitan.errors import InputError
from torchtitan.runtime.device import SHARE_GPUS, choose_device
from torchtitan.runtime.environment import RankInfo


def chosen(gpus, ranks, share):
    """Each rank's GPU, and the host that it names to NCCL."""
    found = []
    for rank in range(ranks):
        with pytest.MonkeyPatch.context() as patch:
            place = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": ranks,
                SHARE_GPUS: share,
            }
            patch.setattr(os, "environ", {name: str(value) for name, value in place.items()})
            patch.setattr(torch.cuda, "device_count", lambda: gpus)
            patch.setattr(torch.cuda, "set_device", lambda _: None)
            found.append((choose_device("cuda", RankInfo.from_environment()).index, os.environ.get("NCCL_HOSTID")))
    return found


def test_ranks_that_share_a_gpu_pose_as_different_hosts():
    gpus, hosts = zip(*chosen(2, 4, share=1), strict=True)
    assert gpus == (0, 1, 0, 1) and len(set(hosts) - {None}) == 4


def test_ranks_with_a_gpu_each_keep_their_fast_links():
    assert chosen(2, 2, share=1) == [(0, None), (1, None)]


@pytest.mark.parametrize(("gpus", "share"), [(1, 0), (1, ""), (0, 1)])
def test_too_few_gpus_are_refused(gpus, share):
    with pytest.raises(InputError, match="needs a GPU for each"):
        chosen(gpus, 2, share)
