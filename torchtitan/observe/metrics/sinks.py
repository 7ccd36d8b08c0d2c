"""Where reports go: the console, `metrics.jsonl`, TensorBoard, and Weights & Biases."""

import contextlib
import io
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from torchtitan.config.schema import MetricsConfig
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.row import GIB, StepReport
from torchtitan.observe.metrics.wandb_run import wandb_sink
from torchtitan.observe.outputs import AppendOnlyFile, BestEffortOutput
from torchtitan.runtime.world import World

Sink = Callable[[StepReport], None]
_COLOURS = {"step": 31, "loss": 32, "memory": 33, "tps": 34, "mfu": 35, "skipped": 31}


def step_line(report: StepReport, colour: bool) -> str:
    memory = report.memory
    fields = {
        "step": f"{report.step:2}",
        "loss": f"{report.loss:8.5f}",
        "mtp_loss": f"{report.extra['mtp_loss']:8.5f}" if "mtp_loss" in report.extra else None,
        "kl": f"{report.extra['distillation_loss']:7.5f}" if "distillation_loss" in report.extra else None,
        "grad_norm": None if report.grad_norm is None else f"{report.grad_norm:7.4f}",
        "max_load": f"{report.extra['moe/max_load']:.2f}" if "moe/max_load" in report.extra else None,
        "memory": f"{memory.reserved / GIB:5.2f}GiB({memory.reserved / memory.capacity:.2%})",
        "tps": f"{report.tokens_per_second / report.ranks:,.0f}",
        "tflops": f"{report.flops_per_second / report.ranks / 1e12:,.2f}",
        "mfu": f"{report.mfu:.2%}",
        "left": str(timedelta(seconds=round(report.seconds_left))),
        "skipped": str(report.skipped_steps or ""),
    }
    return "  ".join(
        f"\033[{_COLOURS[name]}m{name}: {text}\033[0m" if colour and name in _COLOURS else f"{name}: {text}"
        for name, text in fields.items()
        if text
    )


def _log(report: StepReport, colour: bool) -> None:
    logger.info(step_line(report, colour))
    if scored := report.validation:
        rate = f"  tps: {scored.tokens_per_second / report.ranks:,.0f}"
        logger.info(f"validate step: {report.step:2}  {_scores(scored.figures, rate)}")
        for name, figures in scored.sets.items() if len(scored.sets) > 1 else ():
            logger.info(f"  {name}  {_scores(figures)}")


def _scores(figures: dict[str, float], rate: str = "") -> str:
    extra = "".join(f"  {name}: {figures[name]:8.5f}" for name in ("bits_per_byte", "ema_loss") if name in figures)
    return f"loss: {figures['loss']:8.5f}  accuracy: {figures['accuracy']:.2%}{rate}{extra}"


@contextlib.contextmanager
def open_sinks(
    settings: MetricsConfig,
    dump: DumpFolder,
    world: World,
    config: dict[str, Any],
    tensorboard: Path | None,
    wandb_run_id: str | None,
) -> Iterator[list[Sink]]:
    """Opens this rank's sinks. `wandb_run_id` is None on every rank that does not report to W&B."""
    colour = sys.stdout.isatty() and not settings.disable_color_printing and not os.environ.get("NO_COLOR")
    sinks: list[Sink] = [lambda report: _log(report, colour)]
    with contextlib.ExitStack() as stack:
        with world.raise_on_all_ranks():
            if world.rank == 0:
                sinks.append(lambda report: dump.append_row(report.row()))
            if tensorboard and (world.rank == 0 or settings.save_for_all_ranks):
                folder = tensorboard / f"rank_{world.rank}" if settings.save_for_all_ranks else tensorboard
                sinks.append(stack.enter_context(tensorboard_sink(folder)))
            if wandb_run_id:
                dump.rollback.before_filling(dump.path / "wandb")
                sinks.append(stack.enter_context(wandb_sink(dump.path, wandb_run_id, config)))
        yield sinks


@contextlib.contextmanager
def tensorboard_sink(folder: Path) -> Iterator[Callable[[StepReport], None]]:
    """Writes reports as TensorBoard's events.

    `SummaryWriter` is not used: it writes from a thread, which a full disk ends with a traceback and in the middle of a
    record.
    """
    output = BestEffortOutput(f"TensorBoard's events in {folder}")
    path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
    with output.opening(f"metrics.save_tb_folder: cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
    file = AppendOnlyFile(path, output)
    file.append(_tensorboard_event(file_version="brain.Event:2"))

    def write(report: StepReport) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in report.tags().items()]
        file.append(_tensorboard_event(step=report.step, summary={"value": values}))

    try:
        yield write
    finally:
        file.flush()


def _tensorboard_event(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    framed = io.BytesIO()
    RecordWriter(framed).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return framed.getvalue()
