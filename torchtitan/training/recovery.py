"""Where a job goes on from after a failure, and what that has cost."""

import contextlib
import gc
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.open import from_first_rank
from torchtitan.checkpoint.select import store_of
from torchtitan.checkpoint.snapshots.folder import Snapshot
from torchtitan.checkpoint.snapshots.reader import open_snapshot, share_key
from torchtitan.checkpoint.state import Progress
from torchtitan.config.schema import Config
from torchtitan.errors import NonRetryableError, RunError
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.launch.restarts import RestartHistory
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.progress import task
from torchtitan.runtime.attempt_record import Corruption, mark_corruption
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.training.adapter_base import check_base_path
from torchtitan.training.audit import AuditFailed
from torchtitan.training.job import Job, build_job
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import Checkpoints
from torchtitan.training.snapshots import Snapshots
from torchtitan.training.start import StartingPoint, find_start, own_steps


class StartedJob(NamedTuple):
    job: Job
    start: StartingPoint | None
    progress: Progress | None
    snapshot: Snapshot | None = None


def begin_job(config: Config, world: World, attempt: SnapshotAttempt | None) -> StartedJob:
    """Builds the job from its newest sound snapshot or checkpoint, whichever is later, or else from new weights."""
    for snapshot, start in _snapshots(config, world, attempt) if attempt else ():
        try:
            with task("loading the snapshot"):
                job, progress = resume_job(config, start, world)
            return StartedJob(job, start, progress, snapshot)
        except Damaged as damage:
            _announce(snapshot, damage)
        gc.collect()  # the job that was half loaded
    with task("finding a checkpoint"):
        found = find_start(config, world)
    check_base_path(config, found)
    with task("loading the checkpoint" if found else "building the job"):
        job, progress = resume_job(config, found, world) if found else (build_job(config, world), None)
    return StartedJob(job, found, progress)


def _snapshots(config: Config, world: World, attempt: SnapshotAttempt) -> Iterator[tuple[Snapshot, StartingPoint]]:
    share_key(attempt.folder, world)
    candidates = world.broadcast(attempt.complete_snapshots)
    saved = own_steps(config, world) if candidates else ()
    for held in candidates:
        if held.snapshot.step < max(saved, default=0):
            return
        try:
            opened, _ = open_snapshot(attempt.folder, held, world)
        except Damaged as damage:
            _announce(held.snapshot, damage)
        else:
            yield held.snapshot, StartingPoint(opened, held.snapshot.step, saved, in_memory=True)


def _announce(snapshot: Snapshot, damage: Damaged) -> None:
    logger.warning(f"The snapshot of step {snapshot.step} is damaged: {damage.fault}.")


def last_passed_step(started: StartedJob) -> int | None:
    """Returns the last step that an audit has vouched for, or None if the job has no audits.

    A state that was saved without audits, or that the user has chosen, is trusted.
    """
    job, start, config = started.job, started.start, started.job.recipe.config
    if not config.fault_tolerance.audit_interval:
        return None
    if start is None or start.step is None or (passed := start.checkpoint.state.audited_step) is None:
        return job.step.done
    if start.in_memory:
        return passed
    is_chosen = start.step == config.checkpoint.load_step or config.checkpoint.load_only
    if is_chosen or from_first_rank(job.world, _is_marked_audited, config, start.step):
        return job.step.done
    return min(passed, job.step.done)


def _is_marked_audited(config: Config, step: int) -> bool:
    with reported_as(RunError, f"Cannot read {store_of(config).folder}"):
        return store_of(config).is_marked_audited(step)


@contextlib.contextmanager
def going_back_after_audit(job: Job, checkpoints: Checkpoints, snapshots: Snapshots | None) -> Iterator[None]:
    """If an audit fails, sets aside the checkpoints that it puts in doubt, and tells the launcher what it has found."""
    try:
        yield
    except AuditFailed as failure:
        with contextlib.suppress(RunError):  # a save that has failed leaves nothing to set aside
            checkpoints.wait()
        if snapshots:
            snapshots.finish(job.step.done)
        in_memory = snapshots.audited_step if snapshots else 0
        try:
            relaunch = from_first_rank(job.world, _set_aside_suspects, job.recipe.config, failure.passed, in_memory)
        except RunError as error:  # a restart would resume from one of them
            advice = f"Before a relaunch, move the steps after {failure.passed} out of that folder."
            raise NonRetryableError(f"{failure} {error} {advice}") from None
        found = Corruption(
            cause=str(failure),
            ranks=[*failure.ranks],
            decided=failure.decided,
            passed=failure.passed,
            relaunch=relaunch,
            kernel_digests=failure.kernel_digests,
        )
        if job.world.place.local_rank == 0:
            mark_corruption(found)
        job.world.barrier()  # the first rank to exit ends the others
        raise RunError(f"{found.cause} {relaunch}") from None


def _set_aside_suspects(config: Config, passed: int, in_memory: int) -> str:
    """Returns a sentence that says what a relaunch resumes from. A job that ends saves its snapshot of `in_memory`."""
    store, step = store_of(config), 0
    if config.checkpoint.enable and config.checkpoint.saves:
        with reported_as(RunError, f"Cannot set aside the suspect checkpoints in {store.folder}"):
            store.set_aside_suspects(passed)
            step = max(store.mark_audited(passed), in_memory)
    if step:
        return f"A relaunch resumes from {store[step]}, which has passed."
    return "A relaunch starts from the beginning, since no checkpoint of this job has passed."


def account_for_recovery(
    started: StartedJob, history: RestartHistory, goodput: Goodput, dump: DumpFolder, last_row: Mapping[str, float]
) -> None:
    """Logs and records what a recovery has cost. Call it just before the first step.

    `last_row` has the job's wall time at its last row, which is all that is known of it without snapshots.
    """
    world, seconds = started.job.world, goodput.seconds()
    if not history.causes:
        return
    step = started.job.step.done
    before = (history.progress.seconds or last_row) if history.progress else {}
    redone = max(0, history.progress.step - step) if history.progress else 0
    lost = sum(seconds[kind] - before.get(kind, 0.0) for kind in ("startup", "redone"))
    cause = "; then ".join(" ".join(cause.split()).rstrip(".") for cause in history.causes)
    source = started.start.checkpoint.name if started.start else "new initial weights"
    ranks = "1 rank" if world.size == 1 else f"{world.size} ranks"
    steps = "1 step" if redone == 1 else f"{redone} steps"
    logger.warning(f"Recovered from {source}, on {ranks}, with {steps} redone and {lost:.1f} s lost, after: {cause}.")
    if world.rank == 0:
        figures = {"step": step, "steps_redone": redone, "seconds_lost": lost, "ranks": world.size}
        dump.append_recovery({"cause": cause, "source": source, **figures})
