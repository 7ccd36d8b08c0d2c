"""A job's `step-N` folders: which there are, which are ours, and which may go."""

import contextlib
import itertools
import re
from typing import Literal

from torchtitan.checkpoint.folders import Folder
from torchtitan.checkpoint.native.manifest import MANIFEST, METADATA, read_manifest
from torchtitan.checkpoint.state import STATE
from torchtitan.errors import RunError
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance

_STEP = re.compile(r"step-(0|[1-9]\d{0,17})", re.ASCII)

Owner = Literal["ours", "torchtitan", "other"]


def owner_of(folder: Folder) -> Owner:
    """A checkpoint that has lost files is still recognised as ours, so that it counts as damaged and not foreign."""
    if folder.is_scratch():
        return "other"
    names = folder.names()
    advance()
    own = sum(name in names for name in (MANIFEST, STATE))
    if own == 2 or (own and any(name == METADATA or name.endswith(".distcp") for name in names)):
        return "ours"
    return "torchtitan" if METADATA in names else "other"


class Store:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def __getitem__(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def numbers(self) -> list[int]:
        """Of all that is named like a step, oldest first. Unlike the rest, it looks into none of them."""
        return sorted(int(match[1]) for name in self.folder.names() if (match := _STEP.fullmatch(name)))

    def owners(self) -> dict[int, Owner]:
        """Oldest first."""
        return {step: owner_of(self[step]) for step in self.numbers()}

    def steps(self) -> list[int]:
        return [step for step, owner in self.owners().items() if owner == "ours"]

    def prepare(self) -> None:
        """Clears away what killed saves and removals have left, and shows that a save could be written."""
        for name in list(self.folder.names()):
            if (name.startswith(".step-") or _STEP.fullmatch(name)) and (self.folder / name).is_scratch():
                (self.folder / name).remove()
        trial = self[10**17]
        trial.begin()
        trial.draft.remove()

    def set_aside(self, step: int, reason: str) -> None:
        """Under a name that no job loads or removes."""
        taken = self.folder.names()
        names = (f"step-{step}.{reason}" + f"-{number}" * (number > 1) for number in itertools.count(1))
        name = next(name for name in names if name not in taken)
        self[step].move_to(self.folder / name)
        logger.warning(f"Set {self[step]} aside as {name}.")

    def set_aside_after(self, step: int) -> None:
        for later in reversed(self.numbers()):
            if later > step and owner_of(self[later]) == "ours":
                self.set_aside(later, "rewound")

    def retain(self, count: int) -> None:
        """Keeps the newest `count`. The seed, and the newest that a job can resume from, stay in any case."""
        kinds = {}
        for step in filter(None, self.steps()):
            with contextlib.suppress(RunError):  # what is damaged, or of a newer version, neither counts nor goes
                kinds[step] = read_manifest(self[step]).kind
        resumable = max((step for step, kind in kinds.items() if kind == "whole"), default=None)
        for step in list(kinds)[:-count]:
            if step != resumable:
                self[step].remove()
