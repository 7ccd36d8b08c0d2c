"""What a job reports: its start-up summary, its metrics, and its record in the dump folder."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import torch

from torchtitan.config.public import public_config, to_toml
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.held_out import Score
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.log import logger
from torchtitan.observe.continuation import (
    RecordContinuation,
    ResumedRun,
    continuation_of_new_start,
    continuation_of_resume,
    curve_changes,
    is_same_row,
    own_record,
)
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.metrics.meter import Meter, Peaks, StepResult
from torchtitan.observe.metrics.peak import describe_peak, peak_flops
from torchtitan.observe.metrics.row import StepReport, ValidationReport
from torchtitan.observe.metrics.sinks import Sink, open_sinks
from torchtitan.observe.record import (
    FILES,
    METRICS,
    RECOVERIES,
    RUN_INFO,
    HeldOutInfo,
    LaunchInfo,
    ParentInfo,
    Row,
    RunInfo,
    RunRecord,
    installed_versions,
)
from torchtitan.recipe.summary import describe
from torchtitan.redaction import public_values
from torchtitan.runtime.attempt_record import cached_across_attempts
from torchtitan.runtime.device import device_name, faster_dtype, memory_use
from torchtitan.training.job import Job
from torchtitan.training.recovery import StartedJob
from torchtitan.training.rounding import platform_of


class OpenRecord(NamedTuple):
    """What every rank needs to know of the record that rank 0 has opened."""

    identity: dict[str, str]  # the ids that each row and snapshot carries
    tensorboard: Path | None
    seconds: dict[str, float]  # the job's wall time at the last row of an earlier launch


class Metrics:
    def __init__(
        self,
        job: Job,
        sinks: list[Sink],
        goodput: Goodput,
        identity: dict[str, str] | None = None,
        recovers: bool = False,
    ) -> None:
        config, world = job.recipe.config, job.world
        self._job, self._sinks, self._goodput, self.identity = job, sinks, goodput, identity or {}
        self._every, self._last = config.metrics.log_freq, config.training.steps
        peak = functools.partial(peak_flops, world.device, job.dtype, world.place.local_ranks)
        flops = job.recipe.flops_per_token
        # On a CPU, measuring the peak takes longer than all the rest of a recovery.
        known = cached_across_attempts(lambda: f"peak-{world.place.local_rank}", peak) if recovers else None
        self.meter = Meter(world, goodput, flops, peak, job.step.done, job.step.tokens, self._last, known)
        logger.info(f"{'MFU of':<9}{describe_peak(self.meter.own_peaks().flops, world.device, job.dtype)}")

    def due(self, step: int) -> bool:
        layer_stats = self._job.recipe.config.metrics.layer_stats_freq
        return step in (1, self._last) or step % self._every == 0 or bool(layer_stats and step % layer_stats == 0)

    def measure(self, result: StepResult, peaks: Peaks) -> StepReport:
        report = self.meter.measure(result, peaks)
        if (recipe := self._job.recipe).config.phases:
            report.extra["phase"] = recipe.timeline.index_at(result.step) + 1
        return dataclasses.replace(report, sources=self._job.feed.metrics(), identity=self.identity)

    def validate(self, report: StepReport) -> StepReport:
        """Scores the held-out data, and adds the result."""
        with self._goodput.spent_on("validation"), self._job.meshes.without_timeout(self._job.world):
            score, ema = self._job.validation.run(), self._score_average()
            if self._job.tasks:
                report.extra.update(self._job.tasks.run(self._job.validation.scorer, report.step))
            if self._job.prompts:
                self._job.prompts.print(self._job.validation.scorer, report.step)
        settings, memory = self._job.recipe.config.validation, memory_use(self._job.world.device)
        sets = {name: _figures(each, ema.sets[name] if ema else None) for name, each in score.sets.items()}
        named = sets if settings.sources or settings.split else {}
        scored = ValidationReport(_figures(score, ema), named, score.tokens / score.seconds, memory)
        return dataclasses.replace(report, validation=scored, seconds=self._goodput.seconds())

    def _score_average(self) -> Score | None:
        average = self._job.step.ema
        if not (average and self._job.recipe.config.validation.score_ema and average.shares.item()):
            return None
        with average.swapped_in():
            return self._job.validation.run()

    def record(self, report: StepReport) -> None:
        """Sends the report to every sink, with the time that a save has taken since it was measured."""
        seconds = self._goodput.seconds()
        if stall := seconds["saves"] - report.seconds["saves"]:
            report = dataclasses.replace(report, seconds=seconds, checkpoint_stall_seconds=stall)
        for sink in self._sinks:
            sink(report)


def _figures(score: Score, of_average: Score | None) -> dict[str, float]:
    averaged = of_average.figures() if of_average else {}
    return score.figures() | {f"ema_{name}": value for name, value in averaged.items()}


@contextlib.contextmanager
def open_metrics(job: Job, dump: DumpFolder, goodput: Goodput, record: OpenRecord, recovers: bool) -> Iterator[Metrics]:
    config, world = job.recipe.config, job.world
    wandb_run_id = record.identity.get("wandb_run_id") if world.rank == 0 else None
    settings = public_config(config).model_dump()
    with open_sinks(config.metrics, dump, world, settings, record.tensorboard, wandb_run_id) as sinks:
        yield Metrics(job, sinks, goodput, record.identity, recovers)


def announce(job: Job) -> None:
    config, device = job.recipe.config, job.world.device
    threads = f", threads per rank: {torch.get_num_threads()}" if device.type == "cpu" else ""
    lines = {
        "job": config.job.description,
        "device": f"{device.type} ({device_name(device)}), {str(job.dtype).removeprefix('torch.')}{threads}",
        **describe(job.recipe),
        "data": job.feed.description,
        **({"held out": "; ".join(each.description for each in sets)} if (sets := job.validation.sets) else {}),
        "kernels": f"{job.kernels}, {job.optimizer}",
        "seed": config.debug.seed,
        "output": config.job.dump_folder,
    }
    for name, text in lines.items():
        logger.info(f"{name:<9}{text}")
    for note in job.recipe.notes():
        logger.warning(f"note: {note}")
    if device.type == "cpu" and (faster := faster_dtype(device)) not in (None, config.training.mixed_precision_param):
        logger.info(f'note: this processor is faster with training.mixed_precision_param = "{faster}".')
    for stage in job.model.stages if config.model.print_after_conversion else ():
        logger.info(f"This rank's model:\n{stage}")
    if config.job.print_config:
        logger.info(f"The resolved configuration:\n{to_toml(config)}")


@contextlib.contextmanager
def open_record(
    begun: StartedJob, dump: DumpFolder, goodput: Goodput, seed_drawn: bool, attempt: SnapshotAttempt | None
) -> Iterator[OpenRecord]:
    """Begins or continues the job's record. A refusal before `dump.keep` leaves the folder as it was."""
    job, world, resumed = begun.job, begun.job.world, _resumed(begun)
    mark, record = attempt.history.progress if attempt else None, OpenRecord({}, None, {})
    platform = platform_of(job)
    try:
        with world.raise_on_all_ranks():
            if world.rank == 0:
                continuation = _continuation(begun, dump, seed_drawn, mark is not None)
                record = _begin(job, dump, continuation, resumed, platform, _parent(begun))
        shared = world.broadcast(record)
        goodput.carry_over(resumed.row.get("seconds", {}) if resumed else {}, mark.seconds if mark else shared.seconds)
        yield shared
    except InputError:
        dump.roll_back()
        raise


