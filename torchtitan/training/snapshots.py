"""Decides when a job takes a snapshot."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta

from torchtitan.checkpoint.snapshots.folder import Snapshot
from torchtitan.checkpoint.snapshots.writer import SnapshotWriter
from torchtitan.checkpoint.state import AUDITED_STEP, State
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.log import logger
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.runtime.attempt_record import mark_progress, mark_save_failed
from torchtitan.training.job import Job
from torchtitan.training.saving import Checkpoints


class Snapshots:
    def __init__(
        self, job: Job, attempt: SnapshotAttempt, writer: SnapshotWriter, checkpoints: Checkpoints, goodput: Goodput
    ) -> None:
        self._job, self._folder, self._writer = job, attempt.folder, writer
        self._checkpoints, self._goodput = checkpoints, goodput
        self._interval = job.recipe.config.fault_tolerance.snapshot_interval
        self._last: int | None = None
        self._announced = bool(self._interval or attempt.history.progress)

    def begin_step(self, step: int) -> None:
        if self._job.world.place.local_rank == 0:
            mark_progress(step, self._goodput.seconds())
        if self._job.recipe.config.optimizer.early_step_in_backward:
            self._writer.wait_for_copy()

    def due(self, step: int) -> bool:
        """Gives this rank's view. The first step's is due, since what the job came from may have no second copy."""
        if self._last is None:
            return True
        if self._interval:
            return step % self._interval == 0
        interval = self._writer.interval.steps
        return self._job.world.rank == 0 and step - self._last >= interval and (interval == 1 or not self._writer.busy)

    def must_regroup(self) -> bool:
        return self._job.world.rank == 0 and bool(self._folder.record.read("regroup"))

    @property
    def audited_step(self) -> int:
        """The step of the last whole snapshot that has passed an audit, or 0."""
        return self._writer.audited.step if self._writer.audited else 0

    def take(self, step: int, identity: dict[str, str], passed: int | None = None) -> None:
        """`passed` is the last step that has passed an audit, in a job that has them."""
        audits = {} if passed is None else {AUDITED_STEP: passed}

        def capture() -> tuple[TensorShards, Callable[[], State]]:
            return self._checkpoints.capture({"seconds": self._goodput.seconds(), **identity, **audits})

        self._writer.take(step, capture, passed == step)
        self._last = step
        if not self._announced and (cost := self._writer.interval.typical):
            self._announced, every = True, self._writer.interval.steps
            logger.info(f"A snapshot costs {1000 * cost.taken:,.1f} ms, so the interval between them is {every:,}.")

    def finish(self, step: int) -> None:
        self._writer.wait()
        if self._job.world.place.local_rank == 0:
            mark_progress(step, self._goodput.seconds())


@contextlib.contextmanager
def open_snapshots(
    job: Job,
    attempt: SnapshotAttempt | None,
    restored: Snapshot | None,
    checkpoints: Checkpoints,
    goodput: Goodput,
    passed: int | None = None,
) -> Iterator[Snapshots | None]:
    if attempt is None:
        if job.recipe.config.fault_tolerance.enable:
            logger.warning(
                "note: fault_tolerance.enable: no effect, since snapshots are kept by the launcher of "
                "`torchtitan train` and run_llama_train.sh, which did not start this job."
            )
        with _reporting_failed_saves(checkpoints):
            yield None
        return
    world, timeout = job.world, timedelta(seconds=job.recipe.config.comm.init_timeout_seconds)
    world.barrier()  # another node may have been reading them
    audited = None
    if passed is not None:
        held = (each.snapshot for each in attempt.complete_snapshots)
        audited = world.broadcast(next((snapshot for snapshot in held if snapshot.step <= passed), None))
    if world.place.local_rank == 0:
        attempt.folder.keep_only(restored, audited)
    writer = SnapshotWriter(attempt.folder, attempt.name, checkpoints.capture({})[0], world, restored, timeout, audited)
    job.step.before_update = writer.wait_for_copy
    with _reporting_failed_saves(checkpoints):
        yield Snapshots(job, attempt, writer, checkpoints, goodput)
    writer.close()


@contextlib.contextmanager
def _reporting_failed_saves(checkpoints: Checkpoints) -> Iterator[None]:
    try:
        yield
    finally:
        if checkpoints.cannot_save:
            mark_save_failed()
