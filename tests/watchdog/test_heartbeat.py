"""What the watchdog sees of a thread that waits."""

import contextlib
import operator
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from torchtitan.runtime import network
from torchtitan.runtime.gloo_group import GlooGroup
from torchtitan.watchdog.compat import traced_waits
from torchtitan.watchdog.heartbeat import is_in_collective


@pytest.fixture
def pair():
    """Two members of one gloo group, both in this process."""
    store = dist.HashStore()
    with network.using_interface(network.loopback_settings()), ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: GlooGroup(store, range(2), rank, timedelta(seconds=60)), range(2)))


@contextlib.contextmanager
def blocked(work, release):
    """Runs `work` on a thread, and gives all threads' frames and that thread's own once it stands still."""
    thread = threading.Thread(target=work, daemon=True)
    with traced_waits():
        thread.start()
        try:
            places = []
            while len(places) < 10 or len(set(places[-10:])) > 1:
                time.sleep(0.02)
                frames = sys._current_frames()
                places.append((frames[thread.ident].f_code, frames[thread.ident].f_lasti))
            yield frames[thread.ident], frames.values()
        finally:
            release()
            thread.join()


def test_a_wait_for_a_transfer_is_seen_however_it_is_written(pair):
    work = pair[0]._gloo.recv([torch.empty(1)], 1, 0)
    with blocked(
        lambda: operator.methodcaller("wait")(work), lambda: pair[1]._gloo.send([torch.ones(1)], 0, 0).wait()
    ) as frames:
        assert is_in_collective(*frames)
    work = pair[0]._gloo.send([torch.ones(1)], 1, 0)  # the method works as before once the block is left
    assert pair[1]._gloo.recv([torch.empty(1)], 0, 0).wait() and work.wait()


def test_another_call_named_wait_is_no_collective():
    lock = threading.Lock()
    lock.acquire()
    other = SimpleNamespace(wait=lock.acquire)
    with blocked(lambda: other.wait(), lock.release) as frames:
        assert not is_in_collective(*frames)


def test_a_wait_for_a_thread_counts_only_if_that_one_waits_on_the_channel(pair):
    event = threading.Event()
    with blocked(event.wait, event.set) as (frame, alone):
        assert not is_in_collective(frame, alone)
        with blocked(lambda: pair[0].receive(1), lambda: pair[1].send("vote", 0)) as (_, with_channel):
            assert is_in_collective(frame, with_channel)
