"""The list of a checkpoint's files with their checksums, and the check against it."""

import collections
import contextlib
import errno
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import xxhash

from torchtitan.errors import InputError, RunError
from torchtitan.progress import advance
from torchtitan.storage.errors import is_transient
from torchtitan.storage.folders import FileWriter, Folder, ReadableFolder

FORMAT_VERSION = 4
MANIFEST, SHARDS = "manifest.json", "shards.json"
METADATA = ".metadata"  # the index that PyTorch's own loader reads
MAX_MANIFEST_BYTES = 2**26
_CHUNK_BYTES = 2**20
_MAX_NAMED_FAULTS = 4

Kind = Literal["whole", "weights"]


class Damaged(RunError):
    """A file is not as it was saved. The argument says which file, and how it differs."""

    @property
    def fault(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"The checkpoint is damaged: {self.fault}."


class Checksum(NamedTuple):
    size: int
    xxh3: str


@dataclass(frozen=True)
class Manifest:
    step: int
    kind: Kind
    saved_at: str
    files: Mapping[str, Checksum]
    weights_digest: str | None = None  # since version 3


class _ChecksumStream(io.RawIOBase):
    def __init__(self, file: FileWriter) -> None:
        self._file, self.digest, self.size = file, xxhash.xxh3_128(), 0

    def write(self, data: Any) -> int:
        self._file.write(data)
        self.digest.update(data)
        self.size += len(data)
        return len(data)


@contextlib.contextmanager
def checksummed(folder: Folder, name: str, checksums: dict[str, Checksum]) -> Iterator[io.RawIOBase]:
    """Opens a file for writing. Its checksum is of what was meant to be written, not of what is read back."""
    with folder.writing(name) as file:
        stream = _ChecksumStream(file)
        yield stream
    checksums[name] = Checksum(stream.size, stream.digest.hexdigest())


def _own_checksum(document: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(document, sort_keys=True).encode())


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    files = {name: checksum._asdict() for name, checksum in sorted(manifest.files.items())}
    # The version stays outside the checksum, so that a newer format may sum in another way.
    document = {**asdict(manifest), "files": files}
    whole = {"format_version": FORMAT_VERSION, **document, "checksum": _own_checksum(document)}
    with folder.writing(MANIFEST) as file:
        file.write(json.dumps(whole, indent=1).encode())


def read_manifest(folder: Folder) -> Manifest:
    try:
        content = folder.read(MANIFEST, MAX_MANIFEST_BYTES)
    except FileNotFoundError as error:
        if is_transient(error):
            raise
        raise Damaged(f"{folder / MANIFEST} is missing") from None
    try:
        document = json.loads(content)
        version = document.pop("format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder / MANIFEST} has format version {version}, and this torchtitan reads up to {FORMAT_VERSION}. "
                "Upgrade torchtitan."
            )
        if version not in range(1, FORMAT_VERSION + 1) or document.pop("checksum") != _own_checksum(document):
            raise ValueError
        files = {name: Checksum(**checksum) for name, checksum in document.pop("files").items()}
        if any("/" in name for name in files):
            raise ValueError
        return Manifest(**document, files=files)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{folder / MANIFEST} does not match its checksum") from None


def share_of_files(files: Mapping[str, Checksum], rank: int, ranks: int) -> dict[str, Checksum]:
    """Divides the files among the ranks. The largest go to the last ranks, since rank 0 is the busiest."""
    names = sorted(files, key=lambda name: (-files[name].size, name))[ranks - 1 - rank :: ranks]
    return {name: files[name] for name in names}


def raise_damage(faults: Iterable[str]) -> None:
    """Raises `Damaged` if `faults` is not empty."""
    if first := list(itertools.islice(faults, _MAX_NAMED_FAULTS + 1)):
        more = "; and more" if len(first) > _MAX_NAMED_FAULTS else ""
        raise Damaged("; ".join(first[:_MAX_NAMED_FAULTS]) + more)


def wrong_sizes(folder: Folder, files: Mapping[str, Checksum]) -> Iterator[tuple[str, str]]:
    """Yields each file that is missing or has another length, with a line that says so. It takes one listing."""
    listed = folder.list()
    for name, (expected, _) in files.items():
        if listed.get(name) == expected:
            continue
        try:  # a network file system may list from its cache, but asks its server when a file is opened
            with folder.reading(name) as file:
                size = file.seek(0, io.SEEK_END)
        except FileNotFoundError as error:
            if is_transient(error):
                raise
            yield name, f"{folder / name} is missing"
        else:
            if size != expected:
                yield name, f"{folder / name} has {size:,} bytes instead of {expected:,}"


def wrong_contents(folder: Folder, files: Mapping[str, Checksum]) -> Iterator[str]:
    """Yields a line for each file that is not as it was written. Their sizes must have been found right."""
    for name, expected in files.items():
        try:
            collections.deque(_checked_chunks(folder, name, expected), maxlen=0)
        except Damaged as damage:
            yield damage.fault


def read_checked(folder: Folder, name: str, expected: Checksum) -> bytes:
    return b"".join(_checked_chunks(folder, name, expected))


def _checked_chunks(folder: Folder, name: str, expected: Checksum) -> Iterator[bytes]:
    digest, size = xxhash.xxh3_128(), 0
    with bad_sectors_as_damage(folder, name), folder.reading(name) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            size += len(chunk)
            advance()
            yield chunk
    if size < expected.size:
        raise EOFError(f"{name} ended early")
    if digest.hexdigest() != expected.xxh3:
        raise Damaged(f"{folder / name} does not match its checksum")


@contextlib.contextmanager
def bad_sectors_as_damage(folder: ReadableFolder, name: str) -> Iterator[None]:
    """Counts EIO on a local disk as damage.

    Any other failure says nothing of the file, and must not cost the steps since the checkpoint before it. That goes
    for EIO too across a network, where it is how a timeout shows.
    """
    try:
        yield
    except OSError as error:
        if error.errno == errno.EIO and folder.is_on_local_disk():
            raise Damaged(f"{folder / name} cannot be read ({error.strerror})") from None
        raise


def find_damage(folder: Folder, manifest: Manifest) -> list[str]:
    """Reads every byte, and returns a line for each damaged file."""
    wrong_size = dict(wrong_sizes(folder, manifest.files))
    rest = {name: checksum for name, checksum in manifest.files.items() if name not in wrong_size}
    return [*wrong_size.values(), *wrong_contents(folder, rest)]
