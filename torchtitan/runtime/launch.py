"""Starts this node's ranks through torchrun, and passes their exit status on."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from torchtitan.errors import InputError, LastingError, RunError
from torchtitan.runtime.limits import check_room_for_store, raise_descriptor_limit
from torchtitan.runtime.place import thread_count
from torchtitan.runtime.signals import INTERRUPTED, heeded_stop_signals

# Set for the ranks: a folder in which one of them leaves the message for the launcher to print.
LAUNCHER = "TORCHTITAN_LAUNCHER"
_UNDER_WAY, _LASTING = "under-way", "lasting"
_PR_SET_PDEATHSIG = 1
_FROZEN_GRACE_SECONDS = 15  # the watchdog, which can say more, goes first


@dataclass(frozen=True)
class Nodes:
    ranks_each: int
    count: int = 1
    index: int = 0
    address: str | None = None  # host:port of node 0
    max_restarts: int = 0


def die_with_parent() -> None:
    """torchrun puts each rank in a session of its own, where it would outlive a killed launcher."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # it is gone, or is another user's
        return psutil.pid_exists(pid)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def leave_message(error: RunError) -> bool:
    """Hands an error to the launcher, if ours started this rank. The first error is the cause, so it is kept."""
    folder = os.environ.get(LAUNCHER)
    if folder and not (message := Path(folder, f"status-{error.status}")).exists():
        draft = Path(folder, f"draft-{os.getpid()}-{threading.get_ident()}")
        draft.write_text(str(error), errors="backslashreplace")
        draft.replace(message)
    if folder and isinstance(error, LastingError):
        Path(folder, _LASTING).touch()
    return bool(folder)


def left_error(folder: Path) -> RunError | None:
    """What the ranks have left."""
    for kind in (InputError, RunError):
        if (message := folder / f"status-{kind.status}").exists():
            return (LastingError if kind is RunError and (folder / _LASTING).exists() else kind)(message.read_text())
    return None


def leave_word_of_first_step() -> None:
    """From then on, our launcher allows a frozen process only the shorter timeout."""
    if folder := os.environ.get(LAUNCHER):
        Path(folder, _UNDER_WAY).touch()


def restart_count() -> int:
    """How often torchrun and Slurm have started this job again."""
    counts = (os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return sum(int(count) for count in counts if count.isdecimal())


def launch(nodes: Nodes, flags: Sequence[str], timeout: int, start_timeout: int = 0) -> None:
    """A process may be frozen for `timeout` seconds; through the first step for `start_timeout`, if that is longer."""
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import elastic_launch

    raise_descriptor_limit()
    if nodes.index == 0:
        check_room_for_store(nodes.count * nodes.ranks_each)
    if nodes.address:
        host, _, port = nodes.address.rpartition(":")
        meeting = [f"--node-rank={nodes.index}", f"--master-addr={host}", f"--master-port={port}"]
    else:
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    options = [f"--nnodes={nodes.count}", f"--nproc-per-node={nodes.ranks_each}", *meeting]
    # torchrun kills the ranks 30 s after a signal that it handles. These we forward, so a save takes what it needs.
    options += [f"--max-restarts={nodes.max_restarts}", "--signals-to-handle=SIGQUIT"]
    arguments = torchrun.parse_args([*options, "--module", "torchtitan.train"])
    arguments.training_script_args = list(flags)

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    os.environ["OMP_NUM_THREADS"] = str(thread_count(nodes.ranks_each))
    config, command, command_arguments = torchrun.config_from_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[LAUNCHER] = folder
        attempts = _Attempts(Path(folder), nodes.max_restarts)

        class BeforeEachStart(DefaultLogsSpecs):
            """torchrun restarts after any failure. This is the one public call that it makes before it does."""

            def reify(self, envs: dict[int, dict[str, str]]) -> Any:
                attempts.begin()
                return super().reify(envs)

        config.logs_specs = BeforeEachStart(log_dir=folder)
        for number in heeded_stop_signals():
            signal.signal(number, attempts.forward)
        threading.Thread(target=end_frozen, args=(Path(folder), timeout, start_timeout), daemon=True).start()
        try:
            elastic_launch(config, command)(*command_arguments)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if attempts.stop_signal == -failure.exitcode:  # it came during start-up
                raise SystemExit(128 - failure.exitcode) from None
            if failure.exitcode == INTERRUPTED:  # the user would not wait for the save
                raise SystemExit(INTERRUPTED) from None
            cause = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            raise attempts.error() or RunError(f"Rank {rank} ended with {cause}.") from None
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None
        except DistError as error:
            meeting_error = f"Cannot meet the other nodes at {nodes.address}: {str(error).splitlines()[0]}"
            raise attempts.error() or RunError(meeting_error) from None


class _Attempts:
    def __init__(self, folder: Path, max_restarts: int) -> None:
        self._folder, self._max_restarts = folder, max_restarts
        self._restarts = -1
        self.stop_signal: int | None = None

    def error(self) -> RunError | None:
        return left_error(self._folder)

    def begin(self) -> None:
        """Raises if the ranks should not start again."""
        self._restarts += 1
        if not self._restarts:
            return
        error = self.error()
        if isinstance(error, InputError) or (error and self.stop_signal):
            raise error
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)
        for name in (f"status-{RunError.status}", _UNDER_WAY):
            (self._folder / name).unlink(missing_ok=True)
        print(f"Restart {self._restarts} of {self._max_restarts}, after: {error or 'a rank failed.'}", flush=True)

    def forward(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = number
        ranks = psutil.Process().children()
        if not ranks:
            raise SystemExit(128 + number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)


def end_frozen(
    folder: Path, timeout: int, start_timeout: int, rank_of: Callable[[int], int | None] = lambda _: None
) -> None:
    """For a stopped rank with no other rank on its node to end it, and for a rank's stopped writer or worker.

    `rank_of` knows the ranks that were forked, whose environment the system does not show.
    """
    stopped: Counter[int] = Counter()
    while True:
        time.sleep(1)
        limit = _FROZEN_GRACE_SECONDS + (timeout if (folder / _UNDER_WAY).exists() else max(timeout, start_timeout))
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                stopped[process.pid] = stopped[process.pid] + 1 if process.status() == psutil.STATUS_STOPPED else 0
                if stopped[process.pid] > limit:
                    is_rank = process.ppid() == os.getpid() or rank_of(process.pid) is not None
                    which = "process" if is_rank else "its helper, process"
                    known = (rank_of(process.pid), rank_of(process.ppid()), process.environ().get("RANK"))
                    rank = next((rank for rank in known if rank is not None), "none")
                    where = f"on node {socket.gethostname()} ({which} {process.pid})"
                    leave_message(RunError(f"rank {rank} stopped responding {where}."))
                    kill_tree(process.pid)
