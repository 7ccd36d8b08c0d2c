"""Reads paths as people type them, and text as editors and spreadsheets save it."""

import codecs
import io
import os
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError, RunError
from torchtitan.faults import is_passing

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# By which of its first bytes are zero. Such a file is valid UTF-8 too, and would be misread in silence.
_UNMARKED: dict[tuple[bool, ...], str] = {
    (True, False, True, False): "utf-16-le",
    (False, True, False, True): "utf-16-be",
}


def user_path(location: str | Path) -> Path:
    """As `Path.expanduser`, but a `~name` that is no user's is an ordinary name, as in the shell."""
    return Path(os.path.expanduser(location))


def user_cache() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torchtitan"


def decoded(stream: Any) -> io.TextIOWrapper:
    """UTF-8, unless the first bytes say otherwise. Every kind of line end reads as a newline."""
    buffered = io.BufferedReader(stream, 2**16)
    head = buffered.peek(4)[:4]
    unmarked = _UNMARKED.get(tuple(map(bool, head)), "utf-8-sig")
    return io.TextIOWrapper(
        buffered, next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), unmarked)
    )


def read_small_text(path: str | Path, what: str, limit: int) -> str:
    """The whole of a file of at most `limit` bytes. `what` names it in errors."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(limit + 1)
        if len(content) > limit:
            raise InputError(f"{what} {path} is larger than the limit of {limit:,} bytes.")
        return decoded(io.BytesIO(content)).read()
    except OSError as error:
        kind = RunError if is_passing(error) else InputError
        raise kind(f"Cannot read {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{what} {path} is not text at byte {error.start}. Save it as UTF-8.") from None
