"""Several ranks on one GPU. That only slows a job, but it lets a single GPU check a layout."""

import os

import torch

from torchtitan.runtime.place import Place

SWITCH = "TORCHTITAN_SHARE_GPUS"


def has_gpus_for(ranks: int) -> bool:
    shared = os.environ.get(SWITCH, "") not in ("", "0")
    return torch.cuda.device_count() >= (1 if shared else ranks)


def claim_gpu(place: Place) -> int:
    """This rank's GPU. It must be called before NCCL starts."""
    gpus = torch.cuda.device_count()
    if place.local_ranks <= gpus:
        return place.local_rank
    # NCCL refuses two ranks of one node on the same GPU. Posing as nodes of their own, they talk over sockets.
    os.environ["NCCL_HOSTID"] = f"torchtitan-rank-{place.rank}"
    os.environ.setdefault("NCCL_NET", "Socket")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    return place.local_rank % gpus
