"""The lists of remote files that version 2 saved. They have the files of all splits, and lack .xz and .bz2 files."""

import contextlib
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from torchtitan.data.files.listing import kind_of
from torchtitan.data.files.migrate import was_never_listed
from torchtitan.data.remote.listing import Listing, shortened
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.storage.locations import is_http, path_of


def is_old_listing(listing: dict[str, Any]) -> bool:
    return "files" in listing and not listing.get("filtered")


def with_late_files(spec: SourceSpec, saved: dict[str, Any], list_again: Callable[[], Listing]) -> dict[str, Any]:
    """Returns a saved listing with the files that it missed at its end. The server is asked only once in a run."""
    path = path_of(spec.path or "")
    names_many = re.search(r"[*?[]", path) or not (is_http(spec.path or "") or kind_of(PurePosixPath(path)))
    if not is_old_listing(saved) or saved.get("has_late_files") or spec.hub_name or spec.held_out or not names_many:
        return saved
    late = []
    with contextlib.suppress(InputError):  # a new run would be refused, and this one goes on with what it has
        late = [file for file in _files(list_again().model_dump()) if _is_late(file)]
    return (
        saved | shortened([*(file for file in _files(saved) if not _is_late(file)), *late]) | {"has_late_files": True}
    )


def in_old_order(listing: dict[str, Any]) -> dict[str, Any]:
    """Returns a new listing for a run that has an old one, which could not be saved since its URLs are signed."""
    return listing | shortened(sorted(_files(listing), key=_is_late)) | {"filtered": False}


def without_late_files(listing: dict[str, Any] | None) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns the listing that the run began with, and the names of the files that have been added to it."""
    if not (listing and is_old_listing(listing)):
        return listing, []
    files = _files(listing)
    late = [file[0] for file in files if _is_late(file)]
    return listing | shortened(files[: len(files) - len(late)]), late


def _files(listing: dict[str, Any]) -> list[tuple[str, int, str]]:
    return [(listing["prefix"] + rest, size, version) for rest, size, version in listing["files"]]


def _is_late(file: tuple[str, int, str]) -> bool:
    return was_never_listed(path_of(file[0]))
