"""Finds the checkpoints of a run from its dump folder or its checkpoint folder."""

import contextlib
from typing import NamedTuple

import tomli

from torchtitan.checkpoint.folders import Folder, LocalFolder, open_folder
from torchtitan.checkpoint.native.manifest import Damaged, read_manifest
from torchtitan.checkpoint.native.store import Store
from torchtitan.checkpoint.select import read_summary

_CONFIG = "config.toml"


class RunCheckpoints(NamedTuple):
    """Each list has the oldest first."""

    steps: list[Folder]
    last_saves: list[Folder]

    @property
    def all(self) -> list[Folder]:
        return self.steps + self.last_saves

    def newest(self) -> Folder | None:
        """The highest step or the latest last save, whichever was saved later."""
        if not (self.steps and self.last_saves):
            return next(reversed(self.all), None)
        return max(self.last_saves[-1], self.steps[-1], key=lambda folder: read_manifest(folder).saved_at)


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
    try:
        settings = read_summary(checkpoint, list_files=False).state.settings
    except Damaged:  # opening it will name the damage
        return True
    return settings.get("job.dump_folder") == _recorded(dump, "job", "dump_folder")
