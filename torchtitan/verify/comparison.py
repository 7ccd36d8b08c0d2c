"""Compares what a layout computed with what one process did."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchtitan.verify.routing import RoutingComparison, RoutingTrace, compare_routing

GRADIENT_TOLERANCE = 1e-5  # of the largest gradient
CURVE_TOLERANCE = 1e-4
# A gradient below this share of the model's largest is zero apart from rounding, as a key's bias is without RoPE.
ZERO = 1e-7
WORST = 5  # how many weights a report names


class Limits(NamedTuple):
    """The errors that rounding may cause. `python -m benchmarks.verify_limits` measures those that it does."""

    loss: float
    grad_norm: float
    gradient: float  # in any element, as a share of the largest in the model
    tensor: float  # the same, as a share of the largest in that gradient, so that a small one cannot hide
    scale: float  # of a whole gradient. Rounding averages out of this, and a wrong factor does not
    update: float  # in any element, as a share of that weight's largest update
    # Adam divides by each element's size, and so magnifies the rounding of small ones. The updates of those below
    # this share of their gradient's largest are left out.
    floor: float
    # Muon spreads the rounding over a whole matrix, and magnifies it up to 485 times where singular values are small.
    # So this takes the place of `update`: the error's RMS in any shard, as a share of the update's.
    matrix_update: float


LIMITS = {
    "float32": Limits(
        loss=CURVE_TOLERANCE,
        grad_norm=CURVE_TOLERANCE,
        gradient=GRADIENT_TOLERANCE,
        tensor=1e-4,
        scale=1e-4,
        update=1e-2,
        floor=1e-3,
        matrix_update=2e-3,
    ),
    "bfloat16": Limits(
        loss=0.03, grad_norm=0.05, gradient=0.05, tensor=0.15, scale=0.012, update=0.5, floor=0.25, matrix_update=0.25
    ),
    "float8": Limits(
        loss=0.05, grad_norm=0.1, gradient=0.1, tensor=0.6, scale=0.07, update=0.6, floor=0.5, matrix_update=0.8
    ),
}


class TracedShard(NamedTuple):
    box: tuple[range, ...]
    values: np.ndarray


@dataclass(frozen=True)
class Trace:
    """What one rank computed in the steps that are compared."""

    losses: list[float]
    grad_norms: list[float]
    gradients: dict[str, TracedShard]
    updates: dict[str, TracedShard] = field(default_factory=dict)
    rounding: dict[str, float] = field(default_factory=dict)  # what storing a weight at each step may add to its update
    precision: str = "float32"
    kernels: str = ""
    compiled: bool = False
    routing: RoutingTrace | None = None  # only a sparse model has one
    matrices: set[str] = field(default_factory=set)  # the weights that are updated as whole matrices
    frozen: set[str] = field(default_factory=set)  # the weights that do not train
    mtp_losses: list[float] = field(default_factory=list)
    distillation_losses: list[float] = field(default_factory=list)

    @property
    def all_losses(self) -> list[float]:
        return self.losses + self.mtp_losses + self.distillation_losses


class Mismatch(NamedTuple):
    name: str
    measure: str  # a field of `Limits`
    error: float
    limit: float


@dataclass(frozen=True)
class Comparison:
    max_loss_error: float
    max_grad_norm_error: float
    # These four are by weight, in the model's order.
    grad_errors: dict[str, float]
    tensor_errors: dict[str, float]
    scale_errors: dict[str, float]
    update_errors: dict[str, float]
    limits: Limits
    routing: RoutingComparison | None = None
    matrix_update_errors: dict[str, float] = field(default_factory=dict)

    @property
    def max_grad_error(self) -> float:
        return max(self.grad_errors.values())

    @property
    def max_tensor_error(self) -> float:
        return max(self.tensor_errors.values())

    @property
    def max_scale_error(self) -> float:
        return max(self.scale_errors.values())

    @property
    def max_update_error(self) -> float:
        return max(self.update_errors.values(), default=0.0)

    @property
    def max_matrix_update_error(self) -> float:
        return max(self.matrix_update_errors.values(), default=0.0)

    @property
    def mismatches(self) -> list[Mismatch]:
        """A mismatch for each weight over a limit, the worst first. Gradients precede the updates that they cause."""
        gradients = self._over("tensor", self.tensor_errors) + self._over("scale", self.scale_errors)
        gradients += self._over("gradient", self.grad_errors)
        found: dict[str, Mismatch] = {}
        updates = self._over("update", self.update_errors) + self._over("matrix_update", self.matrix_update_errors)
        for kind in (gradients, updates):
            for mismatch in sorted(kind, key=lambda mismatch: -mismatch.error / mismatch.limit):
                found.setdefault(mismatch.name, mismatch)
        return list(found.values())

    def _over(self, measure: str, errors: dict[str, float]) -> list[Mismatch]:
        limit = getattr(self.limits, measure)
        return [Mismatch(name, measure, error, limit) for name, error in errors.items() if error > limit]

    @property
    def first_mismatch(self) -> str | None:
        """The first weight whose gradient differs, or else the first whose update does."""
        mismatches = self.mismatches
        names = {each.name for each in mismatches if "update" not in each.measure} or {each.name for each in mismatches}
        return next((name for name in self.grad_errors | self.update_errors if name in names), None)

    @property
    def ok(self) -> bool:
        curves = self.max_loss_error <= self.limits.loss and self.max_grad_norm_error <= self.limits.grad_norm
        return curves and not self.mismatches and (self.routing is None or self.routing.holds(self.limits.loss))

    def __str__(self) -> str:
        limits = self.limits
        rows = [
            ("loss", self.max_loss_error, limits.loss, ""),
            ("gradient norm", self.max_grad_norm_error, limits.grad_norm, ""),
            ("gradients", self.max_grad_error, limits.gradient, " of the model's largest element"),
            ("each gradient", self.max_tensor_error, limits.tensor, " of its own largest element"),
            ("its scale", self.max_scale_error, limits.scale, ""),
            ("each update", self.max_update_error, limits.update, " of its own largest element"),
        ]
        if self.matrix_update_errors:
            rows.append(("whole matrices", self.max_matrix_update_error, limits.matrix_update, " of the update's RMS"))
        lines = [f"{name:<15}{error:.1e}  (limit {limit:.2g}{unit})" for name, error, limit, unit in rows]
        lines += self.routing.lines(limits.loss) if self.routing else []
        if mismatches := self.mismatches:
            lines.append(f"{len(mismatches)} of {len(self.grad_errors)} parameters differ. The worst:")
            lines += [f"  {each.name}: {each.measure} error {each.error:.1e}" for each in mismatches[:WORST]]
        return "\n".join(lines)


def compare(reference: Trace, ranks: Sequence[Trace], precision: str = "float32") -> Comparison:
    """Compares every rank's copy of every value. One that is missing, or NaN, is infinitely wrong."""
    limits = LIMITS[precision]
    if precision != "float32":  # its rounding grows with the norm
        limits = limits._replace(grad_norm=limits.grad_norm * max(reference.grad_norms, default=1.0))
    sizes = {name: _largest(shard.values) for name, shard in reference.gradients.items()}
    largest = max(sizes.values())
    zero = ZERO * largest
    gradients, tensors, scales, updates, matrices = {}, {}, {}, {}, {}
    for name, (_, expected) in reference.gradients.items():
        copies = [rank.gradients[name] for rank in ranks if name in rank.gradients]
        error = _worst_difference(expected, copies)
        gradients[name] = _share(error, largest) if largest else math.inf  # with no gradient, nothing is proved
        if sizes[name] < zero:  # it has no size of its own
            tensors[name] = scales[name] = 0.0
            continue
        tensors[name] = _share(error, sizes[name])
        scales[name] = _scale_error(expected, copies) if math.isfinite(gradients[name]) else math.inf
        if name in reference.matrices:
            shards = [rank.updates[name] for rank in ranks if name in rank.updates]
            matrices[name] = _rms_error(reference.updates[name].values, shards, reference.rounding[name])
        elif name in reference.updates:
            update, counted = reference.updates[name].values, np.abs(expected) >= limits.floor * sizes[name]
            error = _worst_difference(update, [rank.updates[name] for rank in ranks if name in rank.updates], counted)
            updates[name] = _share(max(0.0, error - reference.rounding[name]), _largest(update))
    for name in (name for name in reference.updates if name in reference.frozen):
        updates[name] = 0.0 if _stayed_frozen(name, reference, ranks) else math.inf
    losses = max(_distance(rank.all_losses, reference.all_losses) for rank in ranks)
    norms = max(_distance(rank.grad_norms, reference.grad_norms) for rank in ranks)
    routed = [rank.routing for rank in ranks if rank.routing]
    routing = compare_routing(reference.routing, routed, precision) if reference.routing else None
    return Comparison(losses, norms, gradients, tensors, scales, updates, limits, routing, matrices)


