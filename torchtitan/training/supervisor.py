"""All that surrounds a step: the agreement on what is due, audits, timeouts, profiling and garbage collection."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

from torchtitan.checkpoint.state import AUDITED_STEP
from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.metrics.meter import Peaks
from torchtitan.observe.metrics.row import StepReport
from torchtitan.observe.profiling.cycles import collect_and_log_cycles
from torchtitan.observe.profiling.profiler import Profiler
from torchtitan.optim.guard import StepGuard
from torchtitan.progress import set_task
from torchtitan.runtime.attempt_record import mark_first_step_done
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.processes import StopRequest
from torchtitan.training.agreement import Agreement, Vote
from torchtitan.training.audit import AuditFailed, Auditor
from torchtitan.training.auto import falling_back
from torchtitan.training.feed import Batch
from torchtitan.training.job import Job
from torchtitan.training.metrics import Metrics
from torchtitan.training.saving import Checkpoints
from torchtitan.training.snapshots import Snapshots
from torchtitan.watchdog.monitor import HEAD_START_SECONDS, Watchdog


class Due(NamedTuple):
    """What follows a step. It is the same on every rank."""

    report: bool
    validation: bool
    save: bool
    end: bool
    stop_requested: bool
    failure: RunError | None  # the job must end with it, once it has saved
    peaks: Peaks
    snapshot: bool = False
    regroup: bool = False  # the ranks end, and the job goes on with other nodes


@dataclass
class Supervisor:
    job: Job
    metrics: Metrics
    checkpoints: Checkpoints
    profiler: Profiler
    goodput: Goodput
    stop: StopRequest
    watchdog: Watchdog
    after_first_step: Callable[[], None]  # all ranks call it together, before any save or snapshot
    snapshots: Snapshots | None = None
    auditor: Auditor | None = None

    def __post_init__(self) -> None:
        self._config, self._agreement = self.job.recipe.config, Agreement(self.job.world)
        self._first = self.job.step.done + 1

    def steps(self) -> Iterator[int]:
        config, first = self._config, self._first
        self.job.meshes.set_timeout(NO_TIMEOUT)  # the first step may compile
        self.goodput.switch("steps")
        for step in range(first, config.training.steps + 1):
            self.watchdog.begin_step(step)
            if self.snapshots:
                self.snapshots.begin_step(step)
            yield step
            if step == first:
                self.job.meshes.set_timeout(timedelta(seconds=config.comm.train_timeout_seconds + HEAD_START_SECONDS))
                mark_first_step_done()
            if config.training.gc_debug:
                collect_and_log_cycles(step)
            elif step % config.training.gc_freq == 0:
                gc.collect()

    @contextlib.contextmanager
    def next_batch(self, step: int) -> Iterator[Batch]:
        """Yields the step's batch. The ranks vote on what is due while the block trains on it."""
        fallback = falling_back(self.job.recipe) if step == self._first else contextlib.nullcontext()
        with self.profiler.step(step), fallback:
            with self.goodput.spent_on("data"):
                batch = self.job.feed.next()
            self._outcome = self._agreement.begin(functools.partial(self._vote, step))
            try:
                with self.auditor.around_step(step, batch) if self.auditor else contextlib.nullcontext():
                    yield batch
            except AuditFailed:  # the vote must end, to free the control channel
                self.job.feed.await_next(0, unwanted=lambda: True)
                self._outcome()
                raise

    def _vote(self, step: int) -> Vote:
        error = self.job.feed.error()  # first, since it waits
        stop, checkpoints = self.stop.received, self.checkpoints
        peaks, labels = self.metrics.meter.own_peaks(), self.job.feed.next_labels()
        recovery = (self.snapshots.due(step), self.snapshots.must_regroup()) if self.snapshots else (False, False)
        return Vote(
            error, stop, checkpoints.due(step, stop or self._pauses(step)), checkpoints.failed, peaks, labels, *recovery
        )

    def _pauses(self, step: int) -> bool:
        return step == self._config.training.stop_at_step and step < self._config.training.steps

    def agree(self, step: int) -> Due:
        """Decides what follows the step. The vote has long been counted, unless some rank's next samples are late."""
        job, last = self.job, step in (self._config.training.steps, self._config.training.stop_at_step)
        with self.goodput.spent_on("data"):
            job.feed.await_next(self._config.comm.train_timeout_seconds, unwanted=lambda: last or self.stop.received)
            vote = self._outcome()
        job.feed.accept(vote.data_error, vote.labels)
        if step == self._first:
            with self.goodput.spent_on("startup"):
                self.after_first_step()
        failure = None if last or vote.stop else vote.data_error
        validation = job.validation.due(step) and (last or not vote.stop)
        if validation and (changed := job.validation.changed_data(job.world)):
            validation, failure = False, failure or changed
        report = last or vote.stop or vote.save or validation or self.metrics.due(step)
        if report or job.world.device.type == "cpu":  # on a GPU it would wait for the device
            failure = _failure_of(job.step.guard, step) or failure
        failed = failure is not None
        save = vote.save or (failed and self.checkpoints.due(step, stopping=True))
        end = last or failed or vote.stop or vote.save_failed
        if self.auditor and (end or vote.regroup):  # a later audit could not ask these ranks
            self.auditor.audit_after_step()
        snapshot, regroup = (
            (vote.snapshot or vote.regroup or self._passed == step) and not end,
            vote.regroup and not end,
        )
        return Due(
            report=report or failed,
            validation=validation,
            save=save,
            end=end or regroup,
            stop_requested=vote.stop,
            failure=failure,
            peaks=vote.peaks,
            snapshot=snapshot and self.snapshots is not None,
            regroup=regroup,
        )

    @property
    def _passed(self) -> int | None:
        return self.auditor.passed if self.auditor else None

    def with_digest(self, report: StepReport) -> StepReport:
        """Adds what the row of a saved step says of its weights."""
        if self.auditor:
            report.extra[AUDITED_STEP] = self.auditor.passed
        with self.goodput.spent_on("saves"):
            return replace(report, weights_digest=self.checkpoints.digest())

    def save(self, report: StepReport, due: Due) -> None:
        with self.goodput.spent_on("saves"):
            self.checkpoints.save(report, keep_earlier=due.failure is not None)

    def snapshot(self, step: int) -> None:
        assert self.snapshots
        with self.goodput.spent_on("saves"):
            self.snapshots.take(step, self.metrics.identity, self._passed)

    def finish(self, step: int, due: Due) -> None:
        self.goodput.switch("saves")
        self.checkpoints.wait()
        if self.snapshots:
            self.snapshots.finish(step)
        set_task("finishing")
        if due.save:
            self.checkpoints.announce_last_save(step)
        if due.failure:
            raise due.failure
        if due.stop_requested:
            advice = " Run it again to go on." if due.save and self._config.checkpoint.enable else ""
            logger.info(f"Stopped on request after step {step}.{advice}")
        elif self._pauses(step):
            advice = " Run it again without that key to go on." if due.save and self._config.checkpoint.enable else ""
            logger.info(f"Stopped at training.stop_at_step = {step}.{advice}")


def _failure_of(guard: StepGuard, step: int) -> RunError | None:
    try:
        guard.check(step)
    except RunError as error:
        return error
    return None
