"""Reports, for `plan --failure-rate`, a layout's goodput, what losing a node does, and how many spares it needs."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchtitan.config.loading import named_device
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.device import Device
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.launch.elastic import ElasticLayouts
from torchtitan.planning.goodput import NODE_SHARE, Forecast, RecoveryModel, failures_per_day
from torchtitan.planning.search import HEADROOM, Candidate

REPAIR_HOURS = 24
COVERAGE = 0.99  # the share of the time for which the spares are enough
_OTHER_SIZES = (512, 16_384)
_ROW = "{:>10}{:>12}{:>12}{:>11}{:>13}{:>12}{:>13}"


class FailureReport:
    def __init__(self, flags: Sequence[str], layout: Candidate, device: Device, rate: float) -> None:
        """`flags` are the job's own, and `rate` is per 1,000 ranks per day."""
        recipe, ranks = layout.recipe, layout.recipe.layout.ranks
        self._rate, self._step = rate, layout.time.total
        self._recovery = RecoveryModel(recipe, device.ranks_each(ranks), self._step)
        self._forecasts = [self._recovery.forecast(size, rate) for size in dict.fromkeys((ranks, *_OTHER_SIZES))]
        vocabulary = f"--model.vocab_size={recipe.shape.vocab_size}"
        self._loss = node_loss([*flags, vocabulary, *layout.flags], ranks, device, rate)

    def document(self) -> dict[str, Any]:
        return {
            "failure_rate": self._rate,
            "step_seconds": self._step,
            "snapshot_seconds": self._recovery.memory._asdict(),
            "checkpoint_seconds": self._recovery.disk._asdict(),
            "estimates": [_document(forecast) for forecast in self._forecasts],
            **self._loss._asdict(),
            "repair_hours": REPAIR_HOURS,
        }

    def __str__(self) -> str:
        lines = [
            f"Estimates for layout 1, at {self._rate:g} failures per 1,000 ranks per day. "
            f"Intervals are in steps of {self._step:,.3g} s.",
            f"{'':27}{'Recovery from memory':<36}Restarts from disk",
            _ROW.format("ranks", "failures/d", "goodput", "snapshots", "checkpoints", "goodput", "checkpoints"),
            *map(_row, self._forecasts),
            "The first row is this job. The others keep its step, save and restart times, and scale only the failures.",
            "All rows assume that a lost node is replaced at once.",
        ]
        return "\n".join([*lines, *self._on_losing_a_node()])

    def _on_losing_a_node(self) -> list[str]:
        nodes, left, fits, blank, spares = self._loss
        if nodes == 1:
            return ["The job has one node. If that is lost, it restarts from its checkpoint."]
        idle = nodes - 1 - left
        falls = f"falls to {left:,} at this batch"
        if idle > 0:
            falls += f", which leaves {idle:,} more idle"
        if blank:
            falls += f", where {blank:.1%} of the sequences that it runs are blank"
        if not left:
            falls = "stops, since no smaller layout keeps its batch and its other degrees"
        elif not fits:
            falls = f"would fall to {left:,} at this batch, where it does not fit in memory"
        enough = f"With {spares:,} spare{'s' if spares > 1 else ''}" if spares else "Even with none"
        return [
            f"If it loses one of its {nodes:,} nodes and has no spare, the job {falls}.",
            f"A spare replaces one node. {enough}, the job has all {nodes:,} for at least {COVERAGE:.0%} of the time, "
            f"if a repair takes {REPAIR_HOURS} hours.",
        ]


def _document(forecast: Forecast) -> dict[str, Any]:
    return {
        "ranks": forecast.ranks,
        "failures_per_day": forecast.failures_per_day,
        "from_memory": {
            "goodput": forecast.from_memory,
            "snapshot_interval": forecast.snapshots.interval,
            "checkpoint_interval": forecast.fallback.interval,
        },
        "from_disk": {"goodput": forecast.disk.goodput, "checkpoint_interval": forecast.disk.interval},
    }


def _row(forecast: Forecast) -> str:
    memory = f"{forecast.from_memory:.2%}", f"{forecast.snapshots.interval:,}", f"{forecast.fallback.interval:,}"
    disk = f"{forecast.disk.goodput:.2%}", f"{forecast.disk.interval:,}"
    return _ROW.format(f"{forecast.ranks:,}", f"{forecast.failures_per_day:,.3g}", *memory, *disk)


class NodeLoss(NamedTuple):
    nodes: int
    nodes_after_loss: int  # 0 if no layout has fewer
    fits_after_loss: bool  # in the devices' memory
    blank_share_after_loss: float
    spares: int


def node_loss(flags: Sequence[str], ranks: int, device: Device, failure_rate: float) -> NodeLoss:
    """Works out what losing a node does to an elastic job at its global batch. `flags` include its layout's."""
    each = device.ranks_each(ranks)
    nodes = ranks // each
    fit = ElasticLayouts(flags, each, nodes, named_device(device.name)).fit(nodes - 1)
    phases = resolve_auto(fit.recipe, device).reached_phases if fit else ()
    peak = max((worst_footprint(phase, device).peak(device) for phase in phases), default=math.inf)
    # A lone node is the first, for which no spare can stand in.
    in_repair = NODE_SHARE * failures_per_day(ranks, failure_rate) * REPAIR_HOURS / 24 if nodes > 1 else 0.0
    left, blank = (fit.nodes, fit.recipe.batch.blank_share) if fit else (0, 0.0)
    return NodeLoss(nodes, left, peak <= HEADROOM * device.capacity, blank, spares_for(in_repair))


def spares_for(in_repair: float) -> int:
    """Returns the spares that suffice if the nodes in repair at once are Poisson-distributed with this mean."""
    if in_repair > 500:  # the first term would underflow, and the distribution is all but normal
        return math.ceil(statistics.NormalDist(in_repair, math.sqrt(in_repair)).inv_cdf(COVERAGE))
    spares = 0
    covered = term = math.exp(-in_repair)
    while covered < COVERAGE:
        spares += 1
        term *= in_repair / spares
        covered += term
    return spares
