"""A folder on a disk or in an object store, which appears, moves and goes as a whole."""

import contextlib
import functools
import os
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self

from torchtitan.errors import InputError, RunError
from torchtitan.progress import advance
from torchtitan.storage.errors import is_transient, reported_as
from torchtitan.storage.files import file_system_type, write_atomically
from torchtitan.storage.locations import is_url, user_path
from torchtitan.storage.rollback import Rollback

_SCRATCH = re.compile(r"\.step-\d+\.(partial|removed)")
_UNFINISHED = ".unfinished"
PIECE_BYTES = 2**24  # the most that is read or written between two signs of progress
_SYNC_BYTES = 2**28
_REQUESTS_AT_ONCE = 16
_DISK_FILE_SYSTEMS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}

ReadInto = Callable[[int, memoryview], None]  # fills the buffer with a file's bytes from that offset on


class ReadableFolder(Protocol):
    """Loading tensors needs no more of a folder than this, so that a snapshot can stand in for one."""

    def __truediv__(self, name: str) -> object: ...

    def is_on_local_disk(self) -> bool: ...

    def ranges(self, name: str) -> contextlib.AbstractContextManager[ReadInto]: ...


class FileWriter:
    """A file that reports its progress. With `sync`, it syncs as it goes, so that the last sync is short."""

    def __init__(self, file: IO[bytes], sync: Callable[[], None] | None = None) -> None:
        self._file, self._sync, self._unsynced = file, sync, 0

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), PIECE_BYTES):
            self._unsynced += self._file.write(view[start : start + PIECE_BYTES])
            if self._sync and self._unsynced >= _SYNC_BYTES:
                self._sync()
                self._unsynced = 0
            advance()


