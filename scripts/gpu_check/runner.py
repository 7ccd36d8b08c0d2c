"""Runs checks one after another, each within its time, whatever became of those before."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scripts.gpu_check.checks import ROOT, Check, Command

PASSED, NOT_RUN, INTERRUPTED = "passed", "not run", "interrupted"
_GRACE_SECONDS = 10


class Outcome(NamedTuple):
    check: Check
    verdict: str
    seconds: float


def run_checks(
    checks: Sequence[Check], python: str, seconds: float, seconds_each: float, say: Callable[[str], None]
) -> list[Outcome]:
    deadline, outcomes = time.monotonic() + seconds, []
    for check in checks:
        start = time.monotonic()
        if start >= deadline:
            outcomes.append(Outcome(check, NOT_RUN, 0.0))
            continue
        say(f"\n## {check.name}: {check.title}\n")
        try:
            verdicts = (_run(each, python, min(deadline, start + seconds_each), say) for each in check.commands)
            verdict = next((verdict for verdict in verdicts if verdict != PASSED), PASSED)
        except KeyboardInterrupt:
            verdict, deadline = INTERRUPTED, 0.0
        outcomes.append(Outcome(check, verdict, time.monotonic() - start))
        say(f"{check.name}: {verdict}")
    return outcomes


def _run(command: Command, python: str, deadline: float, say: Callable[[str], None]) -> str:
    say(f"$ python -m {shlex.join(command.words)}")
    # A file, not a pipe: a rank that hangs in the driver would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        words = [python, "-u", "-m", *command.words]
        process = subprocess.Popen(
            words, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            _end(process)
            log.seek(0)
            say(output := log.read().rstrip())
    if status != command.status:
        return f"failed with status {status}"
    return PASSED if command.says in output else f"failed: it never said {command.says.strip()!r}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With its ranks, which would hold the GPUs that the next check needs."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)


def summary(outcomes: Sequence[Outcome]) -> str:
    rows = [f"| {check.name} | {check.title} | {verdict} | {seconds:.0f} |" for check, verdict, seconds in outcomes]
    lines = ["\n## Summary\n", "| Check | What | Result | Seconds |", "|-|-|-|-|", *rows]
    if rest := [outcome.check.name for outcome in outcomes if outcome.verdict != PASSED]:
        lines.append(f"\nTo run those that have not passed: --only {' '.join(rest)}")
    return "\n".join(lines)
