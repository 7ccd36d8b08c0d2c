"""Forks ranks from a server that has imported PyTorch once, which is seconds faster than starting each anew.

The server has only imported: unlike its caller, it has no threads and no CUDA context that a fork would break.
"""

import contextlib
import math
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from torchtitan import progress
from torchtitan.config.schema import CommConfig
from torchtitan.errors import InputError, RunError
from torchtitan.runtime import network
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.processes import die_with_parent

T = TypeVar("T")
PRELOAD = ["torch._dynamo", "torch.distributed.pipelining", "torchtitan.training.job"]
_CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork, so there a rank starts anew
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
_LONGEST_SOCKET_FOLDER = 70  # bytes, since a socket's whole path may have 107


def start_fork_server(preload: Sequence[str]) -> None:
    """Starts the server, unless it is running, and does not wait for it to import the modules in `preload`."""
    if not _CAN_FORK:
        return
    _CONTEXT.set_forkserver_preload(list(preload))
    before, warnings = tempfile.tempdir, list(sys.warnoptions)
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER:
        tempfile.tempdir = "/tmp"
    # The resource tracker removes a killed rank's semaphores, as it should, and would call them leaked.
    sys.warnoptions.append("ignore::UserWarning:multiprocessing.resource_tracker")
    try:
        multiprocessing.forkserver.ensure_running()
    except OSError as error:
        raise InputError(f"Cannot make a socket in {tempfile.gettempdir()}: {error}. Set another TMPDIR.") from None
    finally:
        tempfile.tempdir, sys.warnoptions[:] = before, warnings


def wait_for_fork_server() -> None:
    """Returns once the server has done its imports."""
    process = _CONTEXT.Process()
    try:
        process.start()
    except (EOFError, ConnectionError):
        raise RunError("The process from which the ranks are forked has died while it imported PyTorch.") from None
    process.join()


class RankProcesses:
    """The ranks of one attempt on this node. Only the main thread may fork, wait or kill."""

    def __init__(self) -> None:
        self._processes: dict[int, Any] = {}
        self.statuses: dict[int, int] = {}  # of the ranks that `wait` has seen end; a signal's number is negative

    def __len__(self) -> int:
        return len(self._processes)

    def fork(self, rank: int, variables: Mapping[str, str], entry: Callable[..., None], *arguments: Any) -> None:
        """Starts a process that adds `variables` to its environment and calls `entry(*arguments)`."""
        process = _CONTEXT.Process(target=_rank_main, args=(variables, entry, arguments))
        process.start()
        self._processes[rank] = process

    @property
    def pids(self) -> dict[int, int]:
        """The process id of each rank that has not been seen to end."""
        return {rank: each.pid for rank, each in self._processes.copy().items() if rank not in self.statuses}

    @property
    def have_ended(self) -> bool:
        return len(self.statuses) == len(self._processes)

    def wait(self, seconds: float) -> None:
        """Waits at most that long for one more rank to end, and updates `statuses`."""
        wait([self._processes[rank].sentinel for rank in self.pids], seconds)
        self.statuses = {rank: each.exitcode for rank, each in self._processes.items() if each.exitcode is not None}

    def wait_for_all(self, seconds: float = math.inf) -> None:
        """Waits until every rank has ended, but at most that long."""
        deadline = time.monotonic() + seconds
        while not self.have_ended and (left := deadline - time.monotonic()) > 0:
            self.wait(min(left, 1.0))

    def send(self, number: int) -> None:
        for pid in self.pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self, timeout: float | None = None) -> bool:
        """Kills the ranks and the process groups that they lead. Returns False if a rank is stuck in the kernel."""
        self.wait(0)
        self.send(signal.SIGKILL)
        for process in self._processes.values():  # a rank that has died may have left its helpers
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes.values():
            process.join(timeout)
        self.wait(0)
        return self.have_ended


def _rank_main(variables: Mapping[str, str], entry: Callable[..., None], arguments: Sequence[Any]) -> None:
    die_with_parent()
    threading.Thread(target=_end_with_caller, daemon=True).start()
    progress.unshare()
    os.environ.update(variables)
    entry(*arguments)


def _end_with_caller() -> None:
    """The parent that the system knows is the fork server, which may stay for as long as any rank does."""
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(RunError.status)


def run_ranks(
    ranks: int, device: str, work: Callable[..., T], *arguments: Any, comm: CommConfig | None = None
) -> list[T]:
    """Runs `work(world, *arguments)` on that many local ranks, and returns their results in order.

    Nothing is restarted: if one rank fails, all are stopped and its error is raised here.
    """
    start_fork_server(PRELOAD)
    # The store is in this process, so that it outlives any rank. It is not a FileStore, whose readers spin for ever
    # once a write has been cut short, as by a full disk.
    store = network.serve_store(network.listen(network.LOOPBACK, 0)) if ranks > 1 else None
    port = store.port if store else None
    with contextlib.ExitStack() as stack:
        processes = RankProcesses()
        stack.callback(processes.kill)
        receivers: dict[Any, int] = {}
        for rank in range(ranks):
            environment = {**os.environ, **RankInfo(rank, ranks, local_rank=rank, local_ranks=ranks).to_environment()}
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            receivers[stack.enter_context(receiver)] = rank
            with sender:
                processes.fork(
                    rank, {}, _work, environment, port, device, comm or CommConfig(), sender, work, arguments
                )
        return _collect(receivers)


def _collect(receivers: dict[Any, int]) -> list[Any]:
    results = {}
    while receivers:
        receiver: Any = wait(list(receivers))[0]
        rank = receivers.pop(receiver)
        try:
            results[rank] = receiver.recv()
        except EOFError:
            raise RunError(f"Rank {rank} died.") from None
        if isinstance(results[rank], RunError):
            raise results[rank]
    return [results[rank] for rank in sorted(results)]


def _work(
    environment: Mapping[str, str],
    port: int | None,
    device: str,
    comm: CommConfig,
    sender: Connection,
    work: Callable[..., Any],
    arguments: Sequence[Any],
) -> None:
    from torchtitan.runtime.world import join_world

    os.environ.clear()  # the server still has the variables that its caller had at the first call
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
