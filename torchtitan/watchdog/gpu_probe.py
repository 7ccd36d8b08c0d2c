"""Times one fixed matmul. A slow GPU holds up all ranks alike, so it shows only in work with no collective."""

from collections import deque

import torch

_SIZE = 2048
_RUNS = 5


class ProbeTimes:
    """Noise only ever slows a run, so a GPU is as fast as the best of its last few."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_RUNS)
        self.milliseconds: float | None = None

    def add(self, milliseconds: float) -> None:
        self._recent.append(milliseconds)
        if len(self._recent) == _RUNS:
            self.milliseconds = min(self._recent)


class GpuProbe:
    def __init__(self, device: torch.device) -> None:
        self.times = ProbeTimes()
        self._matrix = torch.ones(_SIZE, _SIZE, device=device)
        self._events: list[torch.cuda.Event] = []

    def run(self) -> None:
        """Reads the previous run's time, and so never waits for the device."""
        if self._events and self._events[1].query():
            self.times.add(self._events[0].elapsed_time(self._events[1]))
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in self._events:  # the first matmul covers the launch of the one that is timed
            torch.mm(self._matrix, self._matrix)
            event.record()
