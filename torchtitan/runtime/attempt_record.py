"""What the ranks of one attempt tell their node's launcher, through one file in its folder."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from torchtitan.errors import InputError, LastingError, RunError

Field = Literal["progress", "first step done", "cannot save", "input error", "non-retryable error", "error"]
_FIELDS = get_args(Field)
_FIELD_BYTES = 4 * 4096
# An error of an earlier kind explains those of the later kinds.
_ERRORS: dict[Field, type[RunError]] = {
    "input error": InputError,
    "non-retryable error": LastingError,
    "error": RunError,
}


@dataclass(frozen=True)
class AttemptRecord:
    """Its room is taken before the ranks start, so that they can still report an error when the disk is full."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "attempt"

    def clear(self) -> None:
        self._write_at(0, bytes(len(_FIELDS) * _FIELD_BYTES))

    def write(self, field: Field, text: str = "yes") -> None:
        """Writes in place and in one call, so that a kill leaves this text or the one before."""
        content = text.encode(errors="backslashreplace")[: _FIELD_BYTES - 1] + b"\0"
        self._write_at(_FIELDS.index(field) * _FIELD_BYTES, content)

    def read(self, field: Field) -> str:
        """Returns an empty string if no rank has written the field."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(_FIELDS.index(field) * _FIELD_BYTES)
            return file.read(_FIELD_BYTES).partition(b"\0")[0].decode(errors="ignore")
        return ""

    def write_error(self, error: RunError) -> None:
        """The first error of a kind is the cause, so it is kept."""
        field = next(field for field, kind in _ERRORS.items() if isinstance(error, kind))
        if not self.read(field):
            self.write(field, str(error))

    def error(self) -> RunError | None:
        return next((kind(text) for field, kind in _ERRORS.items() if (text := self.read(field))), None)

    def _write_at(self, offset: int, content: bytes) -> None:
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(content)
