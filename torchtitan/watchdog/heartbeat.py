"""What a rank tells the others about itself, and how it finds that out without the loop's help."""

import json
import linecache
import os
import socket
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from types import FrameType

import torch

from torchtitan import progress
from torchtitan.runtime import channel
from torchtitan.watchdog import compat
from torchtitan.watchdog.activity import Activity
from torchtitan.watchdog.gpu_probe import GpuProbe

# In any other phase, such as a save or validation, a rank may take as long as it needs while it advances.
_TIMED_PHASES = ("data", "steps")
_COLLECTIVE_FILES = ("distributed_c10d.py", "_functional_collectives.py")
_LONGEST_TICK = 1.0
_PROBE_EVERY = 20


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str
    pid: int
    count: int  # changes with every beat
    step: int
    phase: str
    collectives: int
    waiting: bool  # inside a collective, as far as the host can see
    timed_for: float  # seconds since it last reported progress, or was in a phase that has no time limit
    elapsed: float  # seconds in timed phases, in all
    busy: float  # of those, the ones in which others may have had to wait for it
    probe: float | None  # milliseconds that a fixed matmul takes on its GPU
    ended: bool = False
    failure: str | None = None
    fatal_status: int = 0  # if no restart can mend the failure

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: bytes) -> "Heartbeat":
        return cls(**json.loads(text))

    @property
    def whereabouts(self) -> str:
        step = f"at step {self.step}" if self.step else "before the first step"
        return f"on node {self.host} (process {self.pid}), {step}, in phase {self.phase}"


class HeartbeatSampler:
    """Samples the training thread from another. Its clock stands still while the whole process is suspended."""

    def __init__(self, rank: int, device: torch.device, phase: Callable[[], str], window: float) -> None:
        """`window` is how many seconds it watches a rank that reports no progress, to see whether it works."""
        self.clock = self._elapsed = self._busy = self._moved = self._untimed = 0.0
        self.advanced = 0.0  # the clock at the last sign of progress
        self.step = self._first_step = self._count = 0
        self._rank, self._device, self._phase = rank, device, phase
        self._thread, self._sampled = threading.get_ident(), time.monotonic()
        self._waiting, self._spot = False, (0, 0, 0, 0)
        self._milestone: object = None
        self._reported = 0.0
        self._probe = GpuProbe(device) if device.type == "cuda" else None
        self._activity = Activity(window, device.type == "cuda", self._thread)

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
        waiting = self._waiting or self._probe or self._phase() == "data"
        return self.clock - max(self._moved, self._untimed) if waiting else 0.0

    def sample(self, ignored: Collection[int | None]) -> None:
        """`ignored` are the watchdog's own threads."""
        now = time.monotonic()
        tick, self._sampled = min(now - self._sampled, _LONGEST_TICK), now
        self.clock += tick
        frames = {thread: frame for thread, frame in compat.current_frames().items() if thread not in ignored}
        if (frame := frames.get(self._thread)) is None:
            return
        phase, self._waiting = self._phase(), _is_in_collective(frame, frames.values())
        spot = (self.step, id(frame), frame.f_lasti, compat.collectives_started())
        if spot != self._spot:
            self._spot, self._moved = spot, self.clock

        paused, reported = progress.is_pausing() or _is_in_debugger(frame), progress.last_advance() != self._reported
        self._reported = progress.last_advance()
        milestone = self.step, phase, spot[-1]
        if paused or reported or milestone != self._milestone:
            self._milestone, self.advanced = milestone, self.clock
            self._activity.reset()
        elif self._activity.sample(tick, [(each.f_code, each.f_lasti) for each in frames.values()]):
            self.advanced = self.clock

        timed = not (self.starting or paused) and phase in _TIMED_PHASES
        if reported or not timed:
            self._untimed = self.clock
        if timed:
            self._elapsed += tick
            self._busy += tick * (not self._waiting and (phase == "data" or not self._probe))

    def beat(self) -> Heartbeat:
        self._count += 1
        return Heartbeat(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            count=self._count,
            step=self.step,
            phase=progress.with_task(self._phase()),
            collectives=self._spot[-1],
            waiting=self._waiting,
            timed_for=self.clock - self._untimed,
            elapsed=self._elapsed,
            busy=self._busy,
            probe=self._probe.times.milliseconds if self._probe else None,
        )


def _is_in_collective(frame: FrameType, of_all_threads: Collection[FrameType]) -> bool:
    if frame.f_code.co_filename == threading.__file__:  # it waits for a thread, as that of a save
        return any(each.f_code.co_filename == channel.__file__ for each in of_all_threads)
    # A functional collective is one frame further down, in the operator's own call.
    files = (each.f_code.co_filename for each in (frame, frame.f_back) if each)
    if any(file.endswith(_COLLECTIVE_FILES) for file in files):
        return True
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _is_in_debugger(frame: FrameType) -> bool:
    """At pdb's prompt."""
    return frame.f_code.co_name == "cmdloop"
