"""Reads runs from a sweep's folder."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from torchtitan.errors import InputError
from torchtitan.observe.record import RunRecord
from torchtitan.observe.report.history import number
from torchtitan.observe.sweep_record import SEED, Trial, read_sweep
from torchtitan.scaling.runs import MAX_EPOCHS, Result, Runs, best_runs, listed

_ROUNDING = 0.02  # a budget is rounded up to a whole step, which follows the batch
_LADDER_KEYS = (SEED, "model.flavor", "training.steps", "training.total_tokens", "training.tokens_per_parameter")
_DATA_KEYS = ("data.", "phases", "training.dataset", "training.seq_len", "model.tokenizer_path")


def read_trials(folder: Path) -> Runs:
    trials = read_sweep(folder)
    notes = []
    if unfinished := [trial.info.name for trial in trials if trial.result is None]:
        notes.append(f"Not finished, and left out until `torchtitan sweep` has run them: {listed(unfinished)}.")
    finished = [trial for trial in trials if trial.loss is not None]
    _check_comparable(folder, finished)
    if any(trial.result and trial.result.loss_kind == "training" for trial in finished):
        notes.append("These are training losses, which repeated data lowers. Set validation.enable for held-out ones.")
    if any(trial.info.active_parameters < trial.info.parameters for trial in trials):
        notes.append("N counts every expert, and the FLOPs count those that a token goes to.")
    if keys := _other_keys(finished):
        notes.append(f"Besides their sizes and budgets, the trials differ in {listed(keys)}.")
    epochs = [(trial.info, _epochs(trial)) for trial in finished]
    if repeating := [info.name for info, count in epochs if count > MAX_EPOCHS]:
        notes.append(f"Over {MAX_EPOCHS} epochs of the same data, which bends the law: {listed(repeating)}.")
    runs = best_runs(str(folder), [_result(trial) for trial in trials if trial.result], notes, _ROUNDING)
    epoch_tokens = min((info.tokens / count for info, count in epochs if count), default=None)
    return dataclasses.replace(runs, epoch_tokens=epoch_tokens)


def _other_keys(trials: Sequence[Trial]) -> list[str]:
    """Returns the keys whose values differ between trials. A whole number in `[model]` counts as a size."""
    settings = [trial.info.settings for trial in trials]
    keys = {
        key for own in settings for key, value in own.items() if not (key.startswith("model.") and type(value) is int)
    }
    return sorted(key for key in keys - {*_LADDER_KEYS} if len({repr(own.get(key)) for own in settings}) > 1)


def _epochs(trial: Trial) -> float:
    """Returns the epochs of the trial's most repeated source, or 0 if its record has none."""
    row = RunRecord(trial.folder).last_row()
    counts = (number(value) for name, value in row.items() if name.startswith("data/") and name.endswith("/epochs"))
    return max((count for count in counts if count > 0), default=0)


def _result(trial: Trial) -> Result:
    info = trial.info
    setting = json.dumps({key: value for key, value in info.settings.items() if key != SEED}, sort_keys=True)
    loss = math.nan if trial.loss is None else trial.loss
    return Result(info.name, info.parameters, info.tokens, info.flops, loss, setting)


def _check_comparable(folder: Path, trials: Sequence[Trial]) -> None:
    def scored_on(trial: Trial) -> str:
        data = {key: value for key, value in trial.info.settings.items() if key.startswith(_DATA_KEYS)}
        return (trial.result and trial.result.held_out) or json.dumps(data, sort_keys=True)

    if other := next((trial for trial in trials if scored_on(trial) != scored_on(trials[0])), None):
        raise InputError(
            f"{folder} has losses on different held-out sets, which do not compare: those of {trials[0].info.name} "
            f"and {other.info.name}. Give every trial the same validation data, tokenizer, training.seq_len and "
            "data.document_masking. With validation.steps, the set also follows the batch."
        )
