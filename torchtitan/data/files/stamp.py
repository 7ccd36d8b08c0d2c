"""Tells from a file's status whether it is still as it was."""

import os
from typing import NamedTuple


class Stamp(NamedTuple):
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
