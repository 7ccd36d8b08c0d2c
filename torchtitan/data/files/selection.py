"""The local files of a source, less those that a held-out set names."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchtitan.config.schema import DataConfig
from torchtitan.data.files.listing import files_at, find_files, identity_of, mask_of
from torchtitan.data.old_files import old_files
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.locations import HubName, is_url


def local_files(spec: SourceSpec, named: HubName | None, data: DataConfig, quiet: bool = False) -> list[Path]:
    """`named` is the hub dataset that they are a copy of."""
    assert spec.path
    if spec.old_files:
        return old_files(spec, named, data.keep_duplicate_files)
    files = find_files(spec.path, spec.path_key, None, data.keep_duplicate_files, spec.wanted(named), quiet)
    for other in spec.without:
        if held_out := {identity_of(file) for file in held_out_files(other, spec)}:
            shared = {file for file in files if identity_of(file) in held_out}
            note_held_out(spec, other, sorted(map(str, shared)), len(files), quiet)
            files = [file for file in files if file not in shared]
    return files


def held_out_files(spec: SourceSpec, trained: SourceSpec) -> Iterable[Path]:
    """Those on this machine. A set that is missing or unclear is reported when it is opened."""
    path = (spec.path or "").removeprefix("file://")
    if not path or is_url(path) or spec.hub_name:
        return []
    if spec.name in REGISTERED and (os.path.isdir(path) or path == trained.path):  # its loader may take a part
        return []
    try:
        return find_files(path, spec.path_key, wanted=spec.wanted(spec.named), quiet=True)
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
        logger.warning(f"Leaving out {len(shared):,} files of {spec.label} that {key} holds out, such as {shared[0]}.")


def excluded_indices(spec: SourceSpec, named: HubName | None, files: Sequence[Path]) -> frozenset[int]:
    """Returns the places among a run's `old_files` of those that a new run would leave out."""
    if not (spec.path and spec.old_files) or spec.held_out or (spec.split and spec.split.held_out):
        return frozenset()
    try:
        wanted = find_files(spec.path, spec.path_key, wanted=spec.wanted(named), quiet=True)
    except InputError:  # the files leave the choice open, and this run has made it
        wanted = list(files)
    kept = {*map(identity_of, wanted)}
    kept -= {identity_of(file) for other in spec.without for file in held_out_files(other, spec)}
    return checked_exclusions(spec, [identity_of(file) not in kept for file in files])


class AllHeldOutError(InputError):
    """Of a source that a resumed run has been training on."""


def checked_exclusions(spec: SourceSpec, is_passed_over: Sequence[bool]) -> frozenset[int]:
    """Returns the places of the files that a resumed source passes over, and refuses if that is all of them."""
    if all(is_passed_over):
        raise AllHeldOutError(
            f"Every file that this run reads of {spec.label} is held out, so nothing is left to train on. To go on "
            "training on them, name other data in [validation]; the run then resumes where it was."
        )
    return frozenset(place for place, flag in enumerate(is_passed_over) if flag)


def difference_from_old(spec: SourceSpec, named: HubName | None, data: DataConfig) -> str | None:
    """What a new run would use that one with `old_files` does not, as the rest of "A new run would".

    It is empty if they differ only in files that are passed over, and None if they do not differ.
    """
    try:
        old = old_files(spec, named, data.keep_duplicate_files)
    except InputError:
        return None
    try:
        new = local_files(spec, named, data, quiet=True)
    except InputError as error:
        return f"be refused ({str(error).rstrip('.')})"
    changes = {"also read": sorted({*new} - {*old}), "apply the loss masks of": [file for file in new if mask_of(file)]}
    parts = [f"{verb} {len(files):,} files, such as {files[0]}" for verb, files in changes.items() if files]
    return ", and ".join(parts) if parts or old != new else None
