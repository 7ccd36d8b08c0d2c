"""The logged steps whose loss stands furthest above that of the steps before them."""

from typing import NamedTuple

import numpy as np

from torchtitan.observe.report.history import History

MOST_SPIKES = 10
_WINDOW, _SIGMAS = 10, 6
_LEAST_RISE = 0.02  # of the usual loss; a very steady run would else have spikes that no one cares about


class Spike(NamedTuple):
    step: int
    loss: float
    usual_loss: float  # the median of the rows before
    part: str | None  # whose gradient norm rose most, if that step has statistics of the layers
    gradient_factor: float | None


def find_spikes(run: History) -> list[Spike]:
    """The highest, in the order of their steps. Of several raised rows in succession, it names the first."""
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
    return [
        Spike(int(steps[at]), float(losses[at]), float(usual[at]), *run.layer_norms.steepest(steps[at]) or (None, None))
        for at in highest
    ]
