"""Reports a failed read or write: with status 1 if a restart may mend it, and otherwise with status 2."""

import contextlib
import os
from collections.abc import Iterator

from torchtitan.errors import InputError, RunError
from torchtitan.faults import is_passing


def gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def failure(cause: BaseException, message: str) -> RunError:
    return RunError(message) if is_passing(cause) else InputError(message)


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def unreadable(path: object, error: Exception) -> RunError:
    return failure(error, f"Cannot read {path}: {getattr(error, 'strerror', None) or gist(error)}.")


@contextlib.contextmanager
def unless_passing(path: object) -> Iterator[None]:
    """Skips the rest of a block that finds no such file. A file system that has stalled is not taken for empty."""
    try:
        yield
    except (OSError, ValueError) as error:
        if is_passing(error):
            raise unreadable(path, error) from None


def exists(path: str) -> bool:
    with unless_passing(path):
        os.stat(path)
        return True
    return False
