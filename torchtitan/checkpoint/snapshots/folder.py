"""One launcher's folder in memory: the snapshots on its node, and what it and its ranks tell each other."""

import collections
import contextlib
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from torchtitan.errors import InputError, RunError
from torchtitan.runtime.attempt_record import AttemptRecord
from torchtitan.runtime.machine import host_memory
from torchtitan.storage.errors import reported_as
from torchtitan.storage.locations import user_path
from torchtitan.storage.locks import LockHeldError, lock_file

_PREFIX = "torchtitan-snapshots-"
_CLAIMED = "claimed"
FILE = re.compile(r"step-(\d+)\.attempt-([0-9a-f]+)\.rank-(\d+)-of-(\d+)\.snapshot", re.ASCII)

Address = tuple[str, int]  # the host and port at which a node serves its snapshots


class Snapshot(NamedTuple):
    """Files count as one snapshot only if their names agree in all of these."""

    step: int
    attempt: str
    ranks: int

    def file(self, rank: int) -> str:
        return f"step-{self.step}.attempt-{self.attempt}.rank-{rank}-of-{self.ranks}.snapshot"


class CompleteSnapshot(NamedTuple):
    """Names a snapshot of which every file is on some node."""

    snapshot: Snapshot
    holders: list[Address]  # by the rank that wrote the file


@dataclass(frozen=True)
class NodeFolder:
    path: Path

    @property
    def key(self) -> Path:
        """This file holds the job's secret, which a rank must know to read this node's snapshots."""
        return self.path / "key"

    @property
    def record(self) -> AttemptRecord:
        return AttemptRecord(self.path)

    @property
    def cache(self) -> Path:
        """This folder keeps what one attempt has worked out, and the next would work out again."""
        return self.path / "cache"

    def snapshots(self) -> dict[Snapshot, list[int]]:
        """Lists the snapshots on this node, each with the ranks whose files are here."""
        found = collections.defaultdict(list)
        for name in os.listdir(self.path):
            if match := FILE.fullmatch(name):
                found[Snapshot(int(match[1]), match[2], int(match[4]))].append(int(match[3]))
        return found

    def remove(self, snapshot: Snapshot) -> None:
        for rank in self.snapshots().get(snapshot, ()):
            (self.path / snapshot.file(rank)).unlink(missing_ok=True)

    def keep_only(self, *kept: Snapshot | None) -> None:
        for snapshot in self.snapshots().keys() - set(kept):
            self.remove(snapshot)

    def remove_after(self, step: int) -> None:
        self.keep_only(*(snapshot for snapshot in self.snapshots() if snapshot.step <= step))

    def tidy(self) -> None:
        """Removes the last attempt's record and unfinished files. Call it between attempts."""
        kept = self.key, self.cache, self.record.path, self.path / _CLAIMED
        for file in self.path.iterdir():
            if not (FILE.fullmatch(file.name) or file in kept):
                file.unlink()
        with self.needing_room("the record of an attempt"):
            self.record.clear()

    def needing_room(self, what: str) -> contextlib.AbstractContextManager[None]:
        failure = f"Cannot write {what} to {self.path.parent} on node {socket.gethostname()}"
        advice = "Free some space there, or set another fault_tolerance.snapshot_folder."
        return reported_as(RunError, failure, advice, catching=OSError)


@contextlib.contextmanager
def node_folder(location: str | None, needed: int) -> Iterator[NodeFolder]:
    """Makes a folder that only this user can open, with room for `needed` bytes."""
    memory = Path("/dev/shm")
    default = memory if memory.is_dir() else Path(tempfile.gettempdir())
    root = user_path(location) if location else default
    with contextlib.ExitStack() as stack:
        with reported_as(InputError, f"Cannot write to fault_tolerance.snapshot_folder, {root}", catching=OSError):
            root.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(root)
            _check_room(root, needed)
            path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root)).absolute()
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            stack.enter_context(_locked(path))
            (path / _CLAIMED).touch()  # until now, another launcher must not try the lock
            NodeFolder(path).cache.mkdir()
            NodeFolder(path).record.clear()
        yield NodeFolder(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """The system drops the lock when its process dies. A process id would say nothing in another container."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield lock_file(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, LockHeldError):
            if (folder / _CLAIMED).stat().st_uid == os.getuid():
                with _locked(folder) as has_locks:
                    if has_locks:  # or else nothing shows whether its launcher still runs
                        shutil.rmtree(folder)


def _check_room(root: Path, needed: int) -> None:
    free, available = shutil.disk_usage(root).free, min(psutil.virtual_memory().available, host_memory())
    if needed > min(free, available):
        lack = (
            f"{root} has {in_mib(free)} free. Enlarge it (docker run --shm-size), set fault_tolerance.snapshot_folder,"
            if free < available
            else f"it has {in_mib(available)} available. Use more nodes,"
        )
        raise InputError(
            f"Snapshots need {in_mib(needed)} of host memory on this node, but {lack} or turn fault tolerance off."
        )


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
