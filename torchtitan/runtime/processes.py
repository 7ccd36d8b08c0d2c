"""Ends processes, and turns a signal to any rank into a request to stop."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NoReturn

import psutil

from torchtitan.log import logger

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends, even if it is in a session of its own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def finalize_forked_process() -> None:
    """Joins threads, runs exit handlers and flushes open files, as Python does at its exit.

    A forked process ends by `os._exit`, which would lose what a plugin has left for that moment.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    buffered = {id(kind) for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)}
    for each in gc.get_objects():
        if id(type(each)) in buffered:  # `isinstance` would wake lazy objects, and not every class can be hashed
            with contextlib.suppress(OSError, ValueError):  # it may be closed
                each.flush()


STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
INTERRUPTED = 128 + signal.SIGINT
PRESSES_TO_QUIT = 3  # a scheduler's one signal may arrive twice: directly, and from the launcher


def handled_stop_signals() -> list[signal.Signals]:
    """Lists the signals that ask a job to stop. Under `nohup`, a hang-up stays ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (ignored and number == signal.SIGHUP)]


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals. A process that is started inside keeps them blocked, in every thread that it has."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class StopRequest:
    """Notes that this rank was asked to stop. The all-reduce after the step tells all the others."""

    def __init__(self, phase: Callable[[], str]) -> None:
        """`phase` names what the rank is doing, for a user who asks again."""
        self.received, self._phase = False, phase

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = True

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        before = {number: signal.signal(number, self._note) for number in handled_stop_signals()}
        # Python runs a handler only between the main thread's instructions, and so not while it is stuck.
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        wakeup = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._count_interrupts, args=(receiver,), name="signals", daemon=True).start()
        try:
            yield self
        finally:
            signal.set_wakeup_fd(wakeup)
            sender.close()
            # A job that is already stopping should not die of a repeated signal on its way out.
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self.received else handler)

    def _count_interrupts(self, receiver: socket.socket) -> None:
        presses = 0
        with receiver:
            while number := receiver.recv(1):
                if number[0] != signal.SIGINT:
                    continue
                self.received, presses = True, presses + 1
                if presses == PRESSES_TO_QUIT:
                    logger.warning("Quitting now. The job resumes from the last checkpoint that was finished.")
                    os._exit(INTERRUPTED)
                again = "twice more" if presses == 1 else "once more"
                logger.warning(
                    f"Stopping once the step and its save are done; this rank is in phase {self._phase()}. To quit "
                    f"without saving, press Ctrl-C {again}."
                )


def exec_rank(flags: Sequence[str]) -> NoReturn:
    """Replaces this process with a new rank, for a job that our launcher did not start.

    The process keeps its id, so torchrun sees no failure. Any thread may call it, even if the main one hangs.
    """
    sys.stdout.flush()
    for child in psutil.Process().children():
        kill_tree(child.pid)
    # C++ libraries open sockets and devices that an exec would leave open.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
    os.execv(sys.executable, [sys.executable, "-u", "-m", "torchtitan.train", *flags])
