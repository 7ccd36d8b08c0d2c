"""Reads text as editors and spreadsheets save it."""

import io
import json
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as

_NUL = "a NUL character"


def decoded(stream: Any) -> io.TextIOWrapper:
    """Decodes UTF-8, unless the first bytes say otherwise. Any line end reads as a newline, and a NUL is an error."""
    buffered = _WithoutNuls(stream, 2**16)
    head = buffered.peek(4)
    encoding = json.detect_encoding(head)
    if encoding.endswith(("-le", "-be")):
        # With no byte-order mark, the zero in a character such as U+4E00 suggests the wrong order.
        text = head.decode(encoding, "ignore")
        if not (text.isascii() or " " in text or "\n" in text):
            encoding = "utf-8"
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    buffered.nul = bytes(4 if "32" in encoding else 2 if "16" in encoding else 1)
    return io.TextIOWrapper(buffered, encoding)


class _WithoutNuls(io.BufferedReader):
    """UTF-16 and binary files can be valid UTF-8 too, and only their zeros give them away."""

    nul = b"\0"

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        at = data.find(self.nul)
        while at >= 0:
            if (self.tell() - len(data) + at) % len(self.nul) == 0:
                raise UnicodeDecodeError("utf-8", data, at, at + 1, _NUL)
            at = data.find(self.nul, at + 1)
        return data


def remedy_for(error: UnicodeDecodeError) -> str:
    if error.reason == _NUL:
        return "It has a NUL there, as UTF-16 with no byte-order mark does. Save it as UTF-8, with no NULs."
    return "Save it as UTF-8."


def read_small_text(path: str | Path, what: str, limit: int, fallback: str | None = None) -> str:
    """Reads the whole of a file of at most `limit` bytes. `what` names it in errors.

    `fallback` is the encoding of a text that is not Unicode, for a caller that can bear a wrong letter.
    """
    try:
        with reported_as(InputError, f"Cannot read {what} {path}", catching=OSError), open(path, "rb") as stream:
            content = stream.read(limit + 1)
        if len(content) > limit:
            raise InputError(f"{what} {path} is larger than the limit of {limit:,} bytes.")
        return decoded(io.BytesIO(content)).read()
    except UnicodeDecodeError as error:
        if fallback and b"\0" not in content:
            return io.TextIOWrapper(io.BytesIO(content), fallback, errors="backslashreplace").read()
        raise InputError(f"{what} {path} is not text at byte {error.start}. {remedy_for(error)}") from None
