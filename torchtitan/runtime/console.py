"""Standard output and error. They show no secret, and a job outlives a closed pipe, a lost terminal and a full disk."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from torchtitan.redaction import without_known_secrets, without_secrets

_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET)


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write. It lies beneath the buffers, so none keeps text to fail on at exit."""

    warned = False

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = self.isatty()

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError as error:
            if (
                error.errno in _READER_IS_GONE or self._is_terminal
            ):  # libraries and children write to the descriptor too
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.fileno())
            if not self.warned and self.fileno() == 1:
                self.warned = True
                with contextlib.suppress(OSError):
                    os.write(2, f"warning: cannot write the log: {error.strerror}. Training goes on.\n".encode())
            return len(data)


class _Filtered:
    """A stream that cleans all text, also that of libraries and of the interpreter's tracebacks."""

    def __init__(self, stream: TextIO, clean: Callable[[str], str]) -> None:
        self.unfiltered, self._clean = stream, clean

    def write(self, text: str) -> int:
        self.unfiltered.write(self._clean(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterator[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def _unfiltered(stream: Any) -> Any:
    return stream.unfiltered if isinstance(stream, _Filtered) else stream


def hide_secrets() -> None:
    """Removes secrets from standard output and error, for the rest of the process."""
    if sys.stdout is not None:
        sys.stdout = _Filtered(_unfiltered(sys.stdout), without_known_secrets)
    if sys.stderr is not None:
        sys.stderr = _Filtered(_unfiltered(sys.stderr), without_secrets)


@contextlib.contextmanager
def unredacted_streams() -> Iterator[None]:
    """Exposes the streams beneath the filter. A library that taps them as it is imported then gets only clean text."""
    with contextlib.redirect_stdout(_unfiltered(sys.stdout)), contextlib.redirect_stderr(_unfiltered(sys.stderr)):
        yield


def _lossy(stream: Any, original: Any) -> TextIO:
    if stream is None:  # the process was started with it closed
        return open(os.devnull, "w")
    if stream is not original:  # a notebook's, or a test's
        return stream
    with contextlib.suppress(OSError):
        stream.flush()
    raw = _LossyFile(stream.fileno())
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True)


def ignore_stdout_errors() -> None:
    """Drops output that cannot be written, from now on. A command whose output is its result must not call it."""
    sys.stdout = _lossy(_unfiltered(sys.stdout), sys.__stdout__)
    sys.stderr = _lossy(_unfiltered(sys.stderr), sys.__stderr__)
    hide_secrets()


@contextlib.contextmanager
def stdout_errors_ignored() -> Iterator[None]:
    """Does what `ignore_stdout_errors` does for one block, such as a job inside somebody else's program."""
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        ignore_stdout_errors()
        yield
