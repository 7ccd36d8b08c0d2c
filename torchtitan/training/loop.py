"""The training loop: it says when things happen, and the step says how."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

from torchtitan.config.schema import Config
from torchtitan.errors import RunError
from torchtitan.kernels.arena import use_arena
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.metrics.meter import StepResult
from torchtitan.observe.profiling.cycles import collect_and_log_cycles
from torchtitan.observe.profiling.profiler import Profiler
from torchtitan.optim.guard import StepGuard
from torchtitan.recipe.resolve import with_tokenizer_at_hand
from torchtitan.resilience.watchdog import HEAD_START_SECONDS, Watchdog
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.device import keep_freed_memory
from torchtitan.runtime.launch import leave_word_of_first_step
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import set_task, task
from torchtitan.runtime.signals import StopRequest
from torchtitan.runtime.world import World
from torchtitan.training.agreement import Agreement, Vote
from torchtitan.training.job import Job, build_job
from torchtitan.training.metrics import Metrics, announce, open_metrics
from torchtitan.training.out_of_memory import out_of_memory_explained
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import Checkpoints, open_checkpoints
from torchtitan.training.seed import write_seed_checkpoint
from torchtitan.training.start import find_start, set_aside_later


def train(world: World, config: Config, began: float | None = None) -> None:
    goodput, dump = Goodput(began), DumpFolder(config.job.dump_folder)
    config = with_tokenizer_at_hand(config)
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(world, config, dump.path, lambda: goodput.kind).watching())
        stack.enter_context(out_of_memory_explained(config, world.device))
        with world.raise_on_all_ranks():
            if world.rank == 0:
                stack.enter_context(dump.claimed())
                if config.checkpoint.create_seed_checkpoint:
                    write_seed_checkpoint(config)
        if config.checkpoint.create_seed_checkpoint:
            return

        with task("finding a checkpoint"):
            start = find_start(config, world)
        with task("loading the checkpoint" if start else "building the job"):
            job, progress = resume_job(config, start, world) if start else (build_job(config, world), None)
        announce(job)
        resumed = progress if start and start.step is not None else None
        stop = stack.enter_context(StopRequest(lambda: goodput.kind).listening())
        metrics = stack.enter_context(open_metrics(job, dump, goodput, resumed, seed_drawn=config.debug.seed is None))
        if job.step.done >= config.training.steps:
            logger.info(f"Nothing to do: the job is at step {job.step.done}. Raise training.steps to go on.")
            return
        with world.raise_on_all_ranks():
            profiler = stack.enter_context(contextlib.closing(Profiler(config.profiling, dump.path, world)))
        checkpoints = stack.enter_context(open_checkpoints(job, start))
        set_aside_later(config, start, world)
        stack.enter_context(_scheduled_garbage_collection())
        if not config.debug.reference_kernels:
            keep_freed_memory()
            if world.device.type == "cpu":
                use_arena()
        with watchdog.explaining():
            _Loop(job, metrics, checkpoints, profiler, goodput, stop, watchdog).run()


@dataclass(frozen=True)
class _Loop:
    job: Job
    metrics: Metrics
    checkpoints: Checkpoints
    profiler: Profiler
    goodput: Goodput
    stop: StopRequest
    watchdog: Watchdog

    def run(self) -> None:
        job, config, agreement = self.job, self.job.recipe.config, Agreement(self.job.world)
        first = job.step.done + 1
        job.meshes.set_timeout(NO_TIMEOUT)  # the first step may compile
        self.goodput.switch("steps")
        for step in range(first, config.training.steps + 1):
            self.watchdog.begin_step(step)
            with self.profiler.step(step):
                with self.goodput.spent_on("data"):
                    batch = job.feed.next()
                outcome = agreement.begin(functools.partial(self._vote, step))
                result = job.step(batch)
            vote = self._await(outcome, step)
            if not self._after_step(result, vote):
                break
            if step == first:
                job.meshes.set_timeout(timedelta(seconds=config.comm.train_timeout_seconds + HEAD_START_SECONDS))
                leave_word_of_first_step()
            if config.training.gc_debug:
                collect_and_log_cycles(step)
            elif step % config.training.gc_freq == 0:
                gc.collect()

    def _vote(self, step: int) -> Vote:
        feed = self.job.feed.status()  # first, since it waits
        stop, checkpoints = self.stop.received, self.checkpoints
        return Vote(feed, stop, checkpoints.due(step, stop), checkpoints.failed, self.metrics.meter.own_peaks())

    def _await(self, outcome: Callable[[], Vote], step: int) -> Vote:
        """It has long been ready, unless some rank's next samples are late."""
        config, feed = self.job.recipe.config, self.job.feed
        with self.goodput.spent_on("data"):
            last = step == config.training.steps
            feed.await_next(config.comm.train_timeout_seconds, unwanted=lambda: last or self.stop.received)
            vote = outcome()
        feed.accept(vote.feed)
        return vote

    def _after_step(self, result: StepResult, vote: Vote) -> bool:
        """Reports, validates and saves as due. False if the job ends here; if it must fail, it saves first."""
        job, step = self.job, result.step
        last = step == job.recipe.config.training.steps
        failure = None if last or vote.stop else vote.feed.error
        validating = job.validation.due(step) and (last or not vote.stop)
        reporting = vote.stop or vote.save or validating or self.metrics.due(step)
        if reporting or job.world.device.type == "cpu":  # on a GPU it would wait for the device
            failure = _failure_of(job.step.guard, step) or failure
        saving = vote.save or (failure is not None and self.checkpoints.due(step, stopping=True))
        if reporting or failure:
            with self.metrics.reporting(result, vote.peaks, validating) as report:
                if saving:
                    with self.goodput.spent_on("saves"):
                        self.checkpoints.save(report, keep_earlier=failure is not None)
        if not (last or failure or vote.stop or vote.save_failed):
            return True
        self.goodput.switch("saves")
        self.checkpoints.wait()
        set_task("finishing")
        if failure:
            raise failure
        if vote.stop:
            logger.info(f"Stopped on request after step {step}." + " Run it again to go on." * saving)
        return False


def _failure_of(guard: StepGuard, step: int) -> RunError | None:
    try:
        guard.check(step)
    except RunError as error:
        return error
    return None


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
