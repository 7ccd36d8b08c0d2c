"""The local files of a source, less those that a held-out set names."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchtitan.config.schema import DataConfig
from torchtitan.data.files.listing import (
    files_at,
    find_files,
    identity_of,
)
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.storage.locations import HubName, is_url


def local_files(spec: SourceSpec, named: HubName | None, data: DataConfig, quiet: bool = False) -> list[Path]:
    """Returns the files that a source reads. `named` is the hub dataset that they are a copy of."""
    assert spec.path
    if spec.overrides.files:
        return list(spec.overrides.files)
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
