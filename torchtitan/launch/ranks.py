"""Runs a function on several local ranks that share one import of PyTorch: seconds faster than torchrun."""

import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from torchtitan import progress
from torchtitan.config.schema import CommConfig
from torchtitan.errors import RunError
from torchtitan.runtime import network

T = TypeVar("T")
_PRELOAD = ["torch._dynamo", "torch.distributed.pipelining", "torchtitan.training.job"]


def run_ranks(
    ranks: int, device: str, work: Callable[..., T], *arguments: Any, comm: CommConfig | None = None
) -> list[T]:
    """Each rank's `work(world, *arguments)`. If one fails, all are stopped and its error is raised here."""
    # The server has only imported: unlike this process, it has no threads or CUDA context that a fork would break.
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(_PRELOAD)
    # The store is in this process, so that it outlives any rank. It is not a FileStore, whose readers spin for ever
    # once a write has been cut short, as by a full disk.
    store = network.serve_store(network.listen(network.LOOPBACK, 0)) if ranks > 1 else None
    with contextlib.ExitStack() as stack:
        waiting: dict[Any, int] = {}
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            environment = {**os.environ, **{name: str(value) for name, value in place.items()}}
            receiver, sender = context.Pipe(duplex=False)
            setting = environment, store.port if store else None, device, comm or CommConfig()
            process = context.Process(target=_rank, args=(*setting, sender, work, arguments))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            stack.callback(receiver.close)
            sender.close()
            waiting[receiver] = rank
        return _collect(waiting)


def _collect(waiting: dict[Any, int]) -> list[Any]:
    results = {}
    while waiting:
        receiver: Any = wait(list(waiting))[0]
        rank = waiting.pop(receiver)
        try:
            results[rank] = receiver.recv()
        except EOFError:
            raise RunError(f"Rank {rank} died.") from None
        if isinstance(results[rank], RunError):
            raise results[rank]
    return [results[rank] for rank in sorted(results)]


def _end_with_caller() -> None:
    """The parent that the system knows is the fork server, which stays for as long as any rank does."""
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(RunError.status)


def _rank(
    environment: dict[str, str],
    port: int | None,
    device: str,
    comm: CommConfig,
    sender: Connection,
    work: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    from torchtitan.runtime.processes import die_with_parent
    from torchtitan.runtime.world import join_world

    die_with_parent()
    progress.unshare()
    threading.Thread(target=_end_with_caller, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    try:
        store = network.connect_store(network.LOOPBACK, port, comm.init_timeout_seconds) if port else None
        with join_world(device, comm, store) as world:
            result = work(world, *arguments)
    except RunError as error:
        result = error
    except Exception:
        result = RunError(f"Rank {environment['RANK']} failed:\n{traceback.format_exc()}")
    sender.send(result)