def record_of_finished(begun: StartedJob, dump: DumpFolder) -> RunRecord | None:
    """Returns the checkpoint's record to a launch that has nothing to do, if that run had the same settings."""
    resumed = _resumed(begun)
    record = own_record(dump.path, resumed) if resumed and begun.job.world.rank == 0 else None
    if record and (changed := curve_changes(record, to_toml(begun.job.recipe.config))):
        logger.warning(f"note: {', '.join(changed)}: no effect, since the run has finished with other values.")
        return None
    return record


def _resumed(begun: StartedJob) -> ResumedRun | None:
    if not (begun.start and begun.progress and begun.start.step is not None):
        return None
    return ResumedRun(begun.progress.step, begun.progress.row or {}, begun.start.checkpoint.state.settings)


def _parent(begun: StartedJob) -> ParentInfo | None:
    """Names the run that this launch branches from, if it goes on from the steps in `initial_load_path`."""
    if not (begun.start and begun.progress and begun.start.step is None and begun.job.step.done):
        return None
    run_id, folder = (
        (begun.progress.row or {}).get("run_id"),
        begun.start.checkpoint.state.settings.get("job.dump_folder"),
    )
    return ParentInfo(run_id=run_id, step=begun.progress.step, folder=folder or "")


def _continuation(begun: StartedJob, dump: DumpFolder, seed_drawn: bool, recovering: bool) -> RecordContinuation:
    config, resumed = begun.job.recipe.config, _resumed(begun)
    config_toml, settings = to_toml(config), config.checkpoint
    from_checkpoint = begun.start is not None and not begun.start.in_memory
    # What a job with `load_only` trains is no part of the run that it loads.
    if resumed is None or (settings.load_only and from_checkpoint):
        saves = bool(settings.enable) and not settings.load_only
        return continuation_of_new_start(dump.path, config_toml, seed_drawn, saves, recovering)
    rewinds = from_checkpoint and settings.load_step == resumed.step
    return continuation_of_resume(dump.path, config_toml, resumed, begun.job.step.done, rewinds, recovering)


