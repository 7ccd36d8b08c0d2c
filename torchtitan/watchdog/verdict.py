"""Decides from the ranks' heartbeats which of them has stopped the job."""

from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.watchdog.heartbeat import Heartbeat

_NAMED = 8  # ranks in one message


class Verdict(NamedTuple):
    message: str
    absent: list[int]  # the ranks that can leave no stack
    fatal_status: int = 0  # the job's exit status, if no restart can mend what one of them failed with


def blame_absent(failed: Sequence[Heartbeat], dead: Sequence[Heartbeat], silent: Sequence[Heartbeat]) -> Verdict:
    lines = [f"rank {beat.rank} failed {beat.whereabouts}: {(beat.failure or '').rstrip('.')}." for beat in failed]
    lines += [f"rank {beat.rank} stopped responding {beat.whereabouts}: its process died." for beat in dead]
    lines += [f"rank {beat.rank} stopped responding {beat.whereabouts}." for beat in silent]
    status = max((beat.fatal_status for beat in failed), default=0)
    return Verdict(_joined(lines), [beat.rank for beat in (*failed, *dead, *silent)], status)


def blame_laggards(beats: Sequence[Heartbeat], seconds: float) -> Verdict:
    """Judges a job whose ranks are all alive. Of those that are in no collective, the furthest behind are at fault."""

    def progress(beat: Heartbeat) -> tuple[bool, int, bool, int]:
        return beat.waiting, beat.step, beat.phase != "data", beat.collectives

    if len(beats) == 1:
        return Verdict(f"rank 0 has been stuck for {seconds:.0f} s {beats[0].whereabouts}.", [])
    least = min(map(progress, beats))
    behind = [beat for beat in beats if progress(beat) == least]
    if len(behind) == len(beats):
        return Verdict(f"All ranks have been stuck for {seconds:.0f} s; rank 0 is {beats[0].whereabouts}.", [])
    cause = f"it is alive, but has kept the others waiting for {seconds:.0f} s"
    return Verdict(
        _joined([f"rank {beat.rank} stopped responding {beat.whereabouts}: {cause}." for beat in behind]), []
    )


def _joined(lines: list[str]) -> str:
    if len(lines) > _NAMED:
        lines = [*lines[:_NAMED], f"So did {len(lines) - _NAMED} more."]
    return "\n".join(lines)
