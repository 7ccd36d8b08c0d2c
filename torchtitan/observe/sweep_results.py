"""Compares a sweep's trials: the mean over seeds, the best settings for each size, and the edges of the grid."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from torchtitan.config.keys import KEYS, bare_type, nest
from torchtitan.config.schema import Config
from torchtitan.errors import count_of
from torchtitan.observe.sweep_record import SEED, Trial

T = TypeVar("T")

BUDGET_KEYS = ("training.steps", "training.total_tokens", "training.tokens_per_parameter")
# More of these nearly always wins, so the other keys are compared at each of their values.
SIZE_KEYS = (
    *("model.flavor", "model.dim", "model.n_layers", "model.ffn_hidden_dim", "model.moe.n_experts"),
    *("model.moe.hidden_dim", *BUDGET_KEYS),
)


def written(value: Any) -> str:
    """Returns a setting's value much as TOML would have it."""
    return "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {written(value)}" for key, value in settings.items())


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def grouped(items: Iterable[T], by: Callable[[T], Hashable]) -> list[list[T]]:
    groups: defaultdict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return list(groups.values())


def identity_of(settings: Mapping[str, Any], without: Iterable[str] = ()) -> str:
    return json.dumps({key: settings[key] for key in settings.keys() - without}, sort_keys=True)