def _begin(
    job: Job,
    dump: DumpFolder,
    continuation: RecordContinuation,
    resumed: ResumedRun | None,
    platform: dict[str, str],
    parent: ParentInfo | None,
) -> OpenRecord:
    config, earlier, done = job.recipe.config, continuation.earlier, job.step.done
    _check_config_copy(config, dump)
    saved_row = resumed.row if resumed and not config.checkpoint.load_only else {}
    timed = RunRecord(dump.path) if continuation.retries else earlier
    seconds = timed.last_row().get("seconds", {}) if timed else {}
    tensorboard = None
    if config.metrics.enable_tensorboard:
        tensorboard = dump.new_folder(f"{config.metrics.save_tb_folder}/{datetime.now():%Y%m%d-%H%M}")
    info = _run_info(job, continuation, tensorboard, platform, parent)

    aside = dump.begin(to_toml(config), continuation.in_place, keeps_wandb_run=continuation.retries)
    if earlier and not continuation.in_place:
        source = earlier if earlier.number else aside
        dump.copy_rows(METRICS, _rows_until(source, done, saved_row))
        dump.copy_rows(RECOVERIES, itertools.takewhile(lambda row: row["step"] < done, source.rows(RECOVERIES)))
        logger.info(f"The rows up to step {done} are copied from {source.path(METRICS)}.")
    # The job may have died between a save and its row. A snapshot has no whole row.
    if earlier and dump.last_row().get("step", 0) < saved_row.get("step", 0) <= done:
        dump.append_row(public_values(saved_row))
    dump.write(RUN_INFO, info.model_dump_json(indent=2) + "\n")
    if config.job.save_config_file:
        dump.write(config.job.save_config_file, public_config(config).model_dump_json(indent=2))
    for name, plot in job.plots.items():
        dump.write(name, plot)
        logger.info(f"Wrote {dump.path / name}.")
    for folder in (config.profiling.save_traces_folder, config.profiling.save_memory_snapshot_folder):
        dump.rollback.before_making(dump.path / folder)

    identity = {"run_id": continuation.run_id}
    if config.metrics.enable_wandb:
        identity["wandb_run_id"] = dump.wandb_run_id(saved_row.get("wandb_run_id"))
    return OpenRecord(identity, tensorboard, seconds)


def _check_config_copy(config: Config, dump: DumpFolder) -> None:
    name = config.job.save_config_file
    if name and (dump.path / name).resolve() in [(dump.path / own).resolve() for own in FILES]:
        raise InputError(
            f"job.save_config_file = {shown(name)} would replace the run's own file. Use a name such as 'job.json'."
        )


def _rows_until(record: RunRecord, step: int, saved_row: Row) -> Iterator[Row]:
    for row in record.rows():
        if row["step"] <= step:
            yield row
        if is_same_row(row, saved_row):
            return


def _run_info(
    job: Job,
    continuation: RecordContinuation,
    tensorboard: Path | None,
    platform: dict[str, str],
    parent: ParentInfo | None,
) -> RunInfo:
    recipe, config, earlier, versions = job.recipe, job.recipe.config, continuation.earlier, installed_versions()
    done = job.step.done
    launch = LaunchInfo(
        first_step=done + 1,
        versions=versions,
        platform=platform,
        held_out=_held_out(job),
        previous_settings=earlier.changes(to_toml(config), done) if done and earlier and earlier.config_toml else {},
    )
    info = RunInfo(
        run_id=continuation.run_id,
        versions=versions,
        parameters=recipe.cost.parameters,
        active_parameters=recipe.cost.active_parameters,
        flops_per_token=recipe.flops_per_token(0, config.training.steps),
        launches=[launch],
        parent=parent,
        tensorboard=[f"{config.metrics.save_tb_folder}/{tensorboard.name}"] if tensorboard else [],
    )
    return info.continuing(earlier.info) if earlier and earlier.info else info


def _held_out(job: Job) -> dict[str, HeldOutInfo]:
    sets, masking = (
        job.validation.held_out.sets if job.validation.held_out else {},
        job.recipe.config.data.document_masking,
    )
    return {
        name: HeldOutInfo(
            fingerprint=each.fingerprint,
            tokens=each.size,
            seq_len=each.seq_len,
            vocab_size=job.tokenizer.vocab_size if each.corpus else job.recipe.shape.vocab_size,
            document_masking=masking,
        )
        for name, each in sets.items()
    }