@dataclass(frozen=True)
class Folder(ABC):
    location: str

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.location.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.location.rstrip("/").rpartition("/")[2]

    def read(self, name: str, limit: int = -1) -> bytes:
        content = bytearray()
        with self.reading(name) as file:
            while piece := file.read(PIECE_BYTES if limit < 0 else min(PIECE_BYTES, limit - len(content))):
                content += piece
                advance()
        return bytes(content)

    def names(self) -> Collection[str]:
        """Lists the entries without their sizes, which is cheaper on a disk."""
        return self.list()

    def is_on_local_disk(self) -> bool:
        """Says whether the storage is on this node, and not across a network."""
        return False

    @abstractmethod
    def list(self) -> dict[str, int]:
        """Returns the size of each entry, and nothing if there is no such folder."""

    @abstractmethod
    def reading(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def ranges(self, name: str) -> contextlib.AbstractContextManager[ReadInto]:
        """Reads what is asked for and no more, in one request."""

    @abstractmethod
    def writing(self, name: str) -> contextlib.AbstractContextManager[FileWriter]:
        """The file is durable once the block has ended."""

    @property
    @abstractmethod
    def draft(self) -> Self:
        """The files go into this folder between `begin` and `publish`."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Removes the draft as far as it can, unless it has been published."""

    @abstractmethod
    def is_scratch(self) -> bool:
        """Says whether the folder is a draft, or partly removed."""

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """Reads a small file in one request. Returns None if it does not exist."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Replaces a small file at once. Unlike `writing`, it gives the watchdog no sign of progress."""

    @abstractmethod
    def remove_files(self, names: Iterable[str]) -> None:
        """Removes those files, and leaves the folder with all else in it."""

    @abstractmethod
    def move_to(self, other: Self) -> None: ...

    def move_over(self, other: Self) -> None:
        """Takes the place of a folder that may exist."""
        other.remove()
        self.move_to(other)


class LocalFolder(Folder):
    """A local folder is published atomically, by a rename."""

    @property
    def path(self) -> Path:
        return Path(self.location)

    def list(self) -> dict[str, int]:
        sizes = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # a broken link, or removed just now
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def names(self) -> Collection[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return set(os.listdir(self.path))
        return set()

    def is_on_local_disk(self) -> bool:
        return file_system_type(self.path) in _DISK_FILE_SYSTEMS

    def reading(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    @contextlib.contextmanager
    def ranges(self, name: str) -> Iterator[ReadInto]:
        with (self.path / name).open("rb", buffering=0) as file:

            def read_into(offset: int, buffer: memoryview) -> None:
                file.seek(offset)
                while buffer:
                    if not (count := file.readinto(buffer)):
                        raise EOFError("it ended early")
                    buffer = buffer[count:]

            yield read_into

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[FileWriter]:
        with (self.path / name).open("wb") as file:

            def sync() -> None:
                file.flush()
                os.fsync(file.fileno())

            yield FileWriter(file, sync)
            sync()

    @property
    def draft(self) -> Self:
        return type(self)(str(self.path.with_name(f".{self.name}.partial")))

    def begin(self) -> None:
        self.discard()
        self.draft.path.mkdir(parents=True)

    def publish(self) -> None:
        _sync(self.draft.path)
        self.draft.move_to(self)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            _remove_tree(self.draft.path)

    def is_scratch(self) -> bool:
        return bool(_SCRATCH.fullmatch(self.name))

    def remove(self) -> None:
        if self.path.is_symlink():  # what it points to is someone else's to remove
            self.path.unlink()
        elif self.is_scratch():
            _remove_tree(self.path)
        else:
            _remove_tree(self.path.rename(self.path.with_name(f".{self.name}.removed")))

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def put(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink()
            advance()

    def move_to(self, other: Self) -> None:
        self.path.rename(other.path)
        _sync(other.path.parent)

    def move_over(self, other: Self) -> None:
        """A disk can put the old folder back if the move fails."""
        old = self.path.with_name(f".{self.name}.old")
        try:
            if other.path.exists():
                other.path.rename(old)
            self.move_to(other)
        finally:
            if old.exists() and not other.path.exists():
                old.rename(other.path)
            with contextlib.suppress(OSError):
                _remove_tree(old)


def _remove_tree(folder: Path) -> None:
    """Removes a file at a time and reports its progress, since freeing terabytes is slow."""
    entries = [] if folder.is_symlink() else list(folder.iterdir())
    for entry in entries:
        if entry.is_file():
            entry.unlink()
            advance()
    shutil.rmtree(folder)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class RemoteFolder(Folder):
    """An object store has no rename, so a marker file stays in the folder while it is incomplete."""

    @property
    def _fs(self) -> Any:
        return _file_system(self.location.partition("://")[0], os.getpid())

    def list(self) -> dict[str, int]:
        try:
            entries = self._fs.ls(self.location, detail=True)
        except FileNotFoundError as error:
            if is_transient(error):
                raise
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def reading(self, name: str) -> IO[bytes]:
        return self._fs.open(str(self / name), "rb", block_size=2**22)

    def ranges(self, name: str) -> contextlib.AbstractContextManager[ReadInto]:
        def read_into(offset: int, buffer: memoryview) -> None:
            content = self._fs.cat_file(str(self / name), start=offset, end=offset + len(buffer))
            if len(content) != len(buffer):
                raise EOFError("it ended early")
            buffer[:] = content

        return contextlib.nullcontext(read_into)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[FileWriter]:
        with self._fs.open(str(self / name), "wb") as file:
            yield FileWriter(file)

    @property
    def draft(self) -> Self:
        return self

    def begin(self) -> None:
        self._fs.pipe_file(str(self / _UNFINISHED), b"A save or a removal has not finished.\n")

    def publish(self) -> None:
        self._fs.rm_file(str(self / _UNFINISHED))

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            if self.is_scratch():
                self.remove()

    def is_scratch(self) -> bool:
        return _UNFINISHED in self.list()

    def remove(self) -> None:
        self.begin()
        _for_each(self._fs.rm_file, [file for file in self._fs.find(self.location) if not file.endswith(_UNFINISHED)])
        self._fs.rm_file(str(self / _UNFINISHED))

    def remove_files(self, names: Iterable[str]) -> None:
        _for_each(self._fs.rm_file, [(self / name).location for name in names])

    def get(self, name: str) -> bytes | None:
        try:
            return self._fs.cat_file((self / name).location)
        except FileNotFoundError as error:
            if is_transient(error):
                raise
            return None

    def put(self, name: str, content: bytes) -> None:
        self._fs.pipe_file((self / name).location, content)

    def move_to(self, other: Self) -> None:
        def copy(file: str) -> None:
            self._fs.cp_file(file, str(other / file.rpartition(f"/{self.name}/")[2]))

        _for_each(copy, self._fs.find(self.location))
        self.remove()


def _for_each(request: Callable[[str], object], files: Iterable[str]) -> None:
    """Makes several requests at once, since a checkpoint has a file for each rank."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        for _ in threads.map(request, files):
            advance()


@functools.cache
def _file_system(protocol: str, pid: int) -> Any:
    """Each process has its own client, since none survives a fork."""
    import fsspec

    try:
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        fix = " Run `pip install s3fs`." if protocol == "s3" else ""
        raise InputError(f"Cannot open a {protocol}:// folder: {str(error).rstrip('.')}.{fix}") from None


@contextlib.contextmanager
def writing_whole(folder: Folder, *, concurrent: bool = False) -> Iterator[Folder]:
    """Yields a draft that becomes `folder` after the block. What `folder` held goes only once the draft is complete.

    A block that fails leaves nothing behind. A single writer of a new folder reuses one draft, so kills leave no
    growing litter. `concurrent` gives each writer its own.
    """
    new = type(folder)(f"{folder}.new-{secrets.token_hex(4)}") if concurrent or folder.list() else folder
    new_parents = Rollback()
    if isinstance(new, LocalFolder):
        new_parents.before_making(new.path.parent)
    try:
        with reported_as(InputError, f"Cannot write to {folder}"):
            new.begin()
        yield new.draft
        new.publish()
    except BaseException:
        new.discard()
        new_parents.run()
        raise
    if new is not folder:
        with reported_as(RunError, f"Could not move {new} to {folder}"):
            new.move_over(folder)


def open_folder(location: str, under: str = ".") -> Folder:
    """`location` is a URL, an absolute path, or a path relative to `under`."""
    location = location.removeprefix("file://")
    if is_url(location):
        return RemoteFolder(location.rstrip("/"))
    return LocalFolder(str(user_path(under) / user_path(location)))
