"""Local files: atomic writes, names for cached content, and what the file system under a path offers."""

import os
import shutil
from pathlib import Path

import xxhash

from torchtitan.storage.errors import ignore_missing


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this raises if the file system has a transient fault."""
    with ignore_missing(path):
        os.stat(path)
        return True
    return False


def write_atomically(
    path: Path, content: bytes | bytearray, *, concurrent: bool = False, durable: bool = False, mode: int = 0o666
) -> None:
    """Writes a draft and renames it, so that readers see the old file or the new one, whatever fails.

    A single writer reuses one draft, so kills leave no growing litter. `concurrent` gives each writer its own.
    `durable` makes the content reach the disk before it gets its name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(path)) if path.is_symlink() else path  # a rename would replace the link itself
    if path.exists() and not target.is_file():  # it is a device or a pipe
        path.write_bytes(content)
        return
    writer = f".{os.urandom(8).hex()}" if concurrent else ""
    draft = target.with_name(f".{target.name}{writer}.partial")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def digest_of(*parts: object) -> str:
    """Hashes the `repr` of the parts, to name a cache entry or to fingerprint a dataset."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def nearest_existing(path: Path) -> Path:
    """Returns `path` or its nearest parent that exists, by which a folder can be judged without creating it."""
    path = path.absolute()
    return next(each for each in (path, *path.parents) if each.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def file_system_type(path: Path) -> str:
    """Returns a name such as `ext4`, `nfs` or `tmpfs`, or an empty string if the system lists no mount for it."""
    import psutil  # here, since a configuration is loaded without it

    # Of two mounts in one place, the later one hides the earlier.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((types[each] for each in (path, *path.parents) if each in types), "")


def shown_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
