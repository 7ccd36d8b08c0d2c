"""A lease keeps other processes out where a lock holds only within a node, or where there are no locks.

It is a file that names its holder, who keeps rewriting it. Another process takes it over once the holder is gone, or
the file has stopped changing, so no two nodes' clocks are compared.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from torchtitan.log import logger
from torchtitan.storage.folders import Folder, LocalFolder

RENEWAL_SECONDS = 5.0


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


def _start_of(pid: int) -> float:
    return psutil.Process(pid).create_time() - psutil.boot_time()


class LaunchId(NamedTuple):
    """Identifies one start of one job."""

    id: str  # the same in every attempt of one launch
    attempt: int  # the restarts of that launch so far
    slurm_job: str = ""
    requeues: int = 0

    def replaces(self, earlier: "LaunchId") -> bool:
        """Whether this is a restart or a requeue of `earlier`, whose ranks can therefore do nothing more."""
        if self.id == earlier.id:
            return self.attempt >= earlier.attempt
        return self.slurm_job == earlier.slurm_job != "" and self.requeues > earlier.requeues


class Holder(NamedTuple):
    """The content of a lease's file."""

    launch: LaunchId | None  # None if no restart may take the lease over at once
    host: str
    machine: str
    pid: int
    started: float  # seconds after boot, which tells the process from a later one with its id
    token: str = ""  # tells two leases of one process apart
    renewals: int = 0

    @classmethod
    def of_process(cls, pid: int, launch: LaunchId | None) -> "Holder":
        return cls(launch, socket.gethostname(), machine_id(), pid, _start_of(pid), secrets.token_hex(8))

    @classmethod
    def parse(cls, content: bytes | None) -> "Holder | None":
        with contextlib.suppress(ValueError, TypeError, KeyError):
            fields = json.loads(content or b"")
            return cls(**fields | {"launch": LaunchId(*fields["launch"]) if fields["launch"] else None})
        return None

    def encode(self, renewals: int = 0) -> bytes:
        return json.dumps(self._replace(renewals=renewals)._asdict()).encode()

    def replaces(self, earlier: "Holder") -> bool:
        return bool(self.launch and earlier.launch and self.launch.replaces(earlier.launch))

    def is_running(self) -> bool:
        """Whether the holder still runs, which only a process on the same machine can tell."""
        with contextlib.suppress(psutil.Error):
            if abs(_start_of(self.pid) - self.started) >= 2:
                return False
        return is_running(self.pid)


class _Watch:
    """Tells how long a file has stayed the same, by this process's own clock."""

    def __init__(self) -> None:
        self.versions = 0  # the number of contents that it has seen
        self._content: bytes | None = None
        self._since = 0.0

    def seconds_unchanged(self, content: bytes | None) -> float:
        if not self.versions or content != self._content:
            self.versions, self._content, self._since = self.versions + 1, content, time.monotonic()
        return time.monotonic() - self._since


