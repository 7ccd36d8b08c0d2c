"""Where a job goes on from after a failure, and what that has cost."""

import gc
from collections.abc import Iterator
from typing import NamedTuple

from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.snapshots.folder import Snapshot
from torchtitan.checkpoint.snapshots.reader import open_snapshot, share_key
from torchtitan.checkpoint.state import Progress
from torchtitan.config.schema import Config
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.progress import task
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job
from torchtitan.training.resume import resume_job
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


def account_for_recovery(started: StartedJob, attempt: SnapshotAttempt, goodput: Goodput, dump: DumpFolder) -> None:
    """Logs and records what a recovery has cost. Call it just before the first step."""
    history, world, seconds = attempt.history, started.job.world, goodput.seconds()
    if not history.causes:
        return
    step = started.job.step.done
    before = history.progress.seconds if history.progress else {}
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
