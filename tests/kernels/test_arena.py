import random
import resource

import psutil
import torch

from torchtitan.kernels.arena import use_arena
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.device import keep_freed_memory


def churn(world):
    """Returns whether it is in use, whether any tensor was overwritten, and the growth in MiB for one that fits."""
    earlier = torch.ones(2**18)
    installed, rng, held, intact = use_arena(), random.Random(0), {}, True
    del earlier
    for mark in range(600):
        if len(held) > 40:
            key = rng.choice(list(held))
            intact &= bool((held.pop(key) == key).all())
        held[mark] = torch.full([rng.randrange(1, 2**18)], mark, dtype=torch.int32)
        intact &= held[mark].data_ptr() % 64 == 0
    total = sum(tensor.nbytes for tensor in held.values())
    held.clear()
    before = psutil.Process().memory_info().data
    torch.empty(total, dtype=torch.uint8)
    return installed, intact, (psutil.Process().memory_info().data - before) // 2**20


def test_tensors_never_overlap_and_their_gaps_join():
    assert run_ranks(1, "cpu", churn) == [(True, True, 0)]


def kept_under_a_limit(world):
    """Returns the MiB of address space that a freed tensor of 256 MiB still takes."""
    resource.setrlimit(resource.RLIMIT_AS, (2**40, resource.RLIM_INFINITY))
    keep_freed_memory()
    before = psutil.Process().memory_info().vms
    torch.empty(2**28, dtype=torch.uint8)
    return (psutil.Process().memory_info().vms - before) // 2**20


def test_nothing_is_kept_under_a_limit_on_the_address_space():
    assert run_ranks(1, "cpu", kept_under_a_limit)[0] < 128
