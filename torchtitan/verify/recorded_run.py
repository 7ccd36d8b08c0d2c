"""Finds what a run has recorded of the steps after one of its checkpoints. It only reads."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.select import read_summary
from torchtitan.checkpoint.state import State
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.observe.continuation import ResumedRun, is_same_row, leads_to, shapes_curve
from torchtitan.observe.record import METRICS, Row, RunRecord, records_in
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, LocalFolder, open_folder
from torchtitan.storage.locations import user_path

_SAVE = re.compile(r"step-(\d{1,18})(\.[a-z]+(-\d+)?)?", re.ASCII)  # also one that a rewind has set aside


class Resume(NamedTuple):
    """A launch that differed from the one before it."""

    changes: dict[str, Any]
    platform: dict[str, str]


@dataclass(frozen=True)
class RecordedRun:
    metrics: Path
    last: int  # the last step to replay
    rows: dict[int, Row]
    saves: dict[int, Folder]  # the checkpoints of those rows that still exist
    resumes: dict[int, Resume]  # by the step that each went on from


def find_recorded_run(checkpoint: Folder, state: State, steps: int, dumps: Sequence[str]) -> RecordedRun:
    """Looks in `dumps`, then in the folders above the checkpoint, and then where the run wrote its record.

    After a rewind, several records may go on from the checkpoint. It takes the newest.
    """
    assert state.progress
    done, saved = state.progress.step, ResumedRun(state.progress.step, state.progress.row or {}, state.settings)
    above = checkpoint.path.resolve().parents if isinstance(checkpoint, LocalFolder) else []
    places = [*map(user_path, dumps), *above, user_path(state.settings.get("job.dump_folder", "."))]
    found = None
    for place in places:
        with contextlib.suppress(PermissionError):  # a folder above may be closed to this user
            records = [record for record in records_in(place) if leads_to(record, saved)]
            found = next((each for each in records if each.last_row().get("step", 0) > done), None)
            if found:
                break
            if records:
                raise InputError(
                    f"{records[0].path(METRICS)} has no step after {done:,}, so there is nothing to compare with. "
                    "Replay from an earlier checkpoint."
                )
    if found is None:
        raise InputError(
            f"Found no record of the run that saved {checkpoint}, so there is nothing to compare with. Give the folder "
            f"that holds its {METRICS} as --job.dump_folder."
        )
    with reported_as(InputError, f"Cannot read {found.path(METRICS)}"):
        rows, last = _rows_after(found, done, steps)
    stores = [open_folder(state.settings.get("checkpoint.folder", "checkpoint"), under=str(found.folder))]
    stores.append(_parent(checkpoint))
    return RecordedRun(found.path(METRICS), last, rows, _saves_of(rows, stores), _resumes(found, state, last))


def _rows_after(record: RunRecord, done: int, steps: int) -> tuple[dict[int, Row], int]:
    """Returns the rows of those steps, without any that a resume went back over, and the last step to replay."""
    rows: dict[int, Row] = {}
    end, beyond = done, None
    for row in record.rows():
        end = row["step"]
        while rows and next(reversed(rows)) >= end:
            rows.popitem()
        if done < end <= done + steps:
            rows[end] = {name: value for name, value in row.items() if "/" not in name}
        beyond = None if end <= done + steps else min(end, beyond or end)
    if not rows:
        raise InputError(
            f"{record.path(METRICS)} has no row for steps {done + 1:,} to {done + steps:,}, so there is nothing to "
            f"compare with. Its next is of step {beyond or end:,}: use --steps {(beyond or end) - done}."
        )
    if end < done + steps:
        logger.warning(f"note: the record ends with step {end:,}, and so does the replay.")
    return rows, min(end, done + steps)


def _parent(folder: Folder) -> Folder:
    if isinstance(folder, LocalFolder):
        return LocalFolder(str(folder.path.resolve().parent))
    return open_folder(folder.location.rpartition("/")[0])


def _saves_of(rows: dict[int, Row], stores: Sequence[Folder]) -> dict[int, Folder]:
    """A checkpoint is known by the row that it holds, since other runs may have saved the same steps there."""
    saves = {}
    for store in stores:
        # The record may name a store that only the run could reach.
        with contextlib.suppress(InputError), reported_as(InputError, f"Cannot read {store}"):
            for name in store.names():
                if (match := _SAVE.fullmatch(name)) and (step := int(match[1])) in rows and step not in saves:
                    with contextlib.suppress(Damaged):
                        progress = read_summary(store / name, list_files=False).state.progress
                        if progress and is_same_row(progress.row or {}, rows[step]):
                            saves[step] = store / name
    return saves


def _resumes(record: RunRecord, state: State, last: int) -> dict[int, Resume]:
    assert state.progress
    if record.info is None:
        scalars = {key: value for key, value in record.settings.items() if not isinstance(value, list)}
        if changed := [
            key for key, now in scalars.items() if shapes_curve(key) and state.settings.get(key, now) != now
        ]:
            logger.warning(
                f"note: the run changed {', '.join(changed)} after this checkpoint, and its record does not say when. "
                "The replay keeps the checkpoint's values."
            )
        return {}
    launches = [each for each in record.info.launches if state.progress.step < each.first_step <= last]
    return {each.first_step - 1: Resume(record.changed_by(each), each.platform) for each in launches}
