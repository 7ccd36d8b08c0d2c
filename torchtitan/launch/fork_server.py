"""This node's ranks of one attempt. They are forked from a process that has done the imports once."""

import contextlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from torchtitan import progress
from torchtitan.errors import InputError
from torchtitan.runtime.processes import die_with_parent, handled_stop_signals

_FLAGS = "TORCHTITAN_FLAGS"


@dataclass(frozen=True)
class Program:
    """What each rank runs."""

    entry: Callable[[Any], None]
    warm_up: str  # a module whose import does what all ranks would otherwise do again. It must not start CUDA.

    def start_warming(self, flags: Sequence[str]) -> None:
        os.environ[_FLAGS] = json.dumps(flags)
        multiprocessing.set_forkserver_preload([self.warm_up])
        # That helper removes a killed rank's semaphores, as it should, and would call them leaked.
        sys.warnoptions.append("ignore::UserWarning:multiprocessing.resource_tracker")
        try:
            multiprocessing.forkserver.ensure_running()
        except OSError as error:
            raise InputError(f"Cannot make a socket in {tempfile.gettempdir()}: {error}. Set another TMPDIR.") from None

    def wait_until_warm(self) -> None:
        process = multiprocessing.get_context("forkserver").Process()
        process.start()
        process.join()


def become_template() -> list[str]:
    """For the module that warms up. Returns the job's flags."""
    die_with_parent()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else a library that asks for a GPU spoils CUDA for every fork
    for number in handled_stop_signals():  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN if number != signal.SIGHUP else lambda *_: None)
    return json.loads(os.environ[_FLAGS])


def _rank(entry: Callable[[Any], None], variables: Mapping[str, str], argument: Any) -> None:
    os.setsid()  # as under torchrun, a terminal's Ctrl-C comes only through the launcher
    die_with_parent()
    for number in handled_stop_signals():
        signal.signal(number, signal.SIG_DFL)
    progress.unshare()
    os.environ.update(variables)
    entry(argument)


class Ranks:
    def __init__(self, program: Program, variables: Mapping[int, Mapping[str, str]], argument: Any) -> None:
        """`variables` are each rank's, by its number. A spare node has none."""
        self._processes: dict[int, Any] = {}
        for rank, own in variables.items():
            process = multiprocessing.get_context("forkserver").Process(
                target=_rank, args=(program.entry, own, argument)
            )
            process.start()
            self._processes[rank] = process

    def __len__(self) -> int:
        return len(self._processes)

    def rank_of(self, pid: int) -> int | None:
        return next((rank for rank, process in self._processes.items() if process.pid == pid), None)

    def wait(self, seconds: float) -> dict[int, int]:
        """For a rank to end. Returns the statuses of all that have."""
        running = [process.sentinel for process in self._processes.values() if process.exitcode is None]
        wait(running, seconds)
        return {rank: process.exitcode for rank, process in self._processes.items() if process.exitcode is not None}

    def send(self, number: int) -> None:
        for process in self._processes.values():
            if process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def kill(self, timeout: float) -> bool:
        """With their helpers, even those of a rank that has died. False if one is stuck in the kernel."""
        self.send(signal.SIGKILL)
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes.values():
            process.join(timeout)
        return all(process.exitcode is not None for process in self._processes.values())
