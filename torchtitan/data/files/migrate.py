"""The local files of a source as versions 1 and 2 listed them, before splits were told apart."""

import os
import re
from collections.abc import Sequence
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
from torchtitan.data.files.selection import checked_exclusions, held_out_files, local_files
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.storage.locations import HubName


def was_never_listed(name: str) -> bool:
    """Whether those versions left out a file of that name, since they could not decompress it."""
    return name.lower().endswith((".xz", ".bz2"))


def old_files(spec: SourceSpec, named: HubName | None, duplicates: bool) -> list[Path]:
    """Returns the files as releases listed them before splits were told apart. Their positions count in all."""
    assert spec.path
    listed = listed_at(files_at(spec.path, None) if duplicates else files_at(spec.path))
    files = [
        file
        for name, file in listed.items()
        if kind_of(file) and not was_never_listed(name) and not is_side_file(name, listed)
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
    """A local source's `old_files`, and how a new run would differ from them."""

    old: Sequence[Path]
    excluded: frozenset[int]  # the indices of those that a new run would leave out
    late: Sequence[Path] = ()  # the files that only a new run would read
    masked: Sequence[Path] = ()  # token files that have a loss mask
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
        return FileChanges(old, _excluded_indices(spec, named, old), refusal=str(error).rstrip("."))
    masked = [file for file in new if mask_of(file)]
    if old == new and not masked:
        return None
    return FileChanges(old, _excluded_indices(spec, named, old), sorted({*new} - {*old}), masked)


def _excluded_indices(spec: SourceSpec, named: HubName | None, files: Sequence[Path]) -> frozenset[int]:
    """Returns the indices among a run's `old_files` of those that a new run would leave out."""
    if not spec.path or spec.held_out or (spec.split and spec.split.held_out):
        return frozenset()
    try:
        wanted = find_files(spec.path, spec.path_key, wanted=spec.wanted(named), quiet=True)
    except InputError:  # the files leave the choice open, and this run has made it
        wanted = list(files)
    kept = {*map(identity_of, wanted)}
    kept -= {identity_of(file) for other in spec.held_out_sets for file in held_out_files(other, spec)}
    return checked_exclusions(spec, [identity_of(file) not in kept for file in files])
