"""Finds the runs that others branched from, so that the report can draw each branch from its parent."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from torchtitan.errors import InputError
from torchtitan.observe.record import METRICS, ParentInfo, RunInfo, records_in
from torchtitan.observe.report.history import History, read_history


def with_parents(runs: Sequence[History]) -> list[History]:
    """Links each branch to its parent. Returns the runs, followed by the parents that were found beside them."""
    found = list(runs)
    for run in found:  # it grows, since a parent may be a branch too
        if run.info and (origin := run.info.parent):
            run.parent = next((each for each in found if _is_parent(each.info, origin)), None)
            if run.parent is None and (parent := _read_parent(origin, run.folder)):
                run.parent = parent
                found.append(parent)
    return found


def _is_parent(info: RunInfo | None, origin: ParentInfo) -> bool:
    if info is None or origin.run_id is None:
        return False
    return info.run_id == origin.run_id or origin.step <= info.ancestors.get(origin.run_id, -1)


def _read_parent(origin: ParentInfo, branch: Path) -> History | None:
    """Looks where the parent ran, and beside the branch, in case both have moved."""
    for folder in (Path(origin.folder), branch.absolute().parent / Path(origin.folder).name):
        with contextlib.suppress(OSError, InputError):
            for record in records_in(folder):
                if _is_parent(record.info, origin):
                    return read_history(str(record.path(METRICS) if record.number else folder))
    return None
