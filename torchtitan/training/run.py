"""One rank's run of a job: sets up all that the loop needs, and takes it down again."""

import contextlib
import gc
from collections.abc import Iterator
from typing import NamedTuple

from torchtitan.checkpoint.open import from_first_rank
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.kernels.arena import use_arena
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.launch.restarts import RestartHistory
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.profiling.profiler import Profiler
from torchtitan.observe.record import RunRecord
from torchtitan.recipe.resolve import without_absent_tokenizer
from torchtitan.runtime.device import keep_freed_memory
from torchtitan.runtime.processes import StopRequest
from torchtitan.runtime.world import World
from torchtitan.training.audit import Auditor
from torchtitan.training.loop import run_steps
from torchtitan.training.metrics import announce, open_metrics, open_record, record_of_finished
from torchtitan.training.out_of_memory import out_of_memory_explained
from torchtitan.training.recovery import account_for_recovery, begin_job, going_back_after_audit, last_passed_step
from torchtitan.training.saving import open_checkpoints
from torchtitan.training.seed_checkpoint import write_seed_checkpoint
from torchtitan.training.snapshots import open_snapshots
from torchtitan.training.start import claim_checkpoints, claim_record, set_aside_later
from torchtitan.training.supervisor import Supervisor
from torchtitan.watchdog.monitor import Restart, Watchdog


class RunResult(NamedTuple):
    regroups: bool = False  # the job is to go on with other nodes
    record: RunRecord | None = None  # the one that holds the curve of this configuration, on rank 0


def train(
    world: World,
    config: Config,
    began: float | None = None,
    attempt: SnapshotAttempt | None = None,
    restart: Restart | None = None,
    history: RestartHistory | None = None,
) -> RunResult:
    """Runs a job on this rank. All ranks call it together.

    `attempt` and `history` come from our launcher. Without `restart`, the caller must handle `StartAgain`.
    """
    goodput, dump = Goodput(attempt.began if attempt else began), DumpFolder(config.job.dump_folder)
    config = without_absent_tokenizer(config)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(world, config, dump.path, lambda: goodput.kind, restart).watching())
        stack.enter_context(out_of_memory_explained(config, world.device))
        with world.raise_on_all_ranks():
            if world.rank == 0:
                stack.enter_context(claim_record(dump))
        claim = stack.enter_context(claim_checkpoints(config, world))
        if config.checkpoint.create_seed_checkpoint:
            from_first_rank(world, write_seed_checkpoint, config)
            return RunResult()

        job, start, _, restored = begun = begin_job(config, world, attempt)
        if not (restored and restored.ranks == world.size):
            announce(job)
        stop = stack.enter_context(StopRequest(lambda: goodput.kind).listening())
        if job.step.done >= job.recipe.config.training.steps:
            forms = [name for name in ("total_tokens", "tokens_per_parameter") if getattr(config.training, name)]
            budget = f"training.{forms[0] if forms else 'steps'}"
            logger.info(f"Nothing to do: the job is at step {job.step.done}. Raise {budget} to go on.")
            return RunResult(record=record_of_finished(begun, dump))
        if (pause := config.training.stop_at_step) and job.step.done >= pause:
            advice = "Unset training.stop_at_step to go on, as --training.stop_at_step=None does."
            if start and start.step is None:  # a branch, which may have its key from the file of a paused parent
                raise InputError(
                    f"This job starts after step {job.step.done:,}, so with training.stop_at_step = {pause} it would "
                    f"train nothing. {advice}"
                )
            logger.info(f"Nothing to do: the job is at step {job.step.done}. {advice}")
            return RunResult(record=record_of_finished(begun, dump))
        if config.lr_scheduler.rewarmup_steps and not job.step.scheduled:
            logger.info(
                "note: lr_scheduler.rewarmup_steps: no effect until a resume changes it, or would more than double the "
                "learning rate."
            )
        # The logs open last, so that few refusals have anything to take back, and close last, after any save.
        logs = stack.enter_context(contextlib.ExitStack())
        checkpoints = stack.enter_context(open_checkpoints(job, start, claim))
        record = logs.enter_context(open_record(begun, dump, goodput, config.debug.seed is None, attempt))
        with world.raise_on_all_ranks():
            profiler = logs.enter_context(contextlib.closing(Profiler(config.profiling, dump.path, world)))
        metrics = logs.enter_context(open_metrics(job, dump, goodput, record, attempt is not None))
        passed = last_passed_step(begun)
        snapshots = stack.enter_context(open_snapshots(job, attempt, restored, checkpoints, goodput, passed))
        stack.enter_context(going_back_after_audit(job, checkpoints, snapshots))
        stack.enter_context(_scheduled_garbage_collection())
        if not config.debug.reference_kernels:
            keep_freed_memory()
            if world.device.type == "cpu":
                use_arena()
        auditor = None if passed is None else Auditor(job, passed, history.corruption if history else None)
        if history and (attempt or history.corruption):
            account_for_recovery(begun, history, goodput, dump, record.seconds)

        def after_first_step() -> None:
            """Until now, a refusal has left the folders as they were."""
            dump.keep()
            set_aside_later(config, start, world)

        supervisor = Supervisor(
            job=job,
            metrics=metrics,
            checkpoints=checkpoints,
            profiler=profiler,
            goodput=goodput,
            stop=stop,
            watchdog=watchdog,
            after_first_step=after_first_step,
            snapshots=snapshots,
            auditor=auditor,
        )
        with watchdog.diagnosing_collective_errors():
            return RunResult(run_steps(job, metrics, supervisor), RunRecord(dump.path))


@contextlib.contextmanager
def _scheduled_garbage_collection() -> Iterator[None]:
    """Turns automatic collection off. Each rank would pause at a different step, and all would wait for each."""
    gc.collect()
    gc.freeze()  # what start-up made is not walked again
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()