class Lease:
    """The file `name` in a folder. A holder that renews nothing for `seconds` is taken for dead.

    On a disk, one process gets it however many ask at once. An object store cannot create a file exclusively, so two
    may get it there in the same moment, and the first then finds that it `is_taken`.
    """

    def __init__(self, folder: Folder, name: str, seconds: float, launch: LaunchId | None = None) -> None:
        self.us = Holder.of_process(os.getpid(), launch)
        self.holder_may_be_dead = False  # only waiting can tell
        self._folder, self._name, self._seconds = folder, name, seconds
        self._seen: bytes | None = None
        self._watch, self._draft_watch = _Watch(), _Watch()

    def holder(self) -> Holder | None:
        return Holder.parse(self._folder.get(self._name))

    def is_ours(self) -> bool:
        return self._names_us(self.holder())

    def is_taken(self) -> bool:
        holder = self.holder()
        return holder is not None and not self._names_us(holder)

    def is_free(self) -> bool:
        """Looks at the file once. Call it again and again to find out that a holder has stopped renewing."""
        self._seen = self._folder.get(self._name)
        holder = Holder.parse(self._seen)
        if holder is None or self.us.replaces(holder):
            return True
        is_near = holder.machine == self.us.machine
        if is_near and not holder.is_running():
            return True
        if not (self._watch.versions or is_near):
            logger.info(
                f"A process on {holder.host} holds {self._folder / self._name}. It is taken for dead if it does not "
                f"renew that file in {self._seconds:.0f} s."
            )
        unchanged = self._watch.seconds_unchanged(self._seen)
        has_shown_life = is_near or self._watch.versions > 1
        self.holder_may_be_dead = not has_shown_life or unchanged > 2 * RENEWAL_SECONDS
        return unchanged > self._seconds

    def try_acquire(self) -> bool:
        if not self.is_free():
            self._draft_watch = _Watch()
            return False
        if not isinstance(self._folder, LocalFolder):
            self._folder.put(self._name, self.us.encode())
            return True
        self._replace_if_unchanged(self._folder.path / self._name)
        self.holder_may_be_dead = True  # if another was quicker, it has yet to be looked at
        return self.is_ours()

    def _replace_if_unchanged(self, path: Path) -> None:
        """Only one process at a time can have the draft, since exclusive creation is atomic even where locks are not.

        Creating it also makes NFS forget what it has cached of the folder.
        """
        draft = path.with_name(f"{path.name}.next")
        try:
            file = draft.open("xb")
        except FileExistsError:
            if self._draft_watch.seconds_unchanged(self._folder.get(draft.name)) > self._seconds:
                draft.unlink(missing_ok=True)  # its writer has died
                self._draft_watch = _Watch()
            return
        with contextlib.ExitStack() as unless_renamed:
            unless_renamed.callback(draft.unlink, missing_ok=True)
            with file:
                file.write(self.us.encode())
            if self._folder.get(self._name) == self._seen:
                draft.replace(path)
                unless_renamed.pop_all()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Renews the lease during the block, and then gives it up."""
        try:
            with _renewing(self._renew):
                yield
        finally:
            with contextlib.suppress(Exception):  # the lease then runs out
                if self.is_ours():
                    self._folder.remove_files([self._name])

    @contextlib.contextmanager
    def held_in(self, file: IO[bytes]) -> Iterator[None]:
        """Holds the lease in its file, which this process has locked. Opening that again would release the lock."""
        with contextlib.suppress(OSError):  # on a full disk the lock holds without its holder's name
            rewrite(file, self.us.encode())
        with _renewing(lambda renewals: self._renew_in(file, renewals)):
            yield

    def _renew(self, renewals: int) -> None:
        if isinstance(self._folder, LocalFolder):
            # A write in place cannot undo a takeover, which puts another file in this one's place.
            with (self._folder.path / self._name).open("r+b", buffering=0) as file:
                if self._names_us(Holder.parse(file.read())):
                    self._renew_in(file, renewals)
        elif not self.is_taken():
            self._folder.put(self._name, self.us.encode(renewals))

    def _renew_in(self, file: IO[bytes], renewals: int) -> None:
        rewrite(file, self.us.encode(renewals))
        os.fsync(file.fileno())  # or NFS would keep it from the other nodes

    def _names_us(self, holder: Holder | None) -> bool:
        return holder is not None and holder.token == self.us.token


def rewrite(file: IO[bytes], content: bytes) -> None:
    os.pwrite(file.fileno(), content, 0)
    file.truncate(len(content))


@contextlib.contextmanager
def _renewing(renew: Callable[[int], None]) -> Iterator[None]:
    """Calls `renew` from a thread during the block, with the count of its calls."""
    ended = threading.Event()

    def run() -> None:
        renewals = itertools.count(1)
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the holder's own next write reports a fault that lasts
                renew(next(renewals))

    thread = threading.Thread(target=run, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
