"""Keeps a second job out of a job's checkpoint folder and dump folder."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchtitan.errors import InputError
from torchtitan.runtime.attempt_record import current_launch
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder
from torchtitan.storage.lease import Holder
from torchtitan.storage.locks import holding_folder

LOCK = ".checkpoint-lock"

ClaimCheck = Callable[[], None]  # raises if another job has taken the folder


class FolderLock(NamedTuple):
    """A folder has one lock file for each key of the configuration that may name it."""

    key: str
    file: str
    at_stake: str  # what a second job would replace


CHECKPOINTS, RECORD = FolderLock("checkpoint.folder", LOCK, "saves"), FolderLock("job.dump_folder", ".lock", "record")


@contextlib.contextmanager
def claimed(folder: Folder) -> Iterator[ClaimCheck]:
    """Holds a checkpoint folder. One that cannot be written is refused."""
    with contextlib.ExitStack() as stack:
        with reported_as(InputError, f"Cannot write to checkpoint.folder, {folder}"):
            check = stack.enter_context(held(folder, CHECKPOINTS))
        yield check


def held(
    folder: Folder, lock: FolderLock, is_unchanged: Callable[[], bool] = lambda: False
) -> contextlib.AbstractContextManager[ClaimCheck]:
    """Holds the folder for this launch, and refuses one that another job holds."""

    def in_use(holder: Holder | None) -> InputError:
        who = f" (process {holder.pid} on {holder.host})" if holder else ""
        return InputError(
            f"{lock.key}, {folder}, is in use by a running job{who}, whose {lock.at_stake} this one would replace. "
            f"Stop that job, or choose another {lock.key}."
        )

    return holding_folder(folder, lock.file, current_launch(), in_use, is_unchanged)
