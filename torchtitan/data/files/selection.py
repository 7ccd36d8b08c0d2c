"""The local files of a source, less those that a held-out set names; and those of a run that version 1 or 2 began."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torchtitan.config.schema import DataConfig
from torchtitan.data.files.listing import (
    TOKENS,
    distinct,
    files_at,
    find_files,
    identity_of,
    is_side_file,
    kind_of,
    listed_at,
    mask_of,
)
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.storage.locations import HubName, is_url


def local_files(spec: SourceSpec, named: HubName | None, data: DataConfig, quiet: bool = False) -> list[Path]:
    """Returns the files that a source reads. `named` is the hub dataset that they are a copy of."""
    assert spec.path
    if spec.old_files:
        return old_files(spec, named, data.keep_duplicate_files)
    files = find_files(spec.path, spec.path_key, None, data.keep_duplicate_files, spec.wanted(named), quiet)
    for other in spec.held_out_sets:
        if held_out := {identity_of(file) for file in held_out_files(other, spec)}:
            shared = {file for file in files if identity_of(file) in held_out}
            note_held_out(spec, other, sorted(map(str, shared)), len(files), quiet)
            files = [file for file in files if file not in shared]
    return files


def held_out_files(spec: SourceSpec, trained: SourceSpec) -> Iterable[Path]:
    """Returns a held-out set's files on this machine. A set that is missing or unclear is reported when it opens."""
    path = (spec.path or "").removeprefix("file://")
    if not path or is_url(path) or spec.hub_name:
        return []
    if spec.name in REGISTERED and (os.path.isdir(path) or path == trained.path):  # its loader may take a part
        return []
    try:
        return find_files(path, spec.path_key, wanted=spec.wanted(spec.hub_dataset), quiet=True)
    except InputError:
        return files_at(path)


def note_held_out(spec: SourceSpec, other: SourceSpec, shared: list[str], count: int, quiet: bool = False) -> None:
    """Says that the held-out set `other` takes `shared` from the source's `count` files, and refuses if that is all."""
    key = other.path_key if other.path else other.dataset_key
    if len(shared) == count:
        raise InputError(
            f"{key} holds out all of {spec.label}, so nothing is left to train on. Name other data there, or hold out "
            "a share with validation.split."
        )
    if shared and not quiet:
        logger.warning(
            f"Leaving out {count_of(len(shared), 'file')} of {spec.label} that {key} holds out, such as {shared[0]}."
        )


def excluded_indices(spec: SourceSpec, named: HubName | None, files: Sequence[Path]) -> frozenset[int]:
    """Returns the indices among a run's `old_files` of those that a new run would leave out."""
    if not (spec.path and spec.old_files) or spec.held_out or (spec.split and spec.split.held_out):
        return frozenset()
    try:
        wanted = find_files(spec.path, spec.path_key, wanted=spec.wanted(named), quiet=True)
    except InputError:  # the files leave the choice open, and this run has made it
        wanted = list(files)
    kept = {*map(identity_of, wanted)}
    kept -= {identity_of(file) for other in spec.held_out_sets for file in held_out_files(other, spec)}
    return checked_exclusions(spec, [identity_of(file) not in kept for file in files])


class AllHeldOutError(InputError):
    """Every file is held out of a source that a resumed run has been training on."""


def checked_exclusions(spec: SourceSpec, is_excluded: Sequence[bool]) -> frozenset[int]:
    """Returns the indices of the files that a resumed source excludes, and refuses if that is all of them."""
    if all(is_excluded):
        raise AllHeldOutError(
            f"Every file that this run reads of {spec.label} is held out, so nothing is left to train on. To go on "
            "training on them, name other data in [validation]; the run then resumes where it was."
        )
    return frozenset(place for place, flag in enumerate(is_excluded) if flag)


def old_files(spec: SourceSpec, named: HubName | None, duplicates: bool) -> list[Path]:
    """Returns the files as releases listed them before splits were told apart. Their positions count in all."""
    assert spec.path
    listed = listed_at(files_at(spec.path, None) if duplicates else files_at(spec.path))
    files = [
        file
        for name, file in listed.items()
        if kind_of(file) and file.suffix.lower() not in (".xz", ".bz2") and not is_side_file(name, listed)
    ]
    if len({kind_of(file) == TOKENS for file in files}) != 1:
        raise InputError(f"{spec.path_key} = {spec.path!r} no longer has the files that the run began with.")
    files = files if duplicates else distinct(files, quiet=True)
    if not named or kind_of(files[0]) == TOKENS:
        return files
    files = [file for file in files if named.configuration in file.parts[-3:-1]] or files
    root = os.path.commonpath([file.parent for file in files])
    word = re.compile(rf"(?<![a-z]){re.escape(named.split)}(?![a-z])", re.IGNORECASE)
    return [file for file in files if word.search(str(file.relative_to(root)))] or files


class FileChanges(NamedTuple):
    """How a new run would read a local source otherwise than one with `old_files`, besides excluding some."""

    unread: Sequence[Path] = ()  # files that only a new run would read
    masked: Sequence[Path] = ()  # token files that have a loss mask
    old_bytes: int = 0  # of the old files
    refusal: str = ""  # why a new run would be refused


def changes_from_old_files(spec: SourceSpec, named: HubName | None, data: DataConfig) -> FileChanges | None:
    """Returns None if both would read the source alike."""
    try:
        old = old_files(spec, named, data.keep_duplicate_files)
    except InputError:
        return None
    try:
        new = local_files(spec, named, data, quiet=True)
    except InputError as error:
        return FileChanges(refusal=str(error).rstrip("."))
    unread, masked = sorted({*new} - {*old}), [file for file in new if mask_of(file)]
    if old == new and not masked:
        return None
    return FileChanges(unread, masked, old_bytes=sum(file.stat().st_size for file in old) if unread else 0)
