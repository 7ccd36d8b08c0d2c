"""Runs checks, each within its time, whatever became of those before."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.gpu_check.checks import FIGURES, OPENING_SECONDS, ROOT, Check, Command, Machine
from scripts.gpu_check.results import INTERRUPTED, PASSED, Outcome, Results

OUT_OF_TIME = "out of time"
_GRACE_SECONDS = 1.5  # after each of the two signals
_POLL_SECONDS = 0.1
_SECONDS_TO_END = 2 * _GRACE_SECONDS + 1  # a check is stopped this long before its time is up
_USABLE_MEMORY = 0.85


def batches(checks: Sequence[Check], machine: Machine) -> list[list[Check]]:
    """Groups neighbouring checks to run at the same time, as far as the memory and the cores allow."""
    found: list[list[Check]] = []
    for check in checks:
        joined = [*found[-1], check] if found else []
        fits = sum(each.memory for each in joined) <= _USABLE_MEMORY * machine.memory
        if joined and fits and len(joined) <= machine.cores:
            found[-1] = joined
        else:
            found.append([check])
    return found


def seconds_for(remaining: Sequence[Sequence[Check]], elapsed: float) -> float:
    """Returns the first batch's time limit. The opening's batches share its time, so a hang starves no other."""
    first = remaining[0][0]
    if not first.weight:
        return first.seconds
    return min(first.seconds, (OPENING_SECONDS - elapsed) * first.weight / sum(batch[0].weight for batch in remaining))


def run_checks(checks: Sequence[Check], machine: Machine, began: float, seconds: float, results: Results) -> None:
    """Runs checks until at most `seconds` after `began`, which is a monotonic time."""
    planned, deadline, stop = batches(checks, machine), began + seconds, threading.Event()
    names = {check.name for check in checks}
    for index, batch in enumerate(planned):
        now, needed = time.monotonic(), batch[0].needs
        if now + _SECONDS_TO_END >= deadline:
            return
        if needed in names and results.verdict(needed) != PASSED:
            results.record(batch[0], Outcome(f"skipped, since {needed} has not passed"))
            continue
        limit = now + seconds_for(planned[index:], now - began)
        end, late = (limit, OUT_OF_TIME) if limit <= deadline else (deadline, INTERRUPTED)
        with ThreadPoolExecutor(len(batch)) as threads:
            try:
                arguments = end - _SECONDS_TO_END, late, stop, results, len(batch) > 1
                for future in [threads.submit(_run_check, check, *arguments) for check in batch]:
                    future.result()
            except BaseException:
                stop.set()
                raise


def _run_check(check: Check, end: float, late: str, stop: threading.Event, results: Results, prefixed: bool) -> None:
    start, figures = time.monotonic(), dict[str, Any]()

    def heard(line: str) -> None:
        if line.startswith(FIGURES):
            with contextlib.suppress(ValueError):  # a kill may have cut the line short
                figures.update(json.loads(line.removeprefix(FIGURES)))
                results.record(check, Outcome(INTERRUPTED, time.monotonic() - start, figures), quietly=True)
        else:
            results.say(f"[{check.name}] {line}" if prefixed else line)

    results.say(f"\n## {check.name}: {check.title}\n")
    results.record(check, Outcome(INTERRUPTED), quietly=True)  # which stays if this process is killed
    verdict = PASSED
    for command in check.commands:
        heard(f"$ python -m {shlex.join(command.words)}")
        verdict = _run(command, end, stop, heard) or (INTERRUPTED if stop.is_set() else late)
        if verdict != PASSED:
            break
    results.record(check, Outcome(verdict, time.monotonic() - start, figures))


def _run(command: Command, end: float, stop: threading.Event, heard: Callable[[str], None]) -> str | None:
    """Runs one check and returns its verdict, or None if the command was stopped."""
    # A file, not a pipe: a rank that hangs in the driver would keep a pipe open.
    with tempfile.NamedTemporaryFile("ab") as log, Path(log.name).open(errors="replace") as reader:
        words = [sys.executable, "-u", "-m", *command.words]
        process = subprocess.Popen(
            words, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        unfinished = ""
        try:
            while (status := process.poll()) is None and time.monotonic() < end and not stop.wait(_POLL_SECONDS):
                *lines, unfinished = (unfinished + reader.read()).split("\n")
                for line in lines:
                    heard(line)
        finally:
            _end(process)
        for line in (unfinished + reader.read()).splitlines():
            heard(line)
        output = Path(log.name).read_text(errors="replace")
    if status is None:
        return None
    if status != command.status:
        return f"failed with status {status}"
    return PASSED if command.says in output else f"failed: it never said {command.says.strip()!r}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Ends a check's process and its ranks, which would hold the GPUs that the next check needs."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
