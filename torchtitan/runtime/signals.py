"""A request to stop, sent to any rank, becomes one decision of all."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from torchtitan.runtime.log import logger

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
INTERRUPTED = 128 + signal.SIGINT
PRESSES_TO_QUIT = 3  # a scheduler's one signal may arrive twice: directly, and from the launcher


def heeded_stop_signals() -> list[signal.Signals]:
    """Under `nohup`, a hang-up stays ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (ignored and number == signal.SIGHUP)]


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process that is started inside keeps them blocked, in every thread that it ever has."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class StopRequest:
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
        before = {number: signal.signal(number, self._note) for number in heeded_stop_signals()}
        # Python runs a handler only between the main thread's instructions, and so not while it is stuck.
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        wakeup = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._answer, args=(receiver,), name="signals", daemon=True).start()
        try:
            yield self
        finally:
            signal.set_wakeup_fd(wakeup)
            sender.close()
            # A job that is already stopping should not die of a repeated signal on its way out.
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self.received else handler)

    def _answer(self, receiver: socket.socket) -> None:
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
