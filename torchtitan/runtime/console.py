"""Standard output and error of a training job, which outlives a closed pipe, a lost terminal and a full disk."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_FOR_GOOD = (errno.EPIPE, errno.ECONNRESET)


class _Forgiving(io.FileIO):
    """Drops what it cannot write. Beneath the buffers, so that none is left with text to fail on at exit."""

    warned = False

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = self.isatty()

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError as error:
            if error.errno in _FOR_GOOD or self._is_terminal:  # libraries and children write to the descriptor too
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())
            if not self.warned and self.fileno() == 1:
                self.warned = True
                with contextlib.suppress(OSError):
                    os.write(2, f"warning: cannot write the log: {error.strerror}. Training goes on.\n".encode())
            return len(data)


def _forgiving(stream: Any, original: Any) -> TextIO:
    if stream is None:  # the process was started with it closed
        return open(os.devnull, "w")
    if stream is not original:  # a notebook's, or a test's
        return stream
    with contextlib.suppress(OSError):
        stream.flush()
    raw = _Forgiving(stream.fileno())
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True)


def forgive_console() -> None:
    """For the rest of the process. Not for a command whose output is its result."""
    sys.stdout, sys.stderr = _forgiving(sys.stdout, sys.__stdout__), _forgiving(sys.stderr, sys.__stderr__)


@contextlib.contextmanager
def console_forgiven() -> Iterator[None]:
    """For a job inside somebody else's program."""
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        forgive_console()
        yield
