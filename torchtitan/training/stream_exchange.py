"""Connects the ranks for a stream's tokens, which any rank may read and any may train on."""

from datetime import timedelta

import torch.distributed as dist

from torchtitan.data.stream.loader import Peers
from torchtitan.runtime.channel import GlooGroup
from torchtitan.runtime.exchange import Exchange
from torchtitan.runtime.world import World


def connect_peers(world: World, data_parallel_rank: int, timeout: timedelta) -> Peers:
    """All ranks call it together. `timeout` bounds the wait for the connections."""
    shares = world.gather(data_parallel_rank)
    replicas: list[list[int]] = [[] for _ in range(max(shares) + 1)]
    for rank, share in enumerate(shares):
        replicas[share].append(rank)
    store = dist.PrefixStore(f"exchange-{world.store.add(f'exchanges/{world.rank}', 1)}", world.store)
    return Peers(Exchange(world.rank, world.size, lambda line: GlooGroup(store, line, world.rank, timeout)), replicas)
