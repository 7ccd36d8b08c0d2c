"""Runs trials in turn, each on ranks that are forked from one process that has imported PyTorch."""

import contextlib
import multiprocessing
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from torchtitan.config.keys import replace
from torchtitan.errors import RunError, StartAgain
from torchtitan.launch.ranks import run_ranks
from torchtitan.observe.sweep_record import read_trial
from torchtitan.runtime.processes import handled_stop_signals
from torchtitan.sweep.trial import Outcome, TrialJob, run_forked
from torchtitan.sweep.trials import PlannedTrial, Sweep, describe_trial


def say(text: str) -> None:
    """Reports progress on standard error, since standard output is for the results."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


class Runner:
    def __init__(self, sweep: Sweep, shows_log: bool) -> None:
        self._sweep, self._shows_log = sweep, shows_log
        self._signal = 0  # the first that asked the sweep to stop
        self._can_save = False  # whether the running trial could resume from a save
        self.failures: dict[int, RunError] = {}  # by the trial's index

    def run(self, trials: Sequence[PlannedTrial]) -> None:
        """Runs the trials that have no result. It waits last for those that another process runs."""
        with self._listening():
            busy = [trial for trial in trials if self._run(trial, waits=False) == "busy"]
            for trial in busy:
                self._run(trial, waits=True)

    def _run(self, trial: PlannedTrial, waits: bool) -> Outcome | None:
        """Returns None if the trial has failed."""
        info, folder, began = trial.info, self._sweep.folder, time.monotonic()
        if read_trial(folder, info).result:
            return "ended"
        self._sweep.check_unchanged(trial)
        say(f"{describe_trial(info.index, info.settings)}{' is awaited' if waits else ''}: {info.steps:,} steps")
        outcome = None
        try:
            outcome = self._on_ranks(TrialJob(trial.config, info.steps, waits, self._shows_log))
        except RunError as error:
            if not self._signal:
                self.failures[info.index] = error
                say(f"  failed, in {trial.config.job.dump_folder}: {error}")
        if self._signal or outcome == "stopped":
            self._stop()
        if outcome == "busy":
            say("  another process is running it")
        elif outcome == "ended":
            loss = read_trial(folder, info).loss
            say(f"  {'diverged' if loss is None else f'loss {loss:.4f}'}, after {time.monotonic() - began:,.1f} s")
        return outcome

    def _on_ranks(self, job: TrialJob) -> Outcome:
        config = job.config
        self._can_save = bool(config.checkpoint.enable)
        try:
            return run_ranks(self._sweep.ranks, config.job.device, run_forked, job, comm=config.comm)[0]
        except StartAgain as error:
            say(f"  {error.announcement}")
            return self._on_ranks(job._replace(config=replace(config, error.changes)))
        finally:
            self._can_save = False

    def _stop(self) -> None:
        say("The sweep has stopped. Run it again to go on.")
        raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Lets a trial with checkpoints save. Any other stops at once, and so does that one at a second Ctrl-C."""
        is_repeated, self._signal = self._signal and number == signal.SIGINT, self._signal or number
        if is_repeated or not self._can_save:
            self._stop()
        for rank in multiprocessing.active_children():
            rank.terminate()

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._on_signal) for number in handled_stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
