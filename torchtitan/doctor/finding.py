"""One line of `torchtitan doctor`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "failed"]  # a note is a shortcoming that does not affect this job


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None
