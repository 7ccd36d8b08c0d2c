"""Describes the checkpoints under a folder."""

import contextlib
import re
from dataclasses import dataclass, field, replace

from torchtitan.checkpoint.format.manifest import Damaged, find_damage, read_manifest
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.select import checkpoints_under, read_summary
from torchtitan.checkpoint.state import Base
from torchtitan.checkpoint.store import owner_of
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, open_folder

_BASE = "base of the adapters"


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

    @property
    def is_on_hub(self) -> bool:
        return self.kind == _BASE and hub.is_hub_id(self.path)


def survey(location: str, check: bool, config: Config | None = None) -> list[CheckpointInfo]:
    """`location` is a dump folder, its checkpoint folder, or one checkpoint.

    `check` reads every byte, and those of the base of any adapters, which `config` may help to find.
    """
    folder = open_folder(location)
    with reported_as(InputError, f"Cannot read {folder}"):
        folders = [folder] if owner_of(folder) != "other" else checkpoints_under(folder).all
        found = [_describe(each, check) for each in folders]
    if not found:
        raise InputError(f"{folder} is not a checkpoint and holds none. Give a dump folder, or a step-N folder.")
    bases: dict[Base, CheckpointInfo] = {}
    for each, info in zip(folders, found, strict=True):
        if info.verified and not info.damage and (base := _base_of(each)) and base not in bases:
            bases[base] = _check_base(each, base, config or Config())
    return [*{info.path: info for info in bases.values()}.values(), *found]


def _base_of(folder: Folder) -> Base | None:
    with contextlib.suppress(Damaged), reported_as(InputError, f"Cannot read {folder}"):
        adapters = read_summary(folder, list_files=False).state.adapters
        return adapters.base if adapters else None
    return None


def _check_base(folder: Folder, base: Base, config: Config) -> CheckpointInfo:
    """Finds the base as a resume does. One on the hub is not fetched, since its commit cannot change."""
    from torchtitan.checkpoint.open import open_native, with_base  # which imports torch
    from torchtitan.runtime.world import single_process_world

    info = CheckpointInfo(base.location, None, _BASE, 0, weights_digest=base.digest)
    if not config.lora.base_path and hub.is_hub_id(base.location):
        return info
    world = single_process_world()
    try:
        opened = with_base(open_native(folder, world), config, world).base
    except (InputError, Damaged) as error:
        return replace(info, damage=[str(error)])
    assert opened
    place = open_folder(opened.address) if not hub.is_hub_id(opened.address) else None
    with reported_as(InputError, f"Cannot read {opened.name}"):
        if place and owner_of(place) == "ours":  # its files hold more than the digest covers
            return replace(_describe(place, check=True), step=None, kind=_BASE, weights_digest=base.digest)
        return replace(info, path=opened.address, bytes=sum(place.list().values()) if place else 0, verified=True)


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
