"""Admits one process at a time: by the system's lock, and by a lease, since a lock may be local to a node or absent."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from torchtitan.errors import RunError
from torchtitan.progress import advance
from torchtitan.storage.folders import Folder, LocalFolder
from torchtitan.storage.lease import Holder, LaunchId, Lease, rewrite
from torchtitan.storage.rollback import Rollback

_POLL_SECONDS = 1.0
WRITER_LEASE_SECONDS = 90.0  # longer than NFS caches a folder's listing
JOB_LEASE_SECONDS = 30.0
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


class LockHeldError(Exception):
    """Another process has the lock. This is no `OSError`, since the system's error would count as transient."""


def lock_file(descriptor: int, *, wait: bool = False, inherited: bool = True) -> bool:
    """Locks an open file until it is closed or its process dies. Returns False if the file system has no locks.

    Without `wait`, it raises `LockHeldError` if the lock is taken. A lock that is not `inherited` does not live on in
    a forked worker, but it ends when this process closes any descriptor of the file.
    """
    lock = fcntl.flock if inherited else fcntl.lockf
    try:
        lock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise LockHeldError from None
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    return True


class WriterLease(Lease):
    def __init__(self, lock: Path) -> None:
        super().__init__(LocalFolder(str(lock.parent)), f"{lock.name}.lease", WRITER_LEASE_SECONDS)

    def check(self) -> None:
        """Call it before each write, since a writer that was suspended may have been taken for dead."""
        if not self.is_ours():
            raise RunError(
                f"Another process has taken over {self._folder / self._name}, since this one stood still for "
                f"{self._seconds:.0f} s. Run this again."
            )


@contextlib.contextmanager
def writing_alone(
    lock: Path, work: Path | None, done: Callable[[], bool] = lambda: False
) -> Iterator[WriterLease | None]:
    """Admits one writer at a time, on any file system, even if a hundred nodes ask at once.

    It waits for another writer, and reports progress for as long as that one changes the file `work`. With no `work`,
    it raises `LockHeldError` instead. It yields None as soon as `done` says that another has done the work.
    """
    lease, last_stamp = WriterLease(lock), None
    with lock.open("a") as file:
        while not (_try_lock(file.fileno()) and lease.try_acquire()):
            if done():
                yield None
                return
            if work is None and not lease.holder_may_be_dead:
                raise LockHeldError
            stamp = _stamp_of(work) if work else None
            if lease.holder_may_be_dead or stamp != last_stamp:
                advance()
            last_stamp = stamp
            time.sleep(_POLL_SECONDS)
        with lease.held():
            yield None if done() else lease


def _try_lock(descriptor: int) -> bool:
    """Returns False if another process has the lock. Where there are no locks, the lease is enough."""
    try:
        lock_file(descriptor)
    except LockHeldError:
        return False
    return True


def _stamp_of(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        stat = file.stat()
        return stat.st_size, stat.st_mtime_ns
    return None


@contextlib.contextmanager
def holding_folder(
    folder: Folder,
    name: str,
    launch: LaunchId,
    in_use: Callable[[Holder | None], Exception],
    is_unchanged: Callable[[], bool],
) -> Iterator[Callable[[], None]]:
    """Holds a folder for a job by its file `name`, or raises `in_use`. It leaves nothing of its own behind.

    It yields a check, which raises `in_use` if another job has taken over. A restart takes the folder over from the
    job's earlier process, whose node may be frozen or cut off. If the job has left the folder unchanged in the end, a
    locked file that an earlier job left behind stays too.
    """
    lease = Lease(folder, name, JOB_LEASE_SECONDS, launch)

    def wait_until(succeeds: Callable[[], bool]) -> None:
        while not succeeds():
            if not lease.holder_may_be_dead:
                raise in_use(lease.holder())
            time.sleep(_POLL_SECONDS)
            advance()

    def check() -> None:
        if lease.is_taken():
            raise in_use(lease.holder())

    with contextlib.ExitStack() as stack:
        if isinstance(folder, LocalFolder):
            # With Lustre's `localflock` or NFS's `nolock`, a job on each node would get the lock.
            if (holder := lease.holder()) and holder.machine != lease.us.machine:
                wait_until(lease.is_free)
            new_folders = Rollback()
            new_folders.before_making(folder.path.absolute())
            stack.callback(new_folders.run)
            was_there = (path := folder.path / name).exists()
            if file := _open_locked(path, lease.us, in_use):
                with _removed_afterwards(file, path, lambda: was_there and is_unchanged()), lease.held_in(file):
                    yield lambda: None  # the system keeps a lock until its process dies, so there is nothing to check
                return
        wait_until(lease.try_acquire)
        with lease.held():
            yield check


@contextlib.contextmanager
def _removed_afterwards(file: IO[bytes], path: Path, stays: Callable[[], bool]) -> Iterator[None]:
    with file:
        left_behind = file.read()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if stays():
                    rewrite(file, left_behind)
                elif _is_at(file, path):
                    path.unlink()


def _open_locked(path: Path, us: Holder, in_use: Callable[[Holder | None], Exception]) -> IO[bytes] | None:
    """Returns the locked file, or None if the file system has no locks."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "r+b", buffering=0, opener=_creating))
            try:
                if not lock_file(file.fileno(), inherited=False):
                    return None
            except LockHeldError:
                holder = Holder.parse(file.read())
                if not (holder and us.replaces(holder)):
                    raise in_use(holder) from None
                path.unlink(missing_ok=True)
                continue
            if _is_at(file, path):  # or else a job has just ended, and removed the file
                stack.pop_all()
                return file


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _is_at(file: IO[bytes], path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
