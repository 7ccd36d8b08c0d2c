"""A rank's side of an attempt: the record through which it talks to its launcher, and which start of the job it is."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

import psutil
from pydantic import BaseModel, ValidationError

from torchtitan.errors import InputError, NonRetryableError, RunError, StartAgain
from torchtitan.runtime.environment import CACHE_FOLDER, LAUNCH_ID, LAUNCHER, RESTART_COUNT
from torchtitan.storage.files import write_atomically
from torchtitan.storage.lease import LaunchId

T = TypeVar("T")
Field = Literal[
    "progress",  # a `LastProgress`
    "first step done",
    "cannot save",
    "overrides",  # settings with which the job should start again
    "regroup",  # the launcher writes this one: the ranks are to take a snapshot after their step, and exit
    "corruption",  # a `Corruption`
    "input error",
    "non-retryable error",
    "error",
]
_FIELDS = get_args(Field)
_FIELD_BYTES = 4 * 4096
_MOST_SUSPECTS = 1024  # so many fit a field
# An error of an earlier kind explains those of the later kinds.
_ERRORS: dict[Field, type[RunError]] = {
    "input error": InputError,
    "non-retryable error": NonRetryableError,
    "error": RunError,
}


class LastProgress(BaseModel):
    """The last that is known of an attempt's training."""

    step: int  # the one that was under way
    at: float  # the time of day
    seconds: dict[str, float]  # the job's wall time until then, by what it was spent on


class Corruption(BaseModel):
    """What an audit that has failed tells the launcher."""

    cause: str
    ranks: list[int]
    decided: bool  # all of those ranks are wrong; otherwise at least one is
    passed: int  # the last step that an audit has vouched for
    relaunch: str  # says what a new launch would resume from
    kernel_digests: dict[str, int] = {}  # what the test of the matmuls gave before the fault, by the kind of rank


@dataclass(frozen=True)
class AttemptRecord:
    """The one file through which a node's ranks and their launcher talk. Each field has a fixed place in it.

    Its room is taken before the ranks start, so that they can still report an error when the disk is full.
    """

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
        """Keeps the first error of each kind, since that is the cause of the others."""
        field = next(field for field, kind in _ERRORS.items() if isinstance(error, kind))
        if not self.read(field):
            self.write(field, str(error))

    def error(self) -> RunError | None:
        return next((kind(text) for field, kind in _ERRORS.items() if (text := self.read(field))), None)

    def write_progress(self, step: int, seconds: dict[str, float]) -> None:
        self.write("progress", LastProgress(step=step, at=time.time(), seconds=seconds).model_dump_json())

    def progress(self) -> LastProgress | None:
        """Returns None if no step has begun."""
        try:
            return LastProgress.model_validate_json(self.read("progress"))
        except ValidationError:
            return None

    def corruption(self) -> Corruption | None:
        try:
            return Corruption.model_validate_json(self.read("corruption"))
        except ValidationError:
            return None

    def overrides(self) -> dict[str, str | bool]:
        return json.loads(self.read("overrides") or "{}")

    def _write_at(self, offset: int, content: bytes) -> None:
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(content)


def _write_to_record(write: Callable[[AttemptRecord], None]) -> bool:
    """Returns False if our launcher did not start this rank, or if the write has failed."""
    if folder := os.environ.get(LAUNCHER):
        with contextlib.suppress(OSError):
            write(AttemptRecord(Path(folder)))
            return True
    return False


def report_to_launcher(error: RunError) -> bool:
    """Hands an error to the launcher, if ours started this rank. Returns False if the caller has to print it."""
    return _write_to_record(lambda record: record.write_error(error))


def mark_progress(step: int, seconds: dict[str, float]) -> None:
    _write_to_record(lambda record: record.write_progress(step, seconds))


def mark_first_step_done() -> None:
    """Tells our launcher to allow a frozen process only the shorter timeout from now on."""
    _write_to_record(lambda record: record.write("first step done"))


def mark_save_failed() -> None:
    _write_to_record(lambda record: record.write("cannot save"))


def mark_corruption(found: Corruption) -> None:
    text = found.model_copy(update={"ranks": found.ranks[:_MOST_SUSPECTS]}).model_dump_json()
    _write_to_record(lambda record: record.write("corruption", text))


def request_overrides(error: StartAgain) -> None:
    """Asks our launcher to start the job again with the error's changes, once this rank has exited."""
    _write_to_record(lambda record: record.write("overrides", json.dumps(error.changes)))


def fatal_status(error: BaseException | None) -> int:
    """Returns the status with which this error ends the job, or 0 if a restart may help."""
    return error.status if isinstance(error, InputError | NonRetryableError) else 0


def fatal_error(status: int, message: str) -> RunError:
    """Makes an error whose `fatal_status` is `status`."""
    return InputError(message) if status == InputError.status else NonRetryableError(message)


def current_launch() -> LaunchId:
    """Call it on rank 0, since the launchers of other nodes may have other ids."""
    if not (name := os.environ.get(LAUNCH_ID)):
        launcher = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())
        name = f"{socket.gethostname()}-{launcher.pid}-{launcher.create_time():.0f}"
    slurm_job = os.environ.get("SLURM_JOB_ID", "")
    return LaunchId(name, _count(RESTART_COUNT), slurm_job, _count("SLURM_RESTART_COUNT"))


def restart_count() -> int:
    """Returns how often a launcher and Slurm have started this job again."""
    return _count(RESTART_COUNT) + _count("SLURM_RESTART_COUNT")


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def cached_across_attempts(name: Callable[[], str], compute: Callable[[], T]) -> T:
    """Computes a result once for all the attempts on this node, if its launcher has a folder for that.

    The result must come back from JSON as it was, and `name` must hold all that it depends on.
    """
    if CACHE_FOLDER not in os.environ:
        return compute()
    file = Path(os.environ[CACHE_FOLDER], name())
    with contextlib.suppress(FileNotFoundError):
        return json.loads(file.read_text())
    result = compute()
    with contextlib.suppress(OSError):  # if the folder is full, the next attempt computes it again
        write_atomically(file, json.dumps(result).encode(), concurrent=True)
    return result
