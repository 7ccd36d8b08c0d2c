"""Decides which record in a dump folder a launch continues, if any."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan.config.public import public_settings
from torchtitan.observe.record import Row, RunRecord, records_in, without_none

# These keys decide how a curve is computed and where it goes, and not what it is.
_SAME_CURVE = (
    *("job.", "metrics.", "profiling.", "comm.", "fault_tolerance.", "checkpoint.", "data.cache_dir"),
    *("parallelism.", "activation_checkpoint.", "compile.", "training.local_batch_size", "training.enable_cpu_offload"),
    "training.stop_at_step",
)
_SOURCE_OF_WEIGHTS = ("checkpoint.initial_load_", "checkpoint.exclude_from_loading", "checkpoint.grow_layers")
_SEED = "debug.seed"


@dataclass(frozen=True)
class ResumedRun:
    """What a checkpoint or a snapshot says of the run that saved it."""

    step: int
    row: Row  # a snapshot has only a part of one
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class RecordContinuation:
    """Says which run a launch belongs to, and where that run's earlier rows are."""

    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    earlier: RunRecord | None = None  # holds the rows before this launch's
    in_place: bool = False  # the launch appends to the current record. Otherwise that record is set aside.
    retries: bool = False  # the current record is of this same job, which has nothing to resume from


def curve_changes(record: RunRecord, config_toml: str) -> list[str]:
    """Names the keys for which that configuration gives another curve than the record's."""
    return [key for key in record.changes(config_toml) if shapes_curve(key)]


def shapes_curve(key: str) -> bool:
    return key.startswith(_SOURCE_OF_WEIGHTS) or not key.startswith(_SAME_CURVE)


def own_record(folder: Path, resumed: ResumedRun) -> RunRecord | None:
    """Finds the newest record that holds the steps up to a checkpoint."""
    return next((record for record in records_in(folder) if leads_to(record, resumed)), None)


def leads_to(record: RunRecord, resumed: ResumedRun) -> bool:
    """Whether the record holds the steps up to that checkpoint."""
    if run_id := resumed.row.get("run_id"):
        info = record.info
        return info is not None and (info.run_id == run_id or resumed.step <= info.ancestors.get(run_id, -1))
    # A checkpoint from before runs had ids is known by its row, whose timing no other run repeats.
    logged = False
    for row in record.rows_backwards():
        if is_same_row(row, resumed.row):
            return True
        logged |= row["step"] == resumed.step
    if record.info or (logged and "step" in resumed.row):
        return False
    # The job died between the save and its row.
    own, saved = record.settings, public_settings(resumed.settings)
    keys = [key for key in own if key in saved and not key.startswith(_SAME_CURVE)]
    return _SEED in keys and all(own[key] == without_none(saved[key]) for key in keys)


def is_same_row(first: Row, second: Row) -> bool:
    return all(first.get(name) == second.get(name) for name in ("step", "loss", "step_seconds"))


def continuation_of_resume(
    folder: Path, config_toml: str, resumed: ResumedRun, done: int, rewinds: bool, recovering: bool
) -> RecordContinuation:
    """Chooses the record of a launch that resumes after step `done`.

    `rewinds` says that `checkpoint.load_step` chose that step.
    """
    earlier = own_record(folder, resumed)
    if earlier is None:
        return (
            RecordContinuation(resumed.row["run_id"])
            if resumed.row.get("run_id") and not rewinds
            else RecordContinuation()
        )
    if earlier.last_row().get("step", 0) > done:
        # The later rows may be replaced only by the same steps, done again after a failure.
        new_rewind = rewinds and earlier.settings.get("checkpoint.load_step") != done
        is_same_job = recovering or not (new_rewind or curve_changes(earlier, config_toml))
        if earlier.number or not is_same_job:
            return RecordContinuation(earlier=earlier)
    return _continuing(earlier)


def continuation_of_new_start(
    folder: Path, config_toml: str, seed_drawn: bool, saves: bool, recovering: bool
) -> RecordContinuation:
    """Chooses the record of a launch with no checkpoint, which may be a job that died before its first save."""
    current = RunRecord(folder)
    free = {_SEED} if seed_drawn else set()
    if current.config_toml is None or set(curve_changes(current, config_toml)) - free:
        return RecordContinuation()
    if recovering or not current.last_row():
        return _continuing(current)
    changed = current.changes(config_toml).keys()
    if saves and not changed:
        return _continuing(current)
    return RecordContinuation(retries=saves and changed <= free)  # another seed gives another curve


def _continuing(record: RunRecord) -> RecordContinuation:
    in_place = record.number is None
    return (
        RecordContinuation(record.info.run_id, record, in_place)
        if record.info
        else RecordContinuation(earlier=record, in_place=in_place)
    )
