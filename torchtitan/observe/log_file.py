"""Copies what rank 0 logs to `log.txt`."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchtitan.errors import RunError
from torchtitan.observe.outputs import RecordFile
from torchtitan.redaction import without_secrets
from torchtitan.runtime.log import logger

_COLOUR = re.compile(r"\033\[\d+m")


class LogFile(logging.Handler):
    """Keeps the lines in memory until `write_to` is called, since a launch that trains nothing writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._process, self._waiting = os.getpid(), bytearray()
        self._file: RecordFile | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process:  # a forked worker would write the waiting lines a second time
            line = without_secrets(_COLOUR.sub("", self.format(record)))
            self._waiting += f"{line}\n".encode(errors="backslashreplace")
            self._write()

    def write_to(self, file: RecordFile | None) -> None:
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
        """The file gets every line, whatever `LOG_RANK` says, and the error that ends the job."""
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
