"""Lists a job's `step-N` folders and last saves, sets them aside and removes them."""

import contextlib
import itertools
import re
from typing import Literal

from torchtitan.checkpoint.format.manifest import MANIFEST, METADATA, Damaged, Kind, read_manifest
from torchtitan.checkpoint.state import STATE
from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.storage.folders import Folder, LocalFolder

_STEP = re.compile(r"step-(0|[1-9]\d{0,17})", re.ASCII)
_LAST = re.compile(r"last-([1-9]\d{0,17})", re.ASCII)
_REMOVING = ".removing"  # marks a checkpoint whose own files are being removed from among a user's
_AUDITED = ".audited"  # names the newest checkpoint that an audit has vouched for

Owner = Literal["ours", "torchtitan", "other"]


def owner_of(folder: Folder) -> Owner:
    """A checkpoint that has lost files is still recognised as ours, so that it counts as damaged and not foreign."""
    if folder.is_scratch():
        return "other"
    names = folder.names()
    advance()
    if _REMOVING in names:
        return "other"
    own = sum(name in names for name in (MANIFEST, STATE))
    if own == 2 or (own and any(name == METADATA or name.endswith(".distcp") for name in names)):
        return "ours"
    return "torchtitan" if METADATA in names else "other"


class CheckpointStore:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def __getitem__(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def numbers(self) -> list[int]:
        """Lists all that is named like a step, oldest first, without looking into any of it."""
        return sorted(int(match[1]) for name in self.folder.names() if (match := _STEP.fullmatch(name)))

    def owners(self) -> dict[int, Owner]:
        """Says which program has written each step, oldest first."""
        return {step: owner_of(self[step]) for step in self.numbers()}

    def steps(self) -> list[int]:
        return [step for step, owner in self.owners().items() if owner == "ours"]

    def last_stores(self) -> list["CheckpointStore"]:
        """Each holds the last save of one launch with `checkpoint.enable` unset. The oldest comes first."""
        return [CheckpointStore(self.folder / f"last-{number}") for number in self._last_numbers()]

    def new_last_store(self) -> "CheckpointStore":
        return CheckpointStore(self.folder / f"last-{max(self._last_numbers(), default=0) + 1}")

    def _last_numbers(self) -> list[int]:
        return sorted(int(match[1]) for name in self.folder.names() if (match := _LAST.fullmatch(name)))

    def scratch(self) -> list[Folder]:
        """Lists the folders that killed saves and removals have left."""
        names = [name for name in self.folder.names() if name.startswith(".step-") or _STEP.fullmatch(name)]
        own = [self.folder / name for name in names if (self.folder / name).is_scratch()]
        return own + [folder for store in self.last_stores() for folder in store.scratch()]

    def clear_scratch(self) -> None:
        """Removes what unfinished saves have left. A save under way looks the same, so claim the folder first."""
        for folder in self.scratch():
            folder.remove()
        for step in self.numbers():
            if _REMOVING in self[step].names():
                with contextlib.suppress(Damaged):
                    _remove_own_files(self[step])

    def set_aside(self, step: int, reason: str) -> None:
        """Moves a step to a name that no job loads or removes."""
        taken = self.folder.names()
        plain = f"step-{step}.{reason}"
        names = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken)
        self[step].move_to(self.folder / name)
        logger.warning(f"Set {self[step]} aside as {name}.")

    def set_aside_after(self, step: int) -> None:
        for later in reversed(self.numbers()):
            if later > step and owner_of(self[later]) == "ours":
                self.set_aside(later, "rewound")

    def set_aside_suspects(self, audited: int) -> None:
        """Weights alone are never in doubt, since only a last step saves them, after its audit."""
        for step in reversed(self.steps()):
            if step > audited and self._kind(step) != "weights":
                self.set_aside(step, "suspect")

    def mark_audited(self, audited: int) -> int:
        """Marks the newest step up to `audited` that a job can resume from, and returns it, or 0.

        A checkpoint knows only of the audits before it, so a job that resumes from it would otherwise doubt it again.
        """
        for step in reversed(self.numbers()):
            if step <= audited and owner_of(self[step]) == "ours" and self._kind(step) == "whole":
                self.folder.put(_AUDITED, self._identity(step))
                return step
        return 0

    def is_marked_audited(self, step: int) -> bool:
        return self.folder.get(_AUDITED) == self._identity(step)

    def _identity(self, step: int) -> bytes:
        return f"step-{step} {read_manifest(self[step]).weights_digest}\n".encode()

    def retain(self, count: int, passed: int = 0) -> None:
        """Keeps the newest `count`. The seed, and the newest that a job can resume from, stay in any case.

        So does step `passed`, to which a job goes back if its next audit fails.
        """
        # What is damaged, or of a newer version, neither counts nor goes.
        kinds = {step: kind for step in self.steps() if step and (kind := self._kind(step))}
        resumable = max((step for step, kind in kinds.items() if kind == "whole"), default=None)
        for step in list(kinds)[:-count]:
            if step not in (resumable, passed):
                _remove_own_files(self[step])

    def _kind(self, step: int) -> Kind | None:
        with contextlib.suppress(RunError):
            return read_manifest(self[step]).kind
        return None


def _remove_own_files(folder: Folder) -> None:
    """Removes a checkpoint. A file that its manifest does not list, or lists with another length, stays where it is."""
    sizes = folder.list()
    files = read_manifest(folder).files if MANIFEST in sizes else {}
    own = [name for name, checksum in files.items() if sizes.get(name) == checksum.size]
    others = sorted(set(folder.names()) - {*own, MANIFEST, _REMOVING})
    if not others or (isinstance(folder, LocalFolder) and folder.path.is_symlink()):
        folder.remove()
        return
    with folder.writing(_REMOVING):
        pass
    # In this order, the next job can finish what a kill has cut short.
    for names in (own, sizes.keys() & {MANIFEST}, [_REMOVING]):
        folder.remove_files(names)
    logger.info(f"Removed the checkpoint in {folder}, and left {', '.join(others)}, which no save wrote.")
