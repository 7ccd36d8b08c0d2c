"""Writes what a sweep's folder holds beside its trials: their list, and the best one's settings."""

import contextlib
from pathlib import Path

import tomli_w

from torchtitan.config.keys import flatten, is_set, nest
from torchtitan.config.public import public_config
from torchtitan.errors import InputError
from torchtitan.models.base_sizes import base_keys
from torchtitan.observe.record import read_config_text, without_none
from torchtitan.observe.sweep_record import BEST, SEED, SWEEP, SweepInfo, read_sweep_info, read_trial, write_stored
from torchtitan.observe.sweep_results import Results
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.sweep.trials import PlannedTrial, Sweep

_BEST_HEADER = (
    "# The settings of a sweep's best trial. The sweep rewrites this file, so let a job extend a copy of it.\n"
)


def checked_trials(sweep: Sweep, only: int | None) -> list[PlannedTrial]:
    """Checks every trial and lists them in the folder. Returns them all, or the one with the index `only`.

    The tasks of an array need not each check every trial again, so one whose own trial is unchanged trusts the list.
    """
    if only is not None and only >= len(sweep):
        raise InputError(f"--trial {only} is not in this sweep, whose trials are 0 to {len(sweep) - 1}.")
    best, listed = sweep.folder / BEST, read_sweep_info(sweep.folder)
    if best.exists() and not read_config_text(best).startswith(_BEST_HEADER):
        raise InputError(f"No sweep wrote {best}, and this one would replace it. Choose another job.dump_folder.")
    if only is not None and listed and listed.checked == sweep.digest:
        trial = sweep.plan(only)
        if trial.info in listed.trials[only : only + 1]:
            return [trial]
    trials = sweep.plan_all()
    if (info := SweepInfo(checked=sweep.digest, trials=[trial.info for trial in trials])) != listed:
        with _writing(sweep.folder):
            write_stored(sweep.folder / SWEEP, info)
    return trials if only is None else [trials[only]]


def write_best(sweep: Sweep) -> Path | None:
    """Once every trial has ended, writes the keys that are set for the best, but for its folder and a swept seed."""
    listed = read_sweep_info(sweep.folder)
    if not listed or listed.checked != sweep.digest:  # another sweep has taken the folder since
        return None
    if not all(read_trial(sweep.folder, info).result for info in reversed(listed.trials)):
        return None
    if (best := Results([read_trial(sweep.folder, info) for info in listed.trials]).best) is None:
        return None
    info = best.trials[0].info
    config = public_config(sweep.own_config(info.index))
    left_out = {"job.config_file", "job.dump_folder", *({SEED} & info.settings.keys())}
    own = {key: value for key, value in flatten(config).items() if is_set(config, key) and key not in left_out}
    if config.model.parametrization == "completep":  # so that a larger job need not assume the base's other widths
        widths = base_keys(sweep.plan(info.index).shape).items()
        own |= {f"model.{key}": size for key, size in widths if config.model.base_dim and key != "base_n_layers"}
    text = f"{_BEST_HEADER}# Its folder is {info.name}.\n\n{tomli_w.dumps(nest(without_none(own)))}"
    with _writing(sweep.folder):
        write_atomically(sweep.folder / BEST, text.encode(errors="backslashreplace"), concurrent=True)
    return sweep.folder / BEST


def _writing(folder: Path) -> contextlib.AbstractContextManager[None]:
    return reported_as(InputError, f"Cannot write to job.dump_folder, {folder}", catching=OSError)
