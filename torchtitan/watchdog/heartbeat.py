"""What a rank tells the others about itself, and how it finds that out without the loop's help."""

import cmd
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from types import FrameType
from typing import NamedTuple

import torch

from torchtitan import progress
from torchtitan.runtime import gloo_group
from torchtitan.watchdog import compat
from torchtitan.watchdog.activity import Activity

# A rank makes *progress* when it changes step or phase, issues a collective, reports some or is seen to work.
# The train timeout applies only in these *timed* phases.
# In any other phase, such as a save or validation, a rank may take as long as it needs while it advances.
_TIMED_PHASES = ("data", "steps")
_LONGEST_TICK = 1.0  # seconds; a longer gap between two samples means that the process was suspended
_PROBE_EVERY = 20  # steps
_PROBE_SIZE = 2048
_PROBE_RUNS = 5


@dataclass(frozen=True)
class Heartbeat:
    """One rank's report of where it is."""

    rank: int
    host: str
    pid: int
    count: int  # grows with every heartbeat
    step: int
    phase: str
    collectives: int  # that it has issued
    waiting: bool  # inside a collective, as far as the host can see
    timed_for: float  # seconds since it last reported progress, or was in a phase that has no time limit
    elapsed: float  # seconds in timed phases, in all
    busy: float  # of those, the ones in which others may have had to wait for it
    probe: float | None  # milliseconds that a fixed matmul takes on its GPU
    ended: bool = False
    failure: str | None = None
    fatal_status: int = 0  # the job's exit status, if no restart can mend the failure

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: bytes) -> "Heartbeat":
        return cls(**json.loads(text))

    @property
    def whereabouts(self) -> str:
        step = f"at step {self.step}" if self.step else "before the first step"
        return f"on node {self.host} (process {self.pid}), {step}, in phase {self.phase}"


class ProbeTimes:
    """Noise only ever slows a run, so a GPU is as fast as the best of its last few."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_PROBE_RUNS)
        self.milliseconds: float | None = None

    def add(self, milliseconds: float) -> None:
        self._recent.append(milliseconds)
        if len(self._recent) == _PROBE_RUNS:
            self.milliseconds = min(self._recent)


class GpuProbe:
    """Times one fixed matmul. A slow GPU holds up all ranks alike, so it shows only in work with no collective."""

    def __init__(self, device: torch.device) -> None:
        self.times = ProbeTimes()
        self._matrix = torch.ones(_PROBE_SIZE, _PROBE_SIZE, device=device)
        self._events: list[torch.cuda.Event] = []

    def run(self) -> None:
        """Reads the previous run's time, and so never waits for the device."""
        if self._events and self._events[1].query():
            self.times.add(self._events[0].elapsed_time(self._events[1]))
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in self._events:  # the first matmul covers the launch of the one that is timed
            torch.mm(self._matrix, self._matrix)
            event.record()


class _CodePosition(NamedTuple):
    """Where the training thread is. It changes whenever that thread gets any further."""

    step: int = 0
    frame: int = 0
    instruction: int = 0
    collectives: int = 0


class HeartbeatSampler:
    """Samples the training thread from another. Its clock stands still while the whole process is suspended."""

    def __init__(self, rank: int, device: torch.device, phase: Callable[[], str], window: float) -> None:
        """`window` is how many seconds it watches a rank that reports no progress, to see whether it works."""
        self._rank, self._phase, self._thread = rank, phase, threading.get_ident()
        self.step = self._first_step = self._heartbeats = 0
        self._last_sample = time.monotonic()
        self.clock = 0.0
        self.advanced_at = 0.0  # the clock at the last sign of progress
        self._moved_at = 0.0  # the clock at the last change of `_position`
        self._timeout_started_at = 0.0  # the clock when the train timeout last started afresh
        self._elapsed = self._busy = 0.0
        self._waiting, self._position = False, _CodePosition()
        self._milestone: object = None
        self._last_report = 0.0
        self._probe = GpuProbe(device) if device.type == "cuda" else None
        self._activity = Activity(window, device.type == "cuda", self._thread)

    def begin_step(self, step: int) -> None:
        self.step, self._first_step = step, self._first_step or step
        if self._probe and step % _PROBE_EVERY == 0:
            self._probe.run()

    @property
    def starting(self) -> bool:
        """Whether the rank has yet to get past its first step, which may compile."""
        return self.step == self._first_step

    @property
    def stalled_for(self) -> float:
        """The seconds spent in one collective or read. With a GPU any place counts, since the host may wait there."""
        waiting = self._waiting or self._probe is not None or self._phase() == "data"
        return self.clock - max(self._moved_at, self._timeout_started_at) if waiting else 0.0

    def sample(self, ignored: Collection[int | None]) -> None:
        """Looks at the training thread once. `ignored` are the ids of the watchdog's own threads."""
        now = time.monotonic()
        tick, self._last_sample = min(now - self._last_sample, _LONGEST_TICK), now
        self.clock += tick
        frames = {thread: frame for thread, frame in compat.current_frames().items() if thread not in ignored}
        if (frame := frames.get(self._thread)) is None:
            return
        phase, self._waiting = self._phase(), is_in_collective(frame, frames.values())
        frame = compat.caller_of_wait(frame) or frame
        position = _CodePosition(self.step, id(frame), frame.f_lasti, compat.collectives_started())
        if position != self._position:
            self._position, self._moved_at = position, self.clock

        paused = progress.is_pausing() or _is_in_debugger(frame)
        last_report = progress.last_advance()
        reported, self._last_report = last_report != self._last_report, last_report
        milestone = self.step, phase, position.collectives
        if paused or reported or milestone != self._milestone:
            self._milestone, self.advanced_at = milestone, self.clock
            self._activity.reset()
        elif self._activity.sample(tick, [(each.f_code, each.f_lasti) for each in frames.values()]):
            self.advanced_at = self.clock

        timed = not (self.starting or paused) and phase in _TIMED_PHASES
        if reported or not timed:
            self._timeout_started_at = self.clock
        if timed:
            self._elapsed += tick
            # The host cannot see what its GPU waits for, so there only reading data counts as busy.
            if not self._waiting and (phase == "data" or self._probe is None):
                self._busy += tick

    def beat(self) -> Heartbeat:
        self._heartbeats += 1
        return Heartbeat(
            rank=self._rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            count=self._heartbeats,
            step=self.step,
            phase=progress.with_task(self._phase()),
            collectives=self._position.collectives,
            waiting=self._waiting,
            timed_for=self.clock - self._timeout_started_at,
            elapsed=self._elapsed,
            busy=self._busy,
            probe=self._probe.times.milliseconds if self._probe else None,
        )


def is_in_collective(frame: FrameType, all_threads: Collection[FrameType]) -> bool:
    """Whether the thread whose innermost frame this is waits for other ranks."""
    if frame.f_globals is vars(threading):  # it waits for another thread, such as a save's, which may wait in turn
        innermost = (compat.caller_of_wait(each) or each for each in all_threads)
        return any(each.f_globals is vars(gloo_group) for each in innermost)
    return compat.caller_of_wait(frame) is not None or compat.is_collective_call(frame)


def _is_in_debugger(frame: FrameType) -> bool:
    """Whether the thread is at pdb's prompt."""
    return frame.f_code is cmd.Cmd.cmdloop.__code__
