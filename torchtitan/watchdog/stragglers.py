"""Finds a rank that keeps the others waiting, step after step."""

import statistics
from collections import Counter
from collections.abc import Sequence

from torchtitan.watchdog.heartbeat import Heartbeat

# A window has at least this many steps and seconds, and a rank is reported once it is slow in several in a row.
WINDOW_STEPS, WINDOW_SECONDS, WINDOWS = 3, 1.5, 3
_SLOWER = 1.5
_SLOWER_GPU = 1.2
_NOTICEABLE = 0.2  # of a step


class Stragglers:
    def __init__(self, stages: int) -> None:
        self._stages = stages
        self._before: Sequence[Heartbeat] = ()
        self._streaks: Counter[int] = Counter()
        self._next_report: dict[int, int] = {}

    def due(self, own: Heartbeat) -> bool:
        """Whether the current window is long enough to be judged, by this rank's own heartbeat."""
        if not self._before:
            return own.elapsed > 0
        before = self._before[own.rank]
        return own.step - before.step >= WINDOW_STEPS and own.elapsed - before.elapsed >= WINDOW_SECONDS

    def judge(self, beats: Sequence[Heartbeat]) -> list[str]:
        """Closes a window, and returns its warnings. A rank that stays slow is named ever more rarely."""
        before, self._before = self._before, beats
        if not before:
            return []
        pairs = zip(before, beats, strict=True)
        shares = [(new.busy - old.busy) / max(new.elapsed - old.elapsed, 1e-9) for old, new in pairs]
        # Pipeline stages differ in their work, so a rank is compared within its own, if that has another.
        size = len(beats) // self._stages if len(beats) > self._stages else len(beats)
        reports = []
        for start in range(0, len(beats), size):
            usual_share = statistics.median_low(shares[start : start + size])
            usual_probe = statistics.median_low(beat.probe or 0.0 for beat in beats[start : start + size])
            for beat in beats[start : start + size]:
                symptom = _symptom(shares[beat.rank], usual_share, beat.probe, usual_probe)
                self._streaks[beat.rank] = streak = self._streaks[beat.rank] + 1 if symptom else 0
                if streak >= self._next_report.get(beat.rank, WINDOWS):
                    self._next_report[beat.rank] = 10 * streak
                    reports.append(
                        f"rank {beat.rank} on node {beat.host} is a straggler at step {beat.step}: {symptom}."
                    )
        return reports


def _symptom(share: float, usual_share: float, probe: float | None, usual_probe: float) -> str | None:
    if share > _SLOWER * usual_share and share - usual_share > _NOTICEABLE:
        return f"it is busy for {share:.0%} of each step, and a typical rank for {usual_share:.0%}"
    if probe and usual_probe and probe > _SLOWER_GPU * usual_probe:
        return f"its GPU takes {probe / usual_probe:.1f} times as long as a typical one for the same matmul"
    return None