def _stayed_frozen(name: str, reference: Trace, ranks: Sequence[Trace]) -> bool:
    """Returns whether no rank gave that weight a gradient or changed any element of it."""
    if any(name in rank.gradients for rank in ranks):
        return False
    shards = [rank.updates[name] for rank in ranks if name in rank.updates]
    return _worst_difference(np.zeros_like(reference.updates[name].values), shards) == 0


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0.0))


def _share(error: float, size: float) -> float:
    if 0 < size < math.inf:
        return error / size
    return math.inf if error else 0.0


def _placed(shards: Sequence[TracedShard]) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    return ((tuple(slice(axis.start, axis.stop) for axis in box), values) for box, values in shards)


def _worst_difference(expected: np.ndarray, shards: Sequence[TracedShard], counted: np.ndarray | None = None) -> float:
    worst, seen = 0.0, np.zeros(expected.shape, dtype=bool)
    for index, values in _placed(shards):
        worst = max(worst, _distance(values, expected[index], True if counted is None else counted[index]))
        seen[index] = True
    return worst if seen.all() else math.inf


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(1, values.size))


def _rms_error(expected: np.ndarray, shards: Sequence[TracedShard], rounding: float) -> float:
    if math.isinf(_worst_difference(expected, shards)):
        return math.inf
    error = max(_rms(values - expected[index]) for index, values in _placed(shards))
    return _share(max(0.0, error - rounding), _rms(expected))


def _scale_error(expected: np.ndarray, shards: Sequence[TracedShard]) -> float:
    """Returns how far from 1 the factor is that best fits the expected gradient to the one found."""
    along = length = 0.0
    for index, values in _placed(shards):
        wanted = expected[index].astype(np.float64)
        along += float(((values - wanted) * wanted).sum())
        length += float(np.square(wanted).sum())
    return _share(abs(along), length)


def _distance(
    found: Sequence[float] | np.ndarray, expected: Sequence[float] | np.ndarray, counted: np.ndarray | bool = True
) -> float:
    if np.shape(found) != np.shape(expected):
        return math.inf
    differences = np.abs(np.subtract(found, expected))
    return float(differences.max(initial=0.0, where=counted)) if np.isfinite(differences).all() else math.inf
