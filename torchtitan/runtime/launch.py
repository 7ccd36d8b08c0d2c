"""What launchers and their ranks know of each other's processes."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from torchtitan.errors import RunError
from torchtitan.runtime.attempt_record import AttemptRecord, Field

LAUNCHER = "TORCHTITAN_LAUNCHER"  # set for the ranks: the folder with the record of their attempt
LAUNCH_ID = "TORCHTITAN_LAUNCH_ID"
_PR_SET_PDEATHSIG = 1
_FROZEN_GRACE_SECONDS = 15  # the watchdog, which can say more, goes first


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


def tell_launcher(field: Field, text: str = "yes") -> None:
    if folder := os.environ.get(LAUNCHER):
        with contextlib.suppress(OSError):
            AttemptRecord(Path(folder)).write(field, text)


def leave_message(error: RunError) -> bool:
    """Hands an error to the launcher, if ours started this rank. Returns False if the caller has to print it."""
    if folder := os.environ.get(LAUNCHER):
        with contextlib.suppress(OSError):
            AttemptRecord(Path(folder)).write_error(error)
            return True
    return False


def leave_word_of_first_step() -> None:
    """From then on, our launcher allows a frozen process only the shorter timeout."""
    tell_launcher("first step done")


class Launch(NamedTuple):
    """Which start of which job a rank belongs to."""

    id: str  # the same in every attempt of one launch
    attempt: int  # the restarts of that launch so far
    slurm_job: str = ""
    requeues: int = 0

    def replaces(self, earlier: "Launch") -> bool:
        """Whether this is a restart or a requeue of `earlier`, whose ranks can therefore do nothing more."""
        if self.id == earlier.id:
            return self.attempt >= earlier.attempt
        return self.slurm_job == earlier.slurm_job != "" and self.requeues > earlier.requeues


def current_launch() -> Launch:
    """Call it on rank 0, since the launchers of other nodes may have other ids."""
    if not (name := os.environ.get(LAUNCH_ID)):
        launcher = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())
        name = f"{socket.gethostname()}-{launcher.pid}-{launcher.create_time():.0f}"
    slurm_job = os.environ.get("SLURM_JOB_ID", "")
    return Launch(name, _count("TORCHELASTIC_RESTART_COUNT"), slurm_job, _count("SLURM_RESTART_COUNT"))


def restart_count() -> int:
    """How often a launcher and Slurm have started this job again."""
    return _count("TORCHELASTIC_RESTART_COUNT") + _count("SLURM_RESTART_COUNT")


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def end_frozen(
    record: AttemptRecord, timeout: int, start_timeout: int, rank_of: Callable[[int], int | None] = lambda _: None
) -> None:
    """For a stopped rank with no other rank on its node to end it, and for a rank's stopped writer or worker.

    `rank_of` knows the ranks that were forked, whose environment the system does not show.
    """
    stopped: Counter[int] = Counter()
    while True:
        time.sleep(1)
        limit = _FROZEN_GRACE_SECONDS + (timeout if record.read("first step done") else max(timeout, start_timeout))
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
