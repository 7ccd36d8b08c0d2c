"""The tree, with each rank on a thread."""

import collections
import queue
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.runtime.channel import Channel, groups_of
from torchtitan.runtime.gloo_group import GlooGroup


class Queues:
    def __init__(self, queues, members, rank):
        self._queues, self._members, self._rank = queues, members, rank

    def send(self, value, member):
        self._queues[self._rank, self._members[member]].put(value)

    def receive(self, member):
        return self._queues[self._members[member], self._rank].get(timeout=60)


def exercise(size, connect):
    def work(rank):
        channel = Channel(rank, size, lambda members: connect(members, rank))
        return (
            channel.all_reduce(str(rank), " ".join),
            channel.all_gather(rank),
            channel.gather(-rank),
            channel.broadcast(b"x" * 10**5 * (rank == 0)),
            channel.scatter([] if rank else [n * n for n in range(size)]),
        ), channel

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(work, range(size)))
    everyone = list(range(size))
    for rank, (found, _) in enumerate(results):
        collected = [] if rank else [-n for n in everyone]
        assert found == (" ".join(map(str, everyone)), everyone, collected, b"x" * 10**5, rank * rank)
    return results


@pytest.mark.parametrize("size", [1, 2, 8, 9, 17, 64, 65, 75])
def test_every_collective_keeps_the_order_of_the_ranks(size):
    queues = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}
    exercise(size, lambda members, rank: Queues(queues, members, rank))


def test_over_gloo_the_sockets_do_not_grow_with_the_square_of_the_ranks():
    store, before, size = dist.HashStore(), len(psutil.Process().net_connections()), 20
    held = exercise(size, lambda members, rank: GlooGroup(store, members, rank, timedelta(seconds=60)))
    assert len(held) < len(psutil.Process().net_connections()) - before < 9 * size


@given(st.integers(1, 4096))
def test_the_groups_form_one_tree_of_few_neighbours(size):
    groups = [groups_of(rank, size) for rank in range(size)]
    members = collections.Counter(group for own in groups for group in own)
    assert all(len(group) == count for group, count in members.items())
    assert [sum(group.start != rank for group in own) for rank, own in enumerate(groups)] == [0] + [1] * (size - 1)
    assert max(sum(len(group) - 1 for group in own) for own in groups) <= 28
