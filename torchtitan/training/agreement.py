"""What the ranks must agree on after each step, in one collective that runs beside the step."""

from collections.abc import Callable
from typing import NamedTuple

from torchtitan.errors import RunError
from torchtitan.observe.metrics.meter import Peaks
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.world import World


class Vote(NamedTuple):
    """What one rank thinks is due after a step, or what all ranks think once their votes are combined."""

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
        return cls(
            data_error=next((vote.data_error for vote in votes if vote.data_error), None),
            stop=any(vote.stop for vote in votes),
            save=any(vote.save for vote in votes),
            save_failed=any(vote.save_failed for vote in votes),
            peaks=Peaks.combine([vote.peaks for vote in votes]),
            labels=sum(vote.labels for vote in votes),
            snapshot=any(vote.snapshot for vote in votes),
            regroup=any(vote.regroup for vote in votes),
        )


class Agreement:
    def __init__(self, world: World) -> None:
        self._channel = world.control
        self._thread = BackgroundThread("agreement") if world.size > 1 else None

    def begin(self, vote: Callable[[], Vote]) -> Callable[[], Vote]:
        """Starts the vote before a step, and returns the call that ends it. Until then it owns the control channel."""
        if self._thread is None:  # with nobody to ask, the vote can be as late as possible
            return vote
        return self._thread.submit(lambda: self._channel.all_reduce(vote(), Vote.combine)).result
