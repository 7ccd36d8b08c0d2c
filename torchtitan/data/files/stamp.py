"""Tells whether a file is still as it was, from its status or from a hash of its bytes."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from torchtitan.progress import advance
from torchtitan.storage.errors import reading


class Stamp(NamedTuple):
    """A file's status. Checkpoints hold digests of its `repr`, so its name and its fields must stay."""

    size: int
    modified: int
    inode: int
    status_changed: int
    linked: bool

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns, stat.st_nlink > 0)

    def was_written_since(self, then: "Stamp") -> bool:
        return (self.size, self.modified) != (then.size, then.modified)

    def was_replaced_since(self, then: "Stamp") -> bool:
        # A `chmod` changes the status alone, and some FUSE mounts renumber a file. A replacement does both.
        return (self.inode != then.inode and self.status_changed != then.status_changed) or (
            then.linked and not self.linked
        )


def readable_stat(file: Path) -> os.stat_result:
    with reading(file), file.open("rb"):
        advance()  # a corpus may have a million files
        return file.stat()


def hash_file(file: Path, tell_others: Callable[[], None] = lambda: None) -> str:
    digest = xxhash.xxh3_128()
    for count, chunk in enumerate(_chunks(file)):
        digest.update(chunk)
        advance()
        if count % 256 == 0:
            tell_others()
    return digest.hexdigest()


def _chunks(file: Path) -> Iterator[bytes]:
    with reading(file), file.open("rb") as stream:
        while chunk := stream.read(2**20):
            yield chunk
