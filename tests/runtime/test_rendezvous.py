import contextlib
import os
import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.helpers import assert_refused, run, started
from torchtitan.errors import RunError
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.rendezvous import meet


def attempt(store, delays, timeout=30):
    """What each rank that comes reads of rank 0's message."""

    def join(rank):
        time.sleep(delays[rank])
        own = meet(store, RankInfo(rank, 3), timeout)
        if rank == 0:
            own.set("address", os.urandom(8).hex())
        return own.get("address")

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(join, delays))


@pytest.mark.parametrize("late", range(3))
@pytest.mark.parametrize("earlier", [{0: 0, 1: 0, 2: 0}, {0: 0, 1: 0}, {1: 0, 2: 0}], ids=str)
def test_a_restart_meets_anew_whatever_the_attempt_before_left(earlier, late):
    store, stale = dist.HashStore(), []
    with contextlib.suppress(RunError):
        stale = attempt(store, earlier, timeout=30 if len(earlier) == 3 else 0.1)
    addresses = attempt(store, {rank: 0.1 * (rank == late) for rank in range(3)})
    assert len(set(addresses)) == 1 and addresses[0] not in stale


def test_without_rank_0_it_is_named():
    with pytest.raises(RunError, match="rank 0 did not join"):
        attempt(dist.HashStore(), {1: 0, 2: 0}, timeout=0.1)


JOIN = """
from torchtitan.config.schema import CommConfig
from torchtitan.runtime.world import join_world
with join_world("cpu", CommConfig(init_timeout_seconds=60)) as world:
    print(world.all_gather(world.rank))
"""


@pytest.mark.slow
@pytest.mark.server
def test_nodes_that_have_counted_different_restarts_meet():
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started([sys.executable, "-c", JOIN], **shared, RANK=n, TORCHELASTIC_RESTART_COUNT=n))
            for n in "01"
        ]
        assert all("[0, 1]" in node.communicate(timeout=200)[0] for node in nodes)


LIMITED = """
import resource, sys
from torchtitan.runtime.machine import check_room_for_group
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 600))
check_room_for_group(512)
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], flush=True)
check_room_for_group(1024)
"""


@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 600, reason="the hard limit is lower still")
def test_the_descriptor_limit_is_raised_and_checked():
    result = run([sys.executable, "-c", LIMITED])
    assert result.stdout == "600\n" and "A rank of 1024 needs at least" in result.stderr, result.stderr


@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 600, reason="the hard limit is lower still")
def test_the_launcher_that_serves_the_store_needs_room_for_every_rank():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts = f"--ranks=8 --nodes=64 --node-rank=0 --rendezvous=127.0.0.1:{port} --training.global_batch_size=-1"
    limited = f'ulimit -Sn 64 && ulimit -Hn 600 && exec "$0" -m torchtitan train {hosts}'
    assert_refused(run(["bash", "-c", limited, sys.executable], timeout=100), "launcher of 512 ranks", "limit is 600")
