"""The training loop: it says when things happen, and the step says how."""

import contextlib
import gc
from collections.abc import Iterator

from torchtitan.config.schema import Config
from torchtitan.kernels.arena import use_arena
from torchtitan.observe.cycles import collect_and_log_cycles
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.goodput import Goodput
from torchtitan.observe.profiler import Profiler
from torchtitan.observe.watchdog import HEAD_START_SECONDS, Watchdog
from torchtitan.runtime.device import keep_freed_memory
from torchtitan.runtime.launch import leave_word_of_first_step
from torchtitan.runtime.log import logger
from torchtitan.runtime.signals import StopRequest
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job
from torchtitan.training.out_of_memory import out_of_memory_explained
from torchtitan.training.recipe import with_tokenizer_at_hand
from torchtitan.training.records import Records, announce, open_records
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import Checkpoints, open_checkpoints
from torchtitan.training.seed import write_seed_checkpoint
from torchtitan.training.start import find_start, set_aside_later


def train(world: World, config: Config, began: float | None = None) -> None:
    goodput, dump = Goodput(began), DumpFolder(config.job.dump_folder)
    config = with_tokenizer_at_hand(config)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(world, config, dump.path, goodput).watching())
        stack.enter_context(out_of_memory_explained(config, world.device))
        with world.together():
            if world.rank == 0:
                stack.enter_context(dump.claimed())
                if config.checkpoint.create_seed_checkpoint:
                    write_seed_checkpoint(config)
        if config.checkpoint.create_seed_checkpoint:
            return

        start = find_start(config, world)
        job, progress = resume_job(config, start, world) if start else (build_job(config, world), None)
        announce(job)
        resumed = progress if start and start.step is not None else None
        records = stack.enter_context(open_records(job, dump, goodput, resumed, seed_drawn=config.debug.seed is None))
        if job.step.done >= config.training.steps:
            logger.info(f"Nothing to do: the job is at step {job.step.done}. Raise training.steps to go on.")
            return
        with world.together():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.profiling, dump.path, world)))
        stop = stack.enter_context(StopRequest().listening())
        checkpoints = stack.enter_context(open_checkpoints(job, start))
        set_aside_later(config, start, world)
        stack.enter_context(_scheduled_garbage_collection())
        if not config.debug.reference_kernels:
            keep_freed_memory()
            if world.device.type == "cpu":
                use_arena()
        with watchdog.explaining():
            _run_steps(job, records, checkpoints, profiler, goodput, stop, watchdog)


def _run_steps(
    job: Job,
    records: Records,
    checkpoints: Checkpoints,
    profiler: Profiler,
    goodput: Goodput,
    stop: StopRequest,
    watchdog: Watchdog,
) -> None:
    config, first = job.recipe.config, job.step.done + 1
    goodput.switch("steps")
    for step in range(first, config.training.steps + 1):
        watchdog.begin_step(step)
        with profiler.step(step):
            with goodput.spent_on("data"):
                batch = job.feed.next()
            result = job.step(batch)

        asked = stop.received
        stopping, saving, save_failed = job.world.sum([asked, checkpoints.due(step, asked), checkpoints.failed])
        validating = job.validation.due(step) and (not stopping or step == config.training.steps)
        reporting = stopping or saving or validating or records.due(step)
        if reporting:
            with records.reporting(result, validating) as report:
                if saving:
                    with goodput.spent_on("saves"):
                        checkpoints.save(report)
        if reporting or job.world.device.type == "cpu":  # on a GPU it would wait for the device
            job.step.guard.check(step)
        if stopping or save_failed:
            break
        if step == first:
            job.meshes.set_timeout(config.comm.train_timeout_seconds + HEAD_START_SECONDS)
            leave_word_of_first_step()
        if config.training.gc_debug:
            collect_and_log_cycles(step)
        elif step % config.training.gc_freq == 0:
            gc.collect()

    with goodput.spent_on("saves"):
        checkpoints.wait()
    if stopping:
        logger.info(f"Stopped on request after step {step}." + " Run it again to go on." * bool(saving))


@contextlib.contextmanager
def _scheduled_garbage_collection() -> Iterator[None]:
    """Left to itself, each rank would pause at a different step, and all would wait for each."""
    gc.collect()
    gc.freeze()  # what start-up made is not walked again
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()
