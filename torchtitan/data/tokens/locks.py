"""One writer at a time, also where file locks hold only within a node: Lustre's `localflock`, NFS's `nolock`.

Creating a file exclusively is atomic even there. So a writer takes the file lock, and then creates a numbered claim,
which it keeps rewriting. The highest claim counts. One whose process is gone, or that is no longer rewritten, is taken
over by creating the next. No two nodes' clocks are compared.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchtitan.errors import RunError
from torchtitan.runtime.log import logger
from torchtitan.runtime.processes import is_running
from torchtitan.runtime.progress import advance

_LOOK_SECONDS, _RENEW_SECONDS = 1.0, 2.0
# Longer than NFS caches a folder's listing.
ABANDONED_SECONDS = 90.0
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)


class Busy(Exception):
    """Another writer is at work."""


@contextlib.contextmanager
def writing_alone(lock: Path, work: Path | None, done: Callable[[], bool] = lambda: False) -> Iterator["Claim | None"]:
    """Waits for another writer, and advances for as long as that one changes `work`. With no `work`, raises `Busy`.

    Gives None as soon as `done` says that another has done the work, so that a hundred nodes need not take turns.
    """
    claim, seen = Claim(lock.with_name(f"{lock.name}.claims")), None
    with lock.open("a") as file:
        while not (_take(file.fileno()) and claim.take()):
            if done():
                yield None
                return
            if work is None and not claim.in_doubt:
                raise Busy
            if claim.in_doubt or (work and seen != (seen := _progress_of(work))):
                advance()
            time.sleep(_LOOK_SECONDS)
        with claim.kept():
            yield None if done() else claim


def _take(descriptor: int) -> bool:
    """Not through `filelock`, whose stand-in for an absent `flock` outlives a writer that was killed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FILE_LOCKS:  # without them, the claim is enough
            raise
    return True


def _progress_of(work: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        stat = work.stat()
        return stat.st_size, stat.st_mtime_ns
    return None


class Claim:
    """Its file has three lines: the machine, the process, and a count of renewals."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._number = folder, -1
        self._owner = f"{_machine()}\n{os.getpid()} {secrets.token_hex(8)}\n"
        self._seen: tuple[int, str] | None = None
        self._since = 0.0
        self.in_doubt = False  # whether the holder may have died, which only waiting can tell

    def take(self) -> bool:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir(parents=True)
        try:
            last = max(self._numbers(), default=-1)
            if last >= 0 and not self._is_abandoned(last):
                return False
            with self._file(last + 1).open("x") as file:
                file.write(f"{self._owner}0")
        except (FileExistsError, FileNotFoundError):  # another was quicker, or has just finished
            self.in_doubt = True
            return False
        self._number = last + 1
        return True

    def check(self) -> None:
        """Before each write, since a writer that was suspended may have been taken for dead."""
        if not self._holds():
            raise RunError(
                f"Another process has taken over {self._folder}, since this one stood still for "
                f"{ABANDONED_SECONDS:.0f} s. Run this again."
            )

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        stop = threading.Event()
        renewing = threading.Thread(target=self._renew, args=[stop], name="claim", daemon=True)
        renewing.start()
        try:
            yield
        finally:
            stop.set()
            renewing.join()
            with contextlib.suppress(OSError):
                if self._holds():
                    for number in sorted(self._numbers()):
                        self._file(number).unlink()
                    self._folder.rmdir()

    def _renew(self, stop: threading.Event) -> None:
        count = 0
        while not stop.wait(_RENEW_SECONDS):
            count += 1
            # Opened each time, since NFS shows a write to other nodes when the file is closed.
            with contextlib.suppress(OSError), self._file(self._number).open("r+") as file:
                if file.read().startswith(self._owner):
                    file.seek(0)
                    file.write(f"{self._owner}{count}")

    def _holds(self) -> bool:
        try:
            return (
                self._file(self._number).read_text().startswith(self._owner)
                and not self._file(self._number + 1).exists()
            )
        except FileNotFoundError:
            return False

    def _is_abandoned(self, number: int) -> bool:
        content, now = self._file(number).read_text(errors="replace"), time.monotonic()
        machine, process, *_ = *content.split("\n"), ""
        is_near = machine == _machine() and process.partition(" ")[0].isdecimal()
        if is_near and not is_running(int(process.partition(" ")[0])):
            return True
        if self._seen is None:
            logger.info(
                f"Waiting for the process on {machine.partition(' ')[0] or 'a node'} that holds {self._folder}."
            )
        # Even a process that is running may only have inherited the holder's id.
        self.in_doubt = self._seen is None or (self._seen == (number, content) and self.in_doubt)
        if self._seen != (number, content):
            self._seen, self._since = (number, content), now
        self.in_doubt |= now - self._since > 5 * _RENEW_SECONDS
        return now - self._since > ABANDONED_SECONDS

    def _numbers(self) -> list[int]:
        return [int(name) for name in os.listdir(self._folder) if name.isdecimal()]

    def _file(self, number: int) -> Path:
        return self._folder / str(number)


def _machine() -> str:
    """Equal for two processes only if they can see each other. Containers on two nodes may share a host name."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(marks)
