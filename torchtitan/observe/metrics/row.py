"""The figures of one logged step."""

import math
from dataclasses import dataclass, field
from typing import Any

from torchtitan.observe.record import ROW_VERSION
from torchtitan.runtime.device import MemoryUse

GIB = 2**30


@dataclass(frozen=True)
class ValidationReport:
    """The figures of one validation."""

    figures: dict[str, float]  # `loss`, `accuracy` and `bits_per_byte`; after `ema_`, those of the running average
    sets: dict[str, dict[str, float]]  # the same for each named set
    tokens_per_second: float  # of the whole job
    memory: MemoryUse

    @property
    def by_set(self) -> dict[str, float]:
        return {f"val/{name}/{figure}": x for name, figures in self.sets.items() for figure, x in figures.items()}


def _peak_tags(memory: MemoryUse) -> dict[str, float]:
    return {
        "memory/max_active(GiB)": memory.active / GIB,
        "memory/max_active(%)": 100 * memory.active / memory.capacity,
        "memory/max_reserved(GiB)": memory.reserved / GIB,
        "memory/max_reserved(%)": 100 * memory.reserved / memory.capacity,
    }


@dataclass(frozen=True)
class StepReport:
    """The figures of one logged step. Throughputs and times are means since the previous report."""

    step: int
    loss: float
    max_loss: float  # the highest mean of any rank's tokens
    grad_norm: float | None
    lr: float
    tokens: int
    skipped_steps: int
    step_seconds: float
    data_seconds: float
    tokens_per_second: float  # of the whole job
    ranks: int
    flops_per_second: float  # of the whole job
    mfu: float
    memory: MemoryUse  # this rank's
    peak_memory_bytes: int  # the worst rank's
    seconds: dict[str, float]  # the job's wall time so far, by what it was spent on
    seconds_left: float
    checkpoint_stall_seconds: float | None = None
    weights_digest: str | None = None  # of a step that is saved
    validation: ValidationReport | None = None
    sources: dict[str, float] = field(default_factory=dict)  # tokens and epochs, by `data/<source>/<figure>`
    identity: dict[str, str] = field(default_factory=dict)  # `run_id`, and any `wandb_run_id`
    extra: dict[str, float] = field(default_factory=dict)  # other losses, the experts' loads, the layers' norms

    @property
    def goodput(self) -> float:
        return self.seconds["steps"] / sum(self.seconds.values())

    def row(self) -> dict[str, Any]:
        """Returns the row for `metrics.jsonl`. JSON has no NaN, so a figure that is not finite is null."""
        names = ["step", "loss", "grad_norm", "lr", "tokens", "step_seconds", "tokens_per_second", "mfu"]
        names += ["peak_memory_bytes", "goodput", "skipped_steps"]
        if self.checkpoint_stall_seconds is not None:
            names.append("checkpoint_stall_seconds")
        figures = {name: getattr(self, name) for name in names} | self.sources | self.extra
        if self.validation:
            figures |= {f"val_{name}": value for name, value in self.validation.figures.items()}
            figures |= self.validation.by_set
        finite = {name: None if value is None or not math.isfinite(value) else value for name, value in figures.items()}
        digest = {"weights_digest": self.weights_digest} if self.weights_digest else {}
        return {**finite, **digest, "seconds": self.seconds, **self.identity, "format_version": ROW_VERSION}

    def tags(self) -> dict[str, float]:
        """Returns the figures for TensorBoard and W&B, under the names that PyTorch's torchtitan uses."""
        memory = self.memory
        tags = {
            "loss_metrics/global_avg_loss": self.loss,
            "loss_metrics/global_max_loss": self.max_loss,
            "grad_norm": self.grad_norm,
            "lr": self.lr,
            "n_tokens_seen": self.tokens,
            "throughput(tps)": self.tokens_per_second / self.ranks,
            "tflops": self.flops_per_second / self.ranks / 1e12,
            "mfu(%)": 100 * self.mfu,
            "goodput(%)": 100 * self.goodput,
            "skipped_steps": self.skipped_steps,
            "time_metrics/end_to_end(s)": self.step_seconds,
            "time_metrics/data_loading(s)": self.data_seconds,
            "time_metrics/data_loading(%)": 100 * self.data_seconds / self.step_seconds,
            "time_metrics/checkpoint_stall(s)": self.checkpoint_stall_seconds,
            **_peak_tags(memory),
            "memory/num_alloc_retries": memory.alloc_retries,
            "memory/num_ooms": memory.ooms,
            **self.sources,
            **self.extra,
        }
        if scored := self.validation:
            per_rank = scored.tokens_per_second / self.ranks
            figures = scored.figures | {"throughput(tps)": per_rank}
            tags |= scored.by_set
            tags |= {f"validation_metrics/{tag}": value for tag, value in (figures | _peak_tags(scored.memory)).items()}
        return {tag: value for tag, value in tags.items() if value is not None}
