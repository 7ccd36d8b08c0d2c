"""File locks, and leases for where a lock holds only within a node, as with Lustre's `localflock` or NFS's `nolock`.

A lease is a file that its holder keeps rewriting. Another process takes it over once the holder is gone, or the file
has stopped changing, so no two nodes' clocks are compared. `checkpoint/claim.py` has a lease of another form,
since its folder may be in an object store, which cannot create a file exclusively.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.progress import advance

_POLL_SECONDS, _RENEW_SECONDS = 1.0, 2.0
ABANDONED_SECONDS = 90.0  # longer than NFS caches a folder's listing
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


def machine_id() -> str:
    """Two processes get the same value only if they can see each other. Containers may share a host name."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # it is gone, or is another user's
        return psutil.pid_exists(pid)


@contextlib.contextmanager
def renewing(renew: Callable[[int], None], interval: float) -> Iterator[None]:
    """Calls `renew` from a thread every `interval` seconds during the block, with the count of its calls."""
    ended = threading.Event()

    def run() -> None:
        renewals = itertools.count(1)
        while not ended.wait(interval):
            with contextlib.suppress(Exception):  # the holder's own next write reports a fault that lasts
                renew(next(renewals))

    thread = threading.Thread(target=run, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextlib.contextmanager
def writing_alone(
    lock: Path, work: Path | None, done: Callable[[], bool] = lambda: False
) -> Iterator["WriterLease | None"]:
    """Admits one writer at a time, on any file system, even if a hundred nodes ask at once.

    It waits for another writer, and reports progress for as long as that one changes the file `work`. With no `work`,
    it raises `LockHeldError` instead. It yields None as soon as `done` says that another has done the work.
    """
    lease, last_stamp = WriterLease(lock.with_name(f"{lock.name}.claims")), None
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


class WriterLease:
    """A folder of numbered files, of which the highest counts. A writer takes over by creating the next one.

    Creating a file exclusively is atomic even where locks are not. The file has three lines: the machine, the process,
    and a count of renewals.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._number = folder, -1
        self._machine = f"{socket.gethostname()} {machine_id()}"
        self._owner = f"{self._machine}\n{os.getpid()} {secrets.token_hex(8)}\n"
        self._seen: tuple[int, str] | None = None  # the number and content of the holder's file
        self._seen_since = 0.0
        self.holder_may_be_dead = False  # only waiting can tell

    def try_acquire(self) -> bool:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir(parents=True)
        try:
            last = max(self._numbers(), default=-1)
            if last >= 0 and not self._is_abandoned(last):
                return False
            with self._file(last + 1).open("x") as file:
                file.write(f"{self._owner}0")
        except (FileExistsError, FileNotFoundError):  # another was quicker, or has just finished
            self.holder_may_be_dead = True
            return False
        self._number = last + 1
        return True

    def check(self) -> None:
        """Call it before each write, since a writer that was suspended may have been taken for dead."""
        if not self._is_ours():
            raise RunError(
                f"Another process has taken over {self._folder}, since this one stood still for "
                f"{ABANDONED_SECONDS:.0f} s. Run this again."
            )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        try:
            with renewing(self._renew, _RENEW_SECONDS):
                yield
        finally:
            with contextlib.suppress(OSError):
                if self._is_ours():
                    for number in sorted(self._numbers()):
                        self._file(number).unlink()
                    self._folder.rmdir()

    def _renew(self, renewals: int) -> None:
        # The file is opened each time, since NFS shows a write to other nodes when the file is closed.
        with self._file(self._number).open("r+") as file:
            if file.read().startswith(self._owner):
                file.seek(0)
                file.write(f"{self._owner}{renewals}")

    def _is_ours(self) -> bool:
        try:
            content = self._file(self._number).read_text()
        except FileNotFoundError:
            return False
        return content.startswith(self._owner) and not self._file(self._number + 1).exists()

    def _is_abandoned(self, number: int) -> bool:
        content, now = self._file(number).read_text(errors="replace"), time.monotonic()
        machine, _, rest = content.partition("\n")
        pid = rest.partition(" ")[0]
        if machine == self._machine and pid.isdecimal() and not is_running(int(pid)):
            return True
        # Even a process that is running may only have inherited the holder's id, so only a renewal is a sign of life.
        if self._seen != (number, content):
            is_first_look = self._seen is None
            if is_first_look:
                host = machine.partition(" ")[0] or "a node"
                logger.info(f"Waiting for the process on {host} that holds {self._folder}.")
            self._seen, self._seen_since, self.holder_may_be_dead = (number, content), now, is_first_look
        elif now - self._seen_since > 5 * _RENEW_SECONDS:
            self.holder_may_be_dead = True
        return now - self._seen_since > ABANDONED_SECONDS

    def _numbers(self) -> list[int]:
        return [int(name) for name in os.listdir(self._folder) if name.isdecimal()]

    def _file(self, number: int) -> Path:
        return self._folder / str(number)
