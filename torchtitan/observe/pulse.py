"""What a rank tells the others about itself, and how it finds that out without the loop's help."""

import json
import linecache
import os
import socket
import threading
import time
from dataclasses import asdict, dataclass
from types import FrameType

import torch

from torchtitan.observe import compat
from torchtitan.observe.goodput import Goodput
from torchtitan.runtime.progress import is_pausing

# In any other phase, such as a save or validation, a rank may take as long as it needs.
_TIMED_PHASES = ("data", "steps")
_COLLECTIVE_FILES = ("distributed_c10d.py", "_functional_collectives.py")
_LONGEST_TICK = 1.0
_PROBE_EVERY, _PROBE_SIZE = 20, 2048


@dataclass(frozen=True)
class Beat:
    rank: int
    host: str
    pid: int
    count: int  # changes with every beat
    step: int
    phase: str
    collectives: int
    waiting: bool  # inside a collective, as far as the host can see
    timed_for: float  # seconds since it was last in a phase that has no time limit
    elapsed: float  # seconds in timed phases, in all
    busy: float  # of those, the ones in which others may have had to wait for it
    probe: float | None  # milliseconds that a fixed product last took on its GPU
    ended: bool = False
    failure: str | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: bytes) -> "Beat":
        return cls(**json.loads(text))

    @property
    def whereabouts(self) -> str:
        step = f"at step {self.step}" if self.step else "before the first step"
        return f"on host {self.host} (process {self.pid}), {step}, in phase {self.phase}"


class Pulse:
    """Samples the training thread from another. Its clock stands still while the whole process is suspended."""

    def __init__(self, rank: int, device: torch.device, goodput: Goodput) -> None:
        self.clock = self._elapsed = self._busy = self._moved = self._untimed = 0.0
        self.step = self._first_step = self._count = 0
        self._rank, self._device, self._goodput = rank, device, goodput
        self._thread, self._sampled = threading.get_ident(), time.monotonic()
        self._waiting, self._spot = False, (0, 0, 0, 0)
        self._probe = _GpuProbe(device) if device.type == "cuda" else None

    def begin_step(self, step: int) -> None:
        self.step, self._first_step = step, self._first_step or step
        if self._probe and step % _PROBE_EVERY == 0:
            self._probe.run()

    @property
    def starting(self) -> bool:
        """Through the first step, which may compile."""
        return self.step == self._first_step

    @property
    def stalled_for(self) -> float:
        """Seconds in one collective or read. A host that waits for its GPU can be anywhere, so there all count."""
        waiting = self._waiting or self._probe or self._goodput.kind == "data"
        return self.clock - max(self._moved, self._untimed) if waiting else 0.0

    def sample(self) -> None:
        now = time.monotonic()
        tick, self._sampled = min(now - self._sampled, _LONGEST_TICK), now
        self.clock += tick
        if (frame := compat.frame_of(self._thread)) is None:
            return
        phase, self._waiting = self._goodput.kind, _is_in_collective(frame)
        spot = (self.step, id(frame), frame.f_lasti, compat.collectives_started())
        if spot != self._spot:
            self._spot, self._moved = spot, self.clock
        if self.starting or phase not in _TIMED_PHASES or is_pausing():
            self._untimed = self.clock
        else:
            self._elapsed += tick
            self._busy += tick * (not self._waiting and (phase == "data" or not self._probe))

    def beat(self) -> Beat:
        self._count += 1
        return Beat(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            count=self._count,
            step=self.step,
            phase=self._goodput.kind,
            collectives=self._spot[-1],
            waiting=self._waiting,
            timed_for=self.clock - self._untimed,
            elapsed=self._elapsed,
            busy=self._busy,
            probe=self._probe.milliseconds if self._probe else None,
        )


def _is_in_collective(frame: FrameType) -> bool:
    # A functional collective is one frame further down, in the operator's own call.
    files = (each.f_code.co_filename for each in (frame, frame.f_back) if each)
    if any(file.endswith(_COLLECTIVE_FILES) for file in files):
        return True
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


class _GpuProbe:
    """A slow GPU holds up all ranks alike, so it shows only in work that involves no other."""

    def __init__(self, device: torch.device) -> None:
        self.milliseconds: float | None = None
        self._matrix = torch.ones(_PROBE_SIZE, _PROBE_SIZE, device=device)
        self._events: list[torch.cuda.Event] = []

    def run(self) -> None:
        """Reads the previous run's time, and so never waits for the device."""
        if self._events and self._events[1].query():
            self.milliseconds = self._events[0].elapsed_time(self._events[1])
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in self._events:  # the first product covers the launch of the one that is timed
            torch.mm(self._matrix, self._matrix)
            event.record()
