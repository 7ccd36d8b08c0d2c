"""Describes the checkpoints under a folder."""

import re
from dataclasses import dataclass, field

from torchtitan.checkpoint.format.manifest import Damaged, find_damage, read_manifest
from torchtitan.checkpoint.select import checkpoints_under
from torchtitan.checkpoint.store import owner_of
from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, open_folder


@dataclass(frozen=True)
class CheckpointInfo:
    path: str
    step: int | None
    kind: str
    bytes: int
    saved_at: str | None = None
    verified: bool = False
    damage: list[str] = field(default_factory=list)
    weights_digest: str | None = None


def survey(location: str, check: bool) -> list[CheckpointInfo]:
    """`location` is a dump folder, its checkpoint folder, or one checkpoint. `check` reads every byte."""
    folder = open_folder(location)
    with reported_as(InputError, f"Cannot read {folder}"):
        if owner_of(folder) != "other":
            return [_describe(folder, check)]
        if inside := checkpoints_under(folder).all:
            return [_describe(each, check) for each in inside]
    raise InputError(f"{folder} is not a checkpoint and holds none. Give a dump folder, or a step-N folder.")


def _describe(folder: Folder, check: bool) -> CheckpointInfo:
    named, size = re.match(r"step-(\d+)", folder.name), sum(folder.list().values())
    step = int(named[1]) if named else None
    if owner_of(folder) == "torchtitan":
        return CheckpointInfo(str(folder), step, "from PyTorch's torchtitan", size)
    try:
        manifest = read_manifest(folder)
    except Damaged as damage:
        return CheckpointInfo(str(folder), step, "unknown", size, damage=[damage.fault])
    faults = find_damage(folder, manifest) if check else []
    return CheckpointInfo(
        str(folder), manifest.step, manifest.kind, size, manifest.saved_at, check, faults, manifest.weights_digest
    )
