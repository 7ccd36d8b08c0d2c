"""What the ranks must agree on after each step, in one collective that runs beside the step."""

from collections.abc import Callable
from typing import NamedTuple

from torchtitan.errors import RunError
from torchtitan.observe.metrics.meter import Peaks
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.world import World


class Vote(NamedTuple):
    """One rank's, or all ranks' combined."""

    data_error: RunError | None  # of reading the next step
    stop: bool
    save: bool
    save_failed: bool
    peaks: Peaks
    labels: int = 0  # that count in the next step, if some may not
    snapshot: bool = False
    regroup: bool = False

    @classmethod
    def combine(cls, votes: list["Vote"]) -> "Vote":
        errors, stops, saves, failures, peaks, labels, snapshots, regroups = zip(*votes, strict=True)
        error = next(filter(None, errors), None)
        recovery = any(snapshots), any(regroups)
        return cls(error, any(stops), any(saves), any(failures), Peaks.combine(peaks), sum(labels), *recovery)


class Agreement:
    def __init__(self, world: World) -> None:
        self._channel = world.control
        self._thread = BackgroundThread("agreement") if world.size > 1 else None

    def begin(self, vote: Callable[[], Vote]) -> Callable[[], Vote]:
        """Call it before the step, and what it returns after. In between, nothing else may use the control channel."""
        if self._thread is None:  # with nobody to ask, the vote can be as late as possible
            return vote
        return self._thread.submit(lambda: self._channel.reduce(vote(), Vote.combine)).result