@dataclass(frozen=True)
class Point:
    """The trials that differ only in their seed."""

    trials: list[Trial]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.trials[0].info.settings.items() if key != SEED}

    @property
    def size(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in SIZE_KEYS if key in self.settings}

    @cached_property
    def losses(self) -> list[float]:
        return [trial.loss for trial in self.trials if trial.loss is not None]

    @property
    def diverged(self) -> bool:
        return any(trial.diverged for trial in self.trials)

    @property
    def loss(self) -> float | None:
        """The mean, or None unless every seed has finished. A mean of the seeds that happen to last would flatter."""
        return statistics.fmean(self.losses) if len(self.losses) == len(self.trials) else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over the seeds."""
        return statistics.stdev(self.losses) if self.loss is not None and len(self.losses) > 1 else None

    @property
    def bits_per_byte(self) -> float | None:
        known = [trial.result.bits_per_byte for trial in self.trials if trial.result and trial.result.bits_per_byte]
        return statistics.fmean(known) if len(known) == len(self.trials) else None

    @property
    def scale(self) -> tuple[str, str | None] | None:
        """Says what the loss was measured on. Only losses with equal scales compare."""
        return next(((each.result.loss_kind, each.result.held_out) for each in self.trials if each.result), None)


class Edge(NamedTuple):
    key: str
    value: float
    side: str  # `lowest` or `highest`


class Optimum(NamedTuple):
    """The best point of one size."""

    point: Point
    edges: list[Edge]


class Results:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        self.points = [*map(Point, grouped(trials, lambda trial: identity_of(trial.info.settings, [SEED])))]
        scales = Counter(point.scale for point in self.points if point.loss is not None)
        self.scales = [scale for scale, _ in scales.most_common()]

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for point in self.points for key in point.settings))

    def set_label(self, point: Point) -> str:
        """Names the point's held-out set if the sweep has several, and is otherwise empty."""
        has_label = len(self.scales) > 1 and point.loss is not None
        return f"set {self.scales.index(point.scale) + 1}" if has_label else ""

    def shown_loss(self, point: Point) -> str:
        if point.loss is None:
            count = sum(trial.diverged if point.diverged else trial.result is None for trial in point.trials)
            share = f" ({count} of {len(point.trials)} seeds)" if len(point.trials) > 1 else ""
            return ("diverged" if point.diverged else "unfinished") + share
        spread, label = "" if point.spread is None else f" ± {point.spread:.4f}", self.set_label(point)
        return f"{point.loss:.4f}{spread}" + (f" ({label})" if label else "")

    @cached_property
    def ranked(self) -> list[Point]:
        """The points by held-out set and then by loss. Diverged ones follow, and then the unfinished."""

        def rank(point: Point) -> tuple[float, float]:
            if point.loss is None:
                return math.inf, not point.diverged
            return self.scales.index(point.scale), point.loss

        return sorted(self.points, key=rank)

    @property
    def best(self) -> Point | None:
        """The point with the lowest loss on the held-out set that most points share."""
        return self.ranked[0] if self.scales else None

    @cached_property
    def optima(self) -> list[Optimum]:
        """The best point of each size on each held-out set, in the order of the trials."""
        scored = (point for point in self.points if point.loss is not None)
        groups = grouped(scored, lambda point: (identity_of(point.size), point.scale))
        return [Optimum(best, self._edges(best)) for best in (min(each, key=lambda p: p.loss or 0) for each in groups)]

    @cached_property
    def _points_along(self) -> dict[tuple[str, str], list[Point]]:
        """For each key and each choice of all the other settings, the points that give the key a number."""
        points = defaultdict(list)
        for point in self.points:
            for key, value in point.settings.items():
                if is_number(value) and key not in SIZE_KEYS:
                    points[key, identity_of(point.settings, [key])].append(point)
        return points

    def _edges(self, best: Point) -> list[Edge]:
        edges = []
        for key, value in best.settings.items():
            along = self._points_along.get((key, identity_of(best.settings, [key])), [])
            tried = [point.settings[key] for point in along if point.loss is None or point.scale == best.scale]
            if len(tried) > 1 and value in (min(tried), max(tried)) and not _is_limit(key, value, value == min(tried)):
                edges.append(Edge(key, value, "lowest" if value == min(tried) else "highest"))
        return edges

    def notes(self) -> list[str]:
        notes = []
        for point, edges in self.optima:
            start = f"With {listed(point.size)}, the" if point.size else "The"
            notes += [
                f"{start} best {edge.key}, {written(edge.value)}, lies at the edge of the grid. Add a "
                f"{'lower' if edge.side == 'lowest' else 'higher'} value."
                for edge in edges
            ]
        if len(self.scales) > 1:
            notes.append(
                f"The losses are on {len(self.scales)} different held-out sets, and compare only within one. The best "
                "is that of set 1. For one set, give all trials the same validation keys and tokenizer, and set "
                "validation.seq_len."
            )
        if any(scale and scale[0] == "training" for scale in self.scales):
            notes.append("A trial without validation.enable has its last training loss, which is noisy.")
        if unfinished := sum(trial.result is None for trial in self.trials):
            notes.append(f"There is no result yet for {count_of(unfinished, 'trial')} of {len(self.trials):,}.")
        return notes

    def as_json(self) -> dict[str, Any]:
        edges = {id(optimum.point): [edge._asdict() for edge in optimum.edges] for optimum in self.optima}

        def of_optimum(point: Point) -> dict[str, Any]:
            return _point_json(point) | {"edges": edges[id(point)]}

        return {
            "trials": [*map(_trial_json, self.trials)],
            "means": [*map(_point_json, self.ranked)],
            "best": of_optimum(self.best) if self.best else None,
            "best_by_size": [of_optimum(optimum.point) for optimum in self.optima],
            "notes": self.notes(),
        }


def _is_limit(key: str, value: float, is_lowest: bool) -> bool:
    """Whether the key takes no value beyond this one, as with a weight decay of 0."""
    if key not in KEYS:
        return False
    step = 1 if bare_type(KEYS[key].annotation) is int else max(abs(value), 1e-30) * 1e-9
    try:
        Config.model_validate(nest({key: value - step if is_lowest else value + step}))
    except ValidationError as error:
        return error.errors()[0]["type"].startswith(("greater_than", "less_than"))
    return False


def _trial_json(trial: Trial) -> dict[str, Any]:
    result = trial.result.model_dump(exclude={"format_version"}) if trial.result else {"loss": None}
    state = {"folder": str(trial.folder), "status": trial.status, "diverged": trial.diverged}
    return trial.info.model_dump(exclude={"name"}) | state | result


def _point_json(point: Point) -> dict[str, Any]:
    return {
        "settings": point.settings,
        "loss": point.loss,
        "spread": point.spread,
        "bits_per_byte": point.bits_per_byte,
        "diverged": point.diverged,
        "trials": [trial.info.index for trial in point.trials],
    }
