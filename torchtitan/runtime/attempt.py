"""A rank's side of an attempt: the record through which it talks to its launcher, and which start of the job it is."""

import contextlib
import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, get_args

import psutil

from torchtitan.errors import InputError, NonRetryableError, RunError
from torchtitan.runtime.environment import LAUNCH_ID, LAUNCHER
from torchtitan.runtime.processes import kill_tree
from torchtitan.storage.files import write_atomically

Field = Literal["progress", "first step done", "cannot save", "input error", "non-retryable error", "error"]
_FIELDS = get_args(Field)
_FIELD_BYTES = 4 * 4096
# An error of an earlier kind explains those of the later kinds.
_ERRORS: dict[Field, type[RunError]] = {
    "input error": InputError,
    "non-retryable error": NonRetryableError,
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


_FROZEN_GRACE_SECONDS = 15  # the watchdog, which can say more, goes first


def tell_launcher(field: Field, text: str = "yes") -> None:
    if folder := os.environ.get(LAUNCHER):
        with contextlib.suppress(OSError):
            AttemptRecord(Path(folder)).write(field, text)


def report_to_launcher(error: RunError) -> bool:
    """Hands an error to the launcher, if ours started this rank. Returns False if the caller has to print it."""
    if folder := os.environ.get(LAUNCHER):
        with contextlib.suppress(OSError):
            AttemptRecord(Path(folder)).write_error(error)
            return True
    return False


def mark_first_step_done() -> None:
    """From then on, our launcher allows a frozen process only the shorter timeout."""
    tell_launcher("first step done")


class LaunchId(NamedTuple):
    """Which start of which job a rank belongs to."""

    id: str  # the same in every attempt of one launch
    attempt: int  # the restarts of that launch so far
    slurm_job: str = ""
    requeues: int = 0

    def replaces(self, earlier: "LaunchId") -> bool:
        """Whether this is a restart or a requeue of `earlier`, whose ranks can therefore do nothing more."""
        if self.id == earlier.id:
            return self.attempt >= earlier.attempt
        return self.slurm_job == earlier.slurm_job != "" and self.requeues > earlier.requeues


def current_launch() -> LaunchId:
    """Call it on rank 0, since the launchers of other nodes may have other ids."""
    if not (name := os.environ.get(LAUNCH_ID)):
        launcher = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())
        name = f"{socket.gethostname()}-{launcher.pid}-{launcher.create_time():.0f}"
    slurm_job = os.environ.get("SLURM_JOB_ID", "")
    return LaunchId(name, _count("TORCHELASTIC_RESTART_COUNT"), slurm_job, _count("SLURM_RESTART_COUNT"))


def restart_count() -> int:
    """How often a launcher and Slurm have started this job again."""
    return _count("TORCHELASTIC_RESTART_COUNT") + _count("SLURM_RESTART_COUNT")


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def end_frozen(
    record: AttemptRecord, timeout: int, start_timeout: int, rank_of: Callable[[int], int | None] = lambda _: None
) -> None:
    """For a stopped rank with no other rank on its node to end it, and for a rank's stopped writer or worker.

    `rank_of` knows the ranks that were forked, whose environment the system does not show.
    """
    stopped: Counter[int] = Counter()
    while True:
        time.sleep(1)
        limit = _FROZEN_GRACE_SECONDS + (timeout if record.read("first step done") else max(timeout, start_timeout))
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                stopped[process.pid] = stopped[process.pid] + 1 if process.status() == psutil.STATUS_STOPPED else 0
                if stopped[process.pid] > limit:
                    is_rank = process.ppid() == os.getpid() or rank_of(process.pid) is not None
                    which = "process" if is_rank else "its helper, process"
                    known = (rank_of(process.pid), rank_of(process.ppid()), process.environ().get("RANK"))
                    rank = next((rank for rank in known if rank is not None), "none")
                    where = f"on node {socket.gethostname()} ({which} {process.pid})"
                    report_to_launcher(RunError(f"rank {rank} stopped responding {where}."))
                    kill_tree(process.pid)


T = TypeVar("T")
CACHE_FOLDER = "TORCHTITAN_REMEMBERED"  # only the launcher of a job that recovers sets it


def cached_across_attempts(name: Callable[[], str], compute: Callable[[], T]) -> T:
    """The result must come back from JSON as it was, and `name` must hold all that it depends on."""
    if CACHE_FOLDER not in os.environ:
        return compute()
    file = Path(os.environ[CACHE_FOLDER], name())
    with contextlib.suppress(FileNotFoundError):
        return json.loads(file.read_text())
    result = compute()
    with contextlib.suppress(OSError):  # if the folder is full, the next attempt computes it again
        write_atomically(file, json.dumps(result).encode(), concurrent=True)
    return result
