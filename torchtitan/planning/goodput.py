"""Predicts the share of its time that a job trains when ranks fail, by Young and Daly's model. Times are seconds."""

import math
from typing import NamedTuple

from torchtitan.planning.snapshots import own_bytes, rank_bytes
from torchtitan.recipe.resolve import Recipe

# Assumptions, none of them measured. The manual lists them.
NODE_SHARE = 0.5  # of failures, those that lose a node
_PEER_SHARE = 0.02  # of those, the ones that lose its peer too
_HOST_LINK = 20e9  # bytes a second, for each rank
_PEER_LINK = 5e9  # for each node
_NODE_STORAGE, _ALL_STORAGE = 2e9, 200e9
_UNHIDDEN = 0.1  # of a copy that overlaps a step
_RENDEZVOUS, _WARM_START, _COLD_START = 4.0, 30.0, 300.0


class SaveCosts(NamedTuple):
    """Holds the costs of one way to save and recover."""

    pause: float  # for which a save stops training
    background: float  # from then until the save counts
    restart: float  # from a failure until training goes on


class SaveSchedule(NamedTuple):
    interval: int  # steps
    goodput: float


class Forecast(NamedTuple):
    ranks: int
    failures_per_day: float
    snapshots: SaveSchedule
    fallback: SaveSchedule  # of the checkpoints, for the failures that no snapshot survives
    disk: SaveSchedule  # of the checkpoints, with no snapshots

    @property
    def from_memory(self) -> float:
        return self.snapshots.goodput * self.fallback.goodput


def goodput(costs: SaveCosts, work: float, rate: float) -> float:
    """Returns the goodput with `work` seconds between saves, and `rate` independent failures a second.

    A failure may also strike a restart.
    """
    period = work + costs.pause
    exposure = rate * period
    kept = exposure * math.exp(-exposure) / -math.expm1(-exposure) if exposure else 1.0
    # A save that is still in the background is of no use, so each failure redoes that much more.
    return work / period * kept * math.exp(-rate * (costs.restart + costs.background))


def best_schedule(costs: SaveCosts, step: float, steps: int, rate: float) -> SaveSchedule:
    """Returns the best interval in whole steps, no shorter than the background work and no longer than the run."""
    work = math.inf
    if rate:
        ratio = math.sqrt(costs.pause * rate / 2)
        young = math.sqrt(2 * costs.pause / rate)
        work = young * (1 + ratio / 3 + ratio**2 / 9) - costs.pause if ratio < 1 else 1 / rate
    fewest, best = max(1, math.ceil(costs.background / step)), min(work / step, steps)
    intervals = sorted({min(steps, max(fewest, whole(best))) for whole in (math.floor, math.ceil)})
    return max((SaveSchedule(n, goodput(costs, n * step, rate)) for n in intervals), key=lambda each: each.goodput)


class RecoveryModel:
    """Predicts what a job pays to save and to recover, from memory and from disk."""

    def __init__(self, recipe: Recipe, ranks_each: int, step: float) -> None:
        config, parts, replicas = recipe.config, rank_bytes(recipe), recipe.layout.dp_replicate
        self._ranks_each, self._step, self._steps = ranks_each, step, config.training.steps
        nodes = own_bytes(parts, ranks_each)
        copy, transfer = max(parts) / _HOST_LINK, max(nodes) / _PEER_LINK if len(nodes) > 1 else 0.0
        # Only the first replica has the state, so its nodes serve every replica.
        fetch = transfer * replicas
        restart = NODE_SHARE * (config.fault_tolerance.node_timeout + _RENDEZVOUS) + _WARM_START + fetch + copy
        pause = max(_UNHIDDEN * copy, copy - step)
        self.memory = SaveCosts(pause, copy - pause + transfer, restart)

        write, read = (max(max(nodes) / _NODE_STORAGE, times * sum(parts) / _ALL_STORAGE) for times in (1, replicas))
        restart = NODE_SHARE * config.comm.train_timeout_seconds + _COLD_START + read + copy
        if config.checkpoint.async_mode == "disabled":
            self.disk = SaveCosts(pause=copy + write, background=0.0, restart=restart)
        else:
            self.disk = SaveCosts(pause=copy, background=write, restart=restart)

    def forecast(self, ranks: int, failure_rate: float) -> Forecast:
        """Forecasts the job on `ranks`. Only the failures scale: the step and the costs stay this job's."""
        per_day = failures_per_day(ranks, failure_rate)
        # The first node holds the rendezvous store, so losing it ends the job.
        fatal = NODE_SHARE * min(1.0, 1 / math.ceil(ranks / self._ranks_each) + _PEER_SHARE)
        levels = (self.memory, 1 - fatal), (self.disk, fatal), (self.disk, 1.0)
        schedules = (best_schedule(costs, self._step, self._steps, share * per_day / 86400) for costs, share in levels)
        return Forecast(ranks, per_day, *schedules)


def failures_per_day(ranks: int, failure_rate: float) -> float:
    return failure_rate * ranks / 1000
