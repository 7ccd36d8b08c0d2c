"""Accounts for a job's wall time over all its restarts. Time with no job running is not counted."""

import contextlib
import time
from collections.abc import Iterator, Mapping

import psutil

KINDS = ("steps", "startup", "data", "saves", "validation", "redone")


class Goodput:
    def __init__(self, began: float | None = None) -> None:
        """`began` is the time of day at which the job was asked for; by default, when this process started."""
        self._seconds = dict.fromkeys(KINDS, 0.0)
        self._seconds["startup"] = max(0.0, time.time() - (began or psutil.Process().create_time()))
        self.kind, self._since = "startup", time.perf_counter()

    def switch(self, kind: str) -> None:
        now = time.perf_counter()
        self._seconds[self.kind] += now - self._since
        self.kind, self._since = kind, now

    @contextlib.contextmanager
    def spent_on(self, kind: str) -> Iterator[None]:
        """Counts the block's time as `kind`. After an error that kind stays, so that the watchdog can name it."""
        before = self.kind
        self.switch(kind)
        yield
        self.switch(before)

    def seconds(self) -> dict[str, float]:
        self.switch(self.kind)
        return dict(self._seconds)

    def carry_over(self, at_checkpoint: Mapping[str, float], last_seen: Mapping[str, float]) -> None:
        """Adds the earlier runs' time. What they spent on steps after the checkpoint has to be spent again."""
        earlier = dict(max(at_checkpoint, last_seen, key=lambda seconds: sum(seconds.values())))
        lost = max(0.0, earlier.get("steps", 0.0) - at_checkpoint.get("steps", 0.0))
        for kind in KINDS:
            self._seconds[kind] += earlier.get(kind, 0.0) + {"steps": -lost, "redone": lost}.get(kind, 0.0)
