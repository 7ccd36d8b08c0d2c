"""Writes logs so that a failure costs a warning and never the run, and copies rank 0's log to `log.txt`."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchtitan.errors import InputError, RunError
from torchtitan.log import logger
from torchtitan.redaction import without_secrets

_COLOUR = re.compile(r"\033\[\d+m")

# These say that the path is wrong, not that the storage is full or in trouble.
_WRONG_PATH = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,
)
MAX_BACKLOG_BYTES = 2**26


class BestEffortOutput:
    """Guards the writes to one kind of log. The first failure is a warning, and later ones are silent."""

    def __init__(self, name: str, faults: type[Exception] = OSError) -> None:
        self._name, self._faults, self._warned = name, faults, False

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except self._faults as error:
            self.failed(error)

    @contextlib.contextmanager
    def opening(self, refusal: str) -> Iterator[None]:
        """Guards a write at start-up, when a wrong path is still refused. `refusal` names the path's key."""
        try:
            yield
        except OSError as error:
            if error.errno in _WRONG_PATH:
                raise InputError(f"{refusal}: {error.strerror}.") from None
            self.failed(error)

    def failed(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
            logger.warning(f"warning: cannot write {self._name}: {reason.rstrip('.')}. Training goes on.")


class AppendOnlyFile:
    """A file that grows by whole records. Those that find no room wait in memory, and go with a later one."""

    def __init__(self, path: Path, output: BestEffortOutput) -> None:
        self._path, self._output = path, output
        self._backlog = bytearray()
        self._partial_at: int | None = None  # where a half-written record begins, until it has been removed

    def append(self, record: bytes) -> None:
        if len(self._backlog) + len(record) > MAX_BACKLOG_BYTES:
            self.flush()
            if self._backlog:
                return
        self._backlog += record
        self.flush()

    def flush(self) -> None:
        if not self._backlog:
            return
        with self._output.writing():
            self._remove_partial_record()
            try:
                with self._open() as file:  # a network file system may report its failure only on closing
                    self._partial_at = file.tell()
                    file.write(self._backlog)
            except OSError:
                with contextlib.suppress(OSError):
                    self._remove_partial_record()
                raise
            self._partial_at = None
            self._backlog = bytearray()

    def _open(self) -> BinaryIO:
        try:
            return self._path.open("ab")
        except FileNotFoundError:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return self._path.open("ab")

    def _remove_partial_record(self) -> None:
        if self._partial_at is not None and self._path.is_file() and self._path.stat().st_size > self._partial_at:
            os.truncate(self._path, self._partial_at)
        self._partial_at = None


class LogFile(logging.Handler):
    """Copies the log to a file. Lines wait in memory until `write_to`, since a refused launch writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._process, self._waiting = os.getpid(), bytearray()
        self._file: AppendOnlyFile | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process:  # a forked worker would write the waiting lines a second time
            line = without_secrets(_COLOUR.sub("", self.format(record)))
            self._waiting += f"{line}\n".encode(errors="backslashreplace")
            self._write()

    def write_to(self, file: AppendOnlyFile | None) -> None:
        self.acquire()
        try:
            self._file = file
            self._write()
        finally:
            self.release()

    def _write(self) -> None:
        if self._file:
            lines, self._waiting = bytes(self._waiting), bytearray()
            self._file.append(lines)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Collects every line, whatever `LOG_RANK` says, and the error that ends the job."""
        level, levels = logger.level, {handler: handler.level for handler in logger.handlers}
        for handler in levels:
            handler.setLevel(max(handler.level, logger.getEffectiveLevel()))
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(self)
        try:
            yield
        except Exception as error:
            trace = None if isinstance(error, RunError) else (type(error), error, error.__traceback__)
            self.handle(logging.makeLogRecord({"msg": f"error: {error}", "exc_info": trace}))
            raise
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            for handler, own in levels.items():
                handler.setLevel(own)
            self._write()


def is_console(path: Path) -> bool:
    """Whether the user has redirected standard output to that file."""
    try:
        return os.path.samestat(os.fstat(1), path.stat())
    except OSError:
        return False
