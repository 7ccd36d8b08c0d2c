"""The job's log: standard output of the ranks that `LOG_RANK` lists."""

import logging
import os
import sys
from typing import TextIO

from torchtitan.errors import InputError, shown
from torchtitan.redaction import without_secrets

logger = logging.getLogger("torchtitan")


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Cleans a record. As a filter of the logger itself, it gives every handler the clean line."""
    record.msg, record.args = without_secrets(record.getMessage()), None
    if record.exc_info:
        record.exc_text = without_secrets(logging.Formatter().formatException(record.exc_info))
    return True


logger.addFilter(_hide_secrets)


def logging_ranks() -> set[int]:
    listed = os.environ.get("LOG_RANK") or "0"
    words = [word.strip() for word in listed.split(",")]
    if not all(word.isdecimal() for word in words):
        raise InputError(f"LOG_RANK = {shown(listed)} should be ranks separated by commas, such as 0,1.")
    return set(map(int, words))


def start_logging(rank: int, stream: TextIO | None = None) -> None:
    ranks = logging_ranks()
    handler = logging.StreamHandler(stream or sys.stdout)
    prefix = f"[rank {rank}] " if ranks != {0} or rank else ""
    handler.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if rank in ranks else logging.ERROR)
