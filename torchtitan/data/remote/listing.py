"""The files of one remote source."""

import os
import secrets
from collections.abc import Sequence
from typing import Any, Literal

import pydantic

from torchtitan.errors import InputError
from torchtitan.redaction import has_query
from torchtitan.storage.locations import with_credentials

MAX_FILES = 2**18  # the list must fit in a checkpoint's manifest


class Listing(pydantic.BaseModel):
    format_version: Literal[1] = 1
    id: str = ""  # random, if the server gives no versions: the cache must not serve another run's copy
    repository: str | None = None  # on the hub, whose address may differ at a resume
    commit: str | None = None
    prefix: str = ""  # of every URL, or of every path in the repository
    files: list[tuple[str, int, str]] = []  # the rest of its name, its size and its version
    excerpt: str = ""  # a digest of the first bytes, if the server gives no versions or the query may choose the data
    reader: Literal["files", "lines", "datasets"] = "files"
    filtered: bool = False  # if false, held-out files keep their place among the others, and are never read
    had_queries: bool = False  # then a checkpoint holds none of its files, and a resume lists them again

    @classmethod
    def of(cls, label: str, files: Sequence[tuple[str, int, str]], **rest: object) -> "Listing":
        if len(files) > MAX_FILES:
            raise InputError(f"{label} has {len(files):,} files, and the limit is {MAX_FILES:,}. Name a part of it.")
        own = "" if all(version for _, _, version in files) else secrets.token_hex(8)
        return cls.model_validate({"id": own, **shortened(files), "filtered": True, **rest})

    def may_share_files(self, other: "Listing") -> bool:
        """Returns False for two single files whose first bytes differ, whatever their server says of their versions."""
        single = len(self.files) == len(other.files) == 1
        return not (single and self.excerpt and other.excerpt and self.excerpt != other.excerpt)


def shortened(files: Sequence[tuple[str, int, str]]) -> dict[str, Any]:
    """Returns the `prefix` and `files` of a listing, given each file's whole name, size and version."""
    prefix = os.path.commonprefix([name for name, _, _ in files])  # noqa: RUF071 (within a name too)
    return {"prefix": prefix, "files": [[name.removeprefix(prefix), size, version] for name, size, version in files]}


def with_credentials_of(listing: dict[str, Any], location: str) -> dict[str, Any]:
    """Returns a listing's JSON with the user and password of `location`, or with no files if those have queries."""
    if listing.get("format_version") != 1 or listing.get("repository"):
        return listing
    files = [(listing["prefix"] + rest, size, version) for rest, size, version in listing["files"]]
    if any(has_query(name) for name, _, _ in files):
        return listing | {"id": "", "prefix": "", "files": [], "had_queries": True}
    if "@" not in location and not any("@" in name for name, _, _ in files):
        return listing
    return listing | shortened([(with_credentials(name, location), size, version) for name, size, version in files])
