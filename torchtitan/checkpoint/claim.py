"""Keeps a second job out of a folder: by the system's lock, and by a lease, since a lock may be local or absent.

The lease is not `storage.locks.WriterLease`, which needs to create a file exclusively, as an object store cannot.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.runtime.attempt_record import LaunchId, current_launch
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, LocalFolder
from torchtitan.storage.locks import LockHeldError, lock_file, machine_id, renewing
from torchtitan.storage.rollback import Rollback

LOCK = ".checkpoint-lock"
RENEWAL_SECONDS = 5.0
LEASE_SECONDS = 30.0  # a holder on another machine that renews nothing for this long has died

ClaimCheck = Callable[[], None]  # raises if another job has taken the folder


class FolderLock(NamedTuple):
    """A folder has one lock file for each key of the configuration that may name it."""

    key: str
    file: str
    at_stake: str  # what a second job would replace


CHECKPOINTS, RECORD = FolderLock("checkpoint.folder", LOCK, "saves"), FolderLock("job.dump_folder", ".lock", "record")


class LockHolder(NamedTuple):
    launch: LaunchId
    host: str
    machine: str  # processes with the same value can see each other
    pid: int
    started: float  # seconds after boot, which tells the process from a later one with its id
    renewals: int = 0

    @classmethod
    def this_process(cls) -> "LockHolder":
        return cls(current_launch(), socket.gethostname(), machine_id(), os.getpid(), _start_of(psutil.Process()))

    @classmethod
    def parse(cls, content: bytes) -> "LockHolder | None":
        with contextlib.suppress(ValueError, TypeError, KeyError):
            fields = json.loads(content)
            return cls(**fields | {"launch": LaunchId(*fields["launch"])})
        return None

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    def is_process(self, other: "LockHolder") -> bool:
        return (self.machine, self.pid) == (other.machine, other.pid)

    def is_running(self) -> bool:
        """Whether the holder still runs, which only a process on the same machine can tell."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(_start_of(process) - self.started) < 2
        return False


def _start_of(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _in_use(folder: Folder, lock: FolderLock, holder: LockHolder | None) -> InputError:
    who = f" (process {holder.pid} on {holder.host})" if holder else ""
    return InputError(
        f"{lock.key}, {folder}, is in use by a running job{who}, whose {lock.at_stake} this one would replace. Stop "
        f"that job, or choose another {lock.key}."
    )


@contextlib.contextmanager
def claimed(folder: Folder) -> Iterator[ClaimCheck]:
    """Holds a checkpoint folder. One that cannot be written is refused."""
    with contextlib.ExitStack() as stack:
        with reported_as(InputError, f"Cannot write to checkpoint.folder, {folder}"):
            check = stack.enter_context(held(folder, CHECKPOINTS))
        yield check


@contextlib.contextmanager
def held(folder: Folder, lock: FolderLock, is_unchanged: Callable[[], bool] = lambda: False) -> Iterator[ClaimCheck]:
    """Holds the folder for this process, and leaves nothing of its own behind.

    A restart takes the folder over from the job's earlier rank 0, whose node may be frozen or cut off. If the job has
    left the folder unchanged in the end, a locked file that an earlier job left behind stays too.
    """
    us = LockHolder.this_process()
    check: ClaimCheck | None = None
    expired: LockHolder | None = None
    with contextlib.ExitStack() as stack:
        if isinstance(folder, LocalFolder):
            # With Lustre's `localflock` or NFS's `nolock`, a job on each node would get the lock.
            if (holder := _holder_of(folder, lock)) and holder.machine != us.machine:
                if _is_another_running_job(holder, folder, lock, us):
                    raise _in_use(folder, lock, holder)
                expired = holder
            new_folders = Rollback()
            new_folders.before_making(folder.path.absolute())
            stack.callback(new_folders.run)
            was_there = (path := folder.path / lock.file).exists()
            if file := _open_locked(folder, lock, us):
                stack.enter_context(_holding(file, path, us, stays=lambda: was_there and is_unchanged()))
                check = _nothing_to_check
        yield check or stack.enter_context(_leased(folder, lock, us, expired))


def _nothing_to_check() -> None:
    """The system keeps a lock until its process dies, however that happens, and drops it then."""


@contextlib.contextmanager
def _holding(file: IO[bytes], path: Path, us: LockHolder, stays: Callable[[], bool]) -> Iterator[None]:
    def rewrite(content: bytes) -> None:
        """Writes in place, since opening the file again would release the lock."""
        with contextlib.suppress(OSError):  # on a full disk the lock holds without its holder's name
            os.pwrite(file.fileno(), content, 0)
            file.truncate(len(content))

    def renew(renewals: int) -> None:
        rewrite(us._replace(renewals=renewals).encode())
        os.fsync(file.fileno())  # or NFS would keep it from the other nodes

    with file:
        file.seek(0)
        left_behind = file.read()
        try:
            rewrite(us.encode())
            with renewing(renew, RENEWAL_SECONDS):
                yield
        finally:
            with contextlib.suppress(OSError):
                if stays():
                    rewrite(left_behind)
                elif _is_at(file, path):
                    path.unlink()


def _open_locked(folder: LocalFolder, lock: FolderLock, us: LockHolder) -> IO[bytes] | None:
    """Returns the locked file, or None if the file system has no locks."""
    path = folder.path / lock.file
    while True:
        folder.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "r+b", buffering=0, opener=_creating))
            try:
                if not lock_file(file.fileno(), inherited=False):
                    return None
            except LockHeldError:
                holder = LockHolder.parse(file.read())
                if not (holder and us.launch.replaces(holder.launch)):
                    raise _in_use(folder, lock, holder) from None
                path.unlink(missing_ok=True)
                continue
            if _is_at(file, path):  # or else a job has just ended, and removed the file
                stack.pop_all()
                return file


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _is_at(file: IO[bytes], path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextlib.contextmanager
def _leased(folder: Folder, lock: FolderLock, us: LockHolder, expired: LockHolder | None) -> Iterator[ClaimCheck]:
    """Of two jobs that write the file at once, `check` stops the one that was first. `expired` is known to be dead."""

    def check() -> None:
        if (holder := _holder_of(folder, lock)) and not holder.is_process(us):
            raise _in_use(folder, lock, holder)

    def write(renewals: int) -> None:
        folder.put(lock.file, us._replace(renewals=renewals).encode())

    def renew(renewals: int) -> None:
        check()
        write(renewals)

    holder = _holder_of(folder, lock)
    if holder and holder != expired and _is_another_running_job(holder, folder, lock, us):
        raise _in_use(folder, lock, holder)
    write(0)
    try:
        with renewing(renew, RENEWAL_SECONDS):
            yield check
    finally:
        with contextlib.suppress(Exception):  # the lease then runs out
            check()
            folder.remove_files([lock.file])


def _holder_of(folder: Folder, lock: FolderLock) -> LockHolder | None:
    content = folder.get(lock.file)
    return None if content is None else LockHolder.parse(content)


def _is_another_running_job(holder: LockHolder, folder: Folder, lock: FolderLock, us: LockHolder) -> bool:
    if holder.is_process(us) or us.launch.replaces(holder.launch):
        return False
    if holder.machine == us.machine:
        return holder.is_running()
    # Watching for a renewal needs no agreement between the machines' clocks.
    logger.info(f"Waiting up to {LEASE_SECONDS:.0f} s to see whether the job on {holder.host} still uses {folder}.")
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 5)
        advance()
        if (now := _holder_of(folder, lock)) != holder:
            return now is not None
    return False
