"""What agreeing with the other ranks costs rank 0, which leads the most groups. `benchmarks.scale` prints it."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from benchmarks.fake_ranks import fake_world
from torchtitan.config.loading import load_config
from torchtitan.layout.degrees import Layout
from torchtitan.runtime.channel import Channel, groups_of
from torchtitan.runtime.compat import clone_store
from torchtitan.runtime.gloo_group import GlooGroup
from torchtitan.runtime.mesh import Meshes
from torchtitan.training.run import train
from torchtitan.training.step import TrainStep

_TIMEOUT = timedelta(seconds=120)
_CHANNELS = ("control", "checkpoint")
_STEPS = 12
_JOB = """--model.dim 32 --model.n_heads 2 --model.n_layers 1 --model.vocab_size 64 --training.dataset synthetic
--training.seq_len 8 --training.local_batch_size 1 --parallelism.data_parallel_shard_degree 1 --metrics.log_freq 1
--checkpoint.enable false"""


class PerStep(NamedTuple):
    collectives: float
    waited_for: float  # those that the training thread itself runs


def sockets(ranks: int) -> int:
    """Counts rank 0's sockets: real channels and store connections, whose other ends a second process holds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    peers = context.Process(target=_be_the_peers, args=(ranks, theirs), daemon=True)
    peers.start()
    store = dist.TCPStore("127.0.0.1", ours.recv(), timeout=_TIMEOUT)

    def channel(name: str) -> Channel:
        return Channel(0, ranks, lambda members: GlooGroup(dist.PrefixStore(name, store), members, 0, _TIMEOUT))

    held = [clone_store(store), *map(channel, _CHANNELS)]
    count = len(psutil.Process().net_connections("tcp"))
    del held
    peers.kill()
    return count


def _be_the_peers(ranks: int, pipe: Connection) -> None:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(server.port)
    seats = [(name, members, rank) for name in _CHANNELS for members in groups_of(0, ranks) for rank in members[1:]]

    def sit(name: str, members: range, rank: int) -> GlooGroup:
        return GlooGroup(dist.PrefixStore(name, clone_store(server)), members, rank, _TIMEOUT)

    with ThreadPoolExecutor(len(seats)) as threads:
        held = [threads.submit(sit, *seat) for seat in seats]
    pipe.recv()
    del held


def per_step(ranks: int) -> PerStep:
    """Measures the real loop with a report at every step, between the second step and the last."""
    marks, waited = [], [0]
    with fake_world(0, ranks, torch.device("cpu")) as world, tempfile.TemporaryDirectory() as folder:
        take_step = TrainStep.__call__

        def step(*arguments: Any) -> Any:
            result = take_step(*arguments)
            marks.append((len(made), waited[0]))
            return result

        def counted(collective: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                made.append(collective)
                waited[0] += threading.current_thread() is threading.main_thread()
                return collective(*arguments)

            return call

        made: list[object] = []
        for name in ("all_reduce", "gather", "broadcast", "scatter"):
            setattr(world.control, name, counted(getattr(world.control, name)))
        flags = [*_JOB.split(), f"--parallelism.data_parallel_replicate_degree={ranks}", f"--job.dump_folder={folder}"]
        with mock.patch.object(TrainStep, "__call__", step):
            train(world, load_config([*flags, f"--training.steps={_STEPS}"], ranks))
    return PerStep(*((last - second) / (_STEPS - 2) for second, last in zip(marks[1], marks[-1], strict=True)))


def mesh_seconds(ranks: int) -> float:
    """Times the making of the meshes and their groups, before any is connected."""
    with fake_world(0, ranks, torch.device("cpu")):
        start = time.process_time()
        Meshes(Layout(dp_shard=ranks // 8, tp=8), "cpu")
        return time.process_time() - start
