"""Finds the checkpoints of a run from its dump folder or its checkpoint folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import tomli

from torchtitan.checkpoint.format.manifest import Damaged, read_manifest
from torchtitan.checkpoint.select import read_summary
from torchtitan.checkpoint.store import Store, owner_of
from torchtitan.storage.folders import Folder, LocalFolder, open_folder

_CONFIG = "config.toml"


class RunCheckpoints(NamedTuple):
    """Each list has the oldest first."""

    steps: list[Folder]
    last_saves: list[Folder]

    @property
    def all(self) -> list[Folder]:
        return self.steps + self.last_saves


def newest_under(folder: Folder) -> Folder | None:
    """The highest step or the latest last save, whichever was saved later.

    Several runs may share a checkpoint folder, so a dump folder prefers what its own jobs have saved.
    """
    found = checkpoints_under(folder)
    own = next((each for each in reversed(found.last_saves) if _may_be_of_run(each, folder)), None)
    candidates = [*([own] if own else found.last_saves[-1:]), *found.steps[-1:]]
    candidates = [each for each in candidates if _may_be_of_run(each, folder)] or candidates
    if len(candidates) < 2:
        return next(iter(candidates), None)
    return max(candidates, key=lambda each: read_manifest(each).saved_at)


def checkpoints_under(folder: Folder) -> RunCheckpoints:
    for store in (Store(folder), *_recorded_store(folder), Store(folder / "checkpoint")):
        last_saves = [each for last in store.last_stores() for each in _finished(last)]
        if not str(store.folder).startswith(str(folder)):  # other runs may have used it too
            last_saves = [each for each in last_saves if _may_be_of_run(each, folder)]
        if (found := RunCheckpoints(_finished(store), last_saves)).all:
            return found
    return RunCheckpoints([], [])


def _finished(store: Store) -> list[Folder]:
    return [store[step] for step, owner in store.owners().items() if owner != "other"]


def _recorded(dump: Folder, section: str, key: str) -> str | None:
    """A setting of the run, if this is its dump folder."""
    if isinstance(dump, LocalFolder) and _CONFIG in dump.names():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a file of the user's own
            return str(tomli.loads(dump.read(_CONFIG).decode())[section][key])
    return None


def _recorded_store(dump: Folder) -> list[Store]:
    location = _recorded(dump, "checkpoint", "folder")
    return [Store(open_folder(location, under=dump.location))] if location else []


def _may_be_of_run(checkpoint: Folder, dump: Folder) -> bool:
    recorded = _recorded(dump, "job", "dump_folder")
    if recorded is None or owner_of(checkpoint) != "ours":
        return True
    try:
        settings = read_summary(checkpoint, list_files=False).state.settings
    except Damaged:  # opening it will name the damage
        return True
    return Path(settings.get("job.dump_folder", recorded)).resolve() == Path(recorded).resolve()
