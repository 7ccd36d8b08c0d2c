"""A job's start-up summary and its metrics reports."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import torch

from torchtitan.config.loading import to_toml
from torchtitan.config.public import public_config
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.observe.metrics.meter import Meter, Peaks, StepResult
from torchtitan.observe.metrics.peak import describe_peak, peak_flops
from torchtitan.observe.metrics.row import Report, Scored
from torchtitan.observe.metrics.sinks import Sink, open_sinks
from torchtitan.recipe.summary import describe
from torchtitan.runtime.device import device_name, faster_dtype, memory_use
from torchtitan.runtime.log import logger
from torchtitan.runtime.remembered import remembered
from torchtitan.training.job import Job
from torchtitan.training.record import OpenRecord
from torchtitan.training.scoring import Score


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
        known = remembered(lambda: f"peak-{world.place.local_rank}", peak) if recovers else None
        self.meter = Meter(world, goodput, flops, peak, job.step.done, job.step.tokens, self._last, known)
        logger.info(f"{'MFU of':<9}{describe_peak(self.meter.own_peaks().flops, world.device, job.dtype)}")

    def due(self, step: int) -> bool:
        layer_stats = self._job.recipe.config.metrics.layer_stats_freq
        return step in (1, self._last) or step % self._every == 0 or bool(layer_stats and step % layer_stats == 0)

    def measure(self, result: StepResult, peaks: Peaks) -> Report:
        report = self.meter.measure(result, peaks)
        if (recipe := self._job.recipe).config.phases:
            report.further["phase"] = recipe.timeline.index_at(result.step) + 1
        return dataclasses.replace(report, sources=self._job.feed.metrics(), identity=self.identity)

    def validate(self, report: Report) -> Report:
        """Scores the held-out data, and adds the result."""
        with self._goodput.spent_on("validation"), self._job.meshes.patiently(self._job.world):
            score, ema = self._job.validation.run(), self._score_average()
            if self._job.tasks:
                report.further.update(self._job.tasks.run(self._job.validation.scorer, report.step))
            if self._job.prompts:
                self._job.prompts.print(self._job.validation.scorer, report.step)
        settings, memory = self._job.recipe.config.validation, memory_use(self._job.world.device)
        sets = {name: _figures(each, ema and ema.sets[name]) for name, each in score.sets.items()}
        named = sets if settings.sources or settings.split else {}
        scored = Scored(_figures(score, ema), named, score.tokens / score.seconds, memory)
        return dataclasses.replace(report, validation=scored, seconds=self._goodput.seconds())

    def _score_average(self) -> Score | None:
        average = self._job.step.average
        if not (average and self._job.recipe.config.validation.score_ema and average.shares.item()):
            return None
        with average.in_place_of_the_weights():
            return self._job.validation.run()

    def record(self, report: Report) -> None:
        """With the time that a save has taken since the report was measured."""
        seconds = self._goodput.seconds()
        if stall := seconds["saves"] - report.seconds["saves"]:
            report = dataclasses.replace(report, seconds=seconds, checkpoint_stall_seconds=stall)
        for sink in self._sinks:
            sink(report)


def _figures(score: Score, of_average: Score | None) -> dict[str, float]:
    return score.figures() | {f"ema_{name}": x for name, x in (of_average.figures() if of_average else {}).items()}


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
