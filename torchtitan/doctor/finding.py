"""One line of `torchtitan doctor`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "failed"]  # a note is a lack that this job does not mind


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None
