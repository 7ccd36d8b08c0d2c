"""Analyses runs' curves: which validation losses can be compared, and where the training loss spiked."""

import itertools
import json
import math
import string
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.observe.report.history import History

MOST_SPIKES = 10
_WINDOW, _SIGMAS = 10, 6
_LEAST_RISE = 0.02  # of the usual loss; a very steady run would else have spikes that no one cares about

_OWN_KEYS = ("enable", "dataset", "dataset_path", "sources", "split", "steps", "seq_len")
_KEYS = (*(f"validation.{key}" for key in _OWN_KEYS), "model.tokenizer_path", "data.document_masking")


def held_out_labels(runs: Sequence[History], score: str = "val_loss") -> list[list[str]]:
    """Gives each run a letter for each held-out set on which it has that score. A resume can change the set."""
    if score.startswith("tasks/"):
        return [[] for _ in runs]
    steps = [_scored_steps(run, score) for run in runs]
    # A run from before `run.json` has only its settings to show, and then those of all runs are compared.
    by_content = all(_is_recorded(run, own[0]) for run, own in zip(runs, steps, strict=True) if own)
    letters: dict[Hashable, str] = {}
    labels = []
    for run, own in zip(runs, steps, strict=True):
        sets = (_content(run, step, score) if by_content else _settings(run) for step in own)
        labels.append([letters.setdefault(each, _letter(len(letters))) for each, _ in itertools.groupby(sets)])
    return labels


def _scored_steps(run: History, score: str) -> list[float]:
    steps = run.series["step"]
    if score in run.series:
        return [step for step, value in zip(steps, run.series[score], strict=True) if not math.isnan(value)]
    return [steps[index] for index in run.scores.series.get(score, {})]


def _is_recorded(run: History, step: float) -> bool:
    return run.info is not None and any(launch.first_step <= step for launch in run.info.launches)


def _content(run: History, step: float, score: str) -> Hashable:
    assert run.info
    sets = next(launch.held_out for launch in reversed(run.info.launches) if launch.first_step <= step)
    if score.startswith("val/"):
        return sets.get(score.removeprefix("val/").rpartition("/")[0])
    return frozenset(sets.values())


def _settings(run: History) -> Hashable:
    settings, keys = run.settings, list(_KEYS)
    if not settings.get("validation.seq_len"):
        keys.append("training.seq_len")
    if settings.get("validation.steps", 0) not in (-1, 0):
        keys.append("training.global_batch_size")
    if settings.get("validation.split"):
        keys += ["training.dataset", "training.dataset_path", "data.sources"]
    return json.dumps([settings.get(key) or None for key in keys], default=str)


def _letter(index: int) -> str:
    again, place = divmod(index, len(string.ascii_uppercase))
    return string.ascii_uppercase[place] + (str(again + 1) if again else "")


class Spike(NamedTuple):
    step: int
    loss: float
    usual_loss: float  # the median of the rows before
    part: str | None  # whose gradient norm rose most, if that step has statistics of the layers
    gradient_factor: float | None


def find_spikes(run: History) -> list[Spike]:
    """Finds the highest spikes, in order of their steps. Several raised rows in succession count as the first."""
    finite = np.isfinite(run.series["loss"])
    steps, losses, phases = (np.asarray(run.series[name])[finite] for name in ("step", "loss", "phase"))
    if len(losses) <= _WINDOW:
        return []
    before = np.lib.stride_tricks.sliding_window_view(losses[:-1], _WINDOW)
    steps, losses, usual = steps[_WINDOW:], losses[_WINDOW:], np.median(before, axis=1)
    # From the differences, which a falling curve does not inflate. For normal noise their median is 0.95 sigma.
    sigma = np.median(np.abs(np.diff(before, axis=1)), axis=1) / 0.95
    raised = losses - usual > np.maximum(_SIGMAS * sigma, _LEAST_RISE * np.abs(usual))
    opens_a_phase = np.diff(phases)[_WINDOW - 1 :] > 0  # another mixture has another loss
    onsets = np.flatnonzero(raised & ~np.append(False, raised[:-1]) & ~opens_a_phase)
    highest = np.sort(onsets[np.argsort((usual - losses)[onsets], kind="stable")[:MOST_SPIKES]])
    spikes = []
    for at in highest:
        part, factor = run.layer_norms.steepest(steps[at]) or (None, None)
        spikes.append(Spike(int(steps[at]), float(losses[at]), float(usual[at]), part=part, gradient_factor=factor))
    return spikes
