"""A job launched as a user launches it, and watched from outside."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.kills import ending

_STEP = re.compile(r"step: +(\d+) ")
_PATIENCE_SECONDS = 180
_AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)


class Run:
    def __init__(self, process: "subprocess.Popen[str]", dump: Path) -> None:
        self._process, self._dump, self._began = process, dump, time.monotonic()
        self._log: list[str] = []
        self.reached: dict[int, float] = {}  # when each step was first done, in seconds since the launch
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._log.append(line)
            if match := _STEP.search(line):
                self.reached.setdefault(int(match[1]), self.now)

    @property
    def now(self) -> float:
        return time.monotonic() - self._began

    @property
    def step(self) -> int:
        return len(self.reached)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_for(self, step: int) -> bool:
        """False if the job ends first."""
        seen, since = self.step, self.now
        while self.step < step and self.running:
            if self.step > seen:
                seen, since = self.step, self.now
            if self.now > since + _PATIENCE_SECONDS:
                raise self._failure("hangs")
            time.sleep(0.002)
        return self.step >= step

    def strike(self, choice: int, number: int = signal.SIGKILL) -> bool:
        """One of the ranks, which are the processes that lead a session. False if there is none just now."""
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            family = psutil.Process(self._process.pid).children(recursive=True)
            ranks = [each for each in family if os.getsid(each.pid) == each.pid and each.status() in _AT_WORK]
            if ranks:
                ranks[choice % len(ranks)].send_signal(number)
                return True
        return False

    def finish(self) -> None:
        self.wait_for(sys.maxsize)
        self._reader.join()
        if self._process.returncode:
            raise self._failure(f"ended with status {self._process.returncode}")

    def stop(self) -> None:
        self._process.terminate()
        self.finish()

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"The job {what}:\n{''.join(self._log[-60:])}")

    @property
    def recoveries(self) -> list[dict[str, Any]]:
        file = self._dump / "recoveries.jsonl"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def is_identical_to(self, other: "Run") -> bool:
        """In the figures of each of this run's steps, and in every bit of the checkpoint of its last."""
        return ending(self._dump, self.step) == ending(other._dump, self.step)


@contextlib.contextmanager
def launched(dump: Path, words: Sequence[str]) -> Iterator[Run]:
    always = f"--job.dump_folder={dump}", "--metrics.log_freq=1", "--checkpoint.enable", "--checkpoint.keep_latest_k=2"
    command = [sys.executable, "-m", "torchtitan", "train", *always, "--checkpoint.interval=1000000", *words]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield Run(process, dump)
        finally:
            process.kill()
