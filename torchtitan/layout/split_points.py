"""Chooses the points at which a pipeline splits the model. A stage is a run of the units that the model lists."""

import functools
import itertools
import math

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import InputError, shown
from torchtitan.layout.model_cost import ModelCost

Stage = tuple[str, ...]


def named_stages(parallelism: ParallelismConfig, model: ModelCost) -> list[Stage] | None:
    """Returns the stages that the file gives by name, or None if it gives none."""
    units = tuple(model.units)
    if parallelism.module_fqns_per_model_part:
        key = "parallelism.module_fqns_per_model_part"
        stages = [
            tuple(unit for name in part for unit in _units_of(name, model, key))
            for part in parallelism.module_fqns_per_model_part
        ]
        if not all(stages):
            raise InputError(f"{key} has an empty stage.")
        for found, expected in itertools.zip_longest(itertools.chain(*stages), units, fillvalue="nothing"):
            if found != expected:
                raise InputError(f"{key} has {found} where {expected} belongs. List every module once, in order.")
        return _with_whole_depths(stages, model, key)
    if points := parallelism.pipeline_parallel_split_points:
        key = "parallelism.pipeline_parallel_split_points"
        starts = [units.index(_units_of(name, model, key)[0]) for name in points]
        if starts != sorted(set(starts)) or starts[0] == 0:
            raise InputError(f"{key} = {shown(points)} must follow the model's order, from layers.0, with no repeat.")
        return _with_whole_depths(_split(units, starts), model, key)
    return None


def _with_whole_depths(stages: list[Stage], model: ModelCost, key: str) -> list[Stage]:
    """Returns the stages if the last has every depth of multi-token prediction, since they share its output layer."""
    for unit in itertools.chain(*stages[:-1]):
        if (model.units[unit] or 0) >= model.n_layers:
            raise InputError(
                f"{key} separates {unit}, which belongs to multi-token prediction, from the output layer. Start the "
                f"last stage at layers.{model.n_layers} or earlier."
            )
    return stages


def stages_of_size(parallelism: ParallelismConfig, layers_per_stage: int, n_layers: int) -> int:
    return math.ceil((n_layers + sum(_end_costs(parallelism, 1, 1))) / layers_per_stage)


def balanced_stages(
    parallelism: ParallelismConfig, model: ModelCost, seq_len: int, count: int, forward_only: int = 0
) -> list[Stage]:
    """Balances the stages by FLOPs, in units of the mean block. The last may hold only the output layer.

    Any depths of multi-token prediction count as part of the output layer. The first `forward_only` blocks have no
    backward pass, and so a third of their FLOPs.
    """
    by_size = parallelism.pipeline_parallel_layers_per_stage is not None
    output_flops = model.head_flops + sum(layer.flops(seq_len) for layer in model.layers[model.n_layers :])
    usual = (1, 1) if by_size else (0, output_flops / _mean_flops(model, seq_len))
    return list(_balanced(model, seq_len, count, by_size, *_end_costs(parallelism, *usual), forward_only))


@functools.lru_cache(maxsize=2**4)
def _mean_flops(model: ModelCost, seq_len: int) -> float:
    return sum(layer.flops(seq_len) for layer in model.trunk) / model.n_layers


@functools.lru_cache(maxsize=2**8)  # a search asks for the same few many thousands of times
def _balanced(
    model: ModelCost, seq_len: int, count: int, by_size: bool, first: float, last: float, forward_only: int
) -> list[Stage]:
    ends = [first, *[0] * (count - 2), last]
    layers = [1] * (count - 1) + [0]
    # Where blocks cost the same, handing each to the lightest stage is optimal.
    for _ in range(model.n_layers - sum(layers)):
        # On a tie the later stage takes it: earlier ones hold more microbatches in flight.
        layers[min(reversed(range(count)), key=lambda stage: layers[stage] + ends[stage])] += 1
    bounds = [0, *itertools.accumulate(layers)]
    if (forward_only or not model.is_uniform) and not by_size:
        costs = [layer.flops(seq_len) / _mean_flops(model, seq_len) for layer in model.trunk]
        _even_out(bounds, [cost / 3 if index < forward_only else cost for index, cost in enumerate(costs)], ends)
    layer_of = list(model.units.values())
    starts = [layer_of.index(layer) for layer in range(model.n_layers)]
    starts.append(starts[-1] + layer_of.count(model.n_layers - 1))  # of what follows the last block
    return _split(tuple(model.units), [starts[bound] for bound in bounds[1:-1]])


def _even_out(bounds: list[int], costs: list[float], ends: list[float]) -> None:
    """Moves the split points for as long as that lightens the heavier of two neighbouring stages."""
    before, last = [0.0, *itertools.accumulate(costs)], len(ends) - 1

    def heavier(stage: int, bound: int) -> float:
        left, right = before[bound] - before[bounds[stage - 1]], before[bounds[stage + 1]] - before[bound]
        return max(left + ends[stage - 1], right + ends[stage])

    moved = True
    while moved:
        moved = False
        for stage in range(1, last + 1):
            places = range(bounds[stage - 1] + 1, bounds[stage + 1] + (stage == last))
            best = min(places, key=functools.partial(heavier, stage))
            if heavier(stage, best) < heavier(stage, bounds[stage]) - 1e-9:
                bounds[stage], moved = best, True


def _end_costs(parallelism: ParallelismConfig, first: float, last: float) -> tuple[float, float]:
    given_first = parallelism.pipeline_parallel_first_stage_less_layers
    given_last = parallelism.pipeline_parallel_last_stage_less_layers
    return first if given_first is None else given_first, last if given_last is None else given_last


def _split(units: Stage, starts: list[int]) -> list[Stage]:
    return [units[start:stop] for start, stop in itertools.pairwise([0, *starts, len(units)])]


def _units_of(name: str, model: ModelCost, key: str) -> Stage:
    found = tuple(unit for unit in model.units if f"{unit}.".startswith(f"{name}."))
    if not found:
        raise InputError(
            f"{key} names {shown(name)}, which the model lacks. Use tok_embeddings, layers.N or "
            f"layers.N.feed_forward with N from 0 to {len(model.layers) - 1}, norm or output."
        )
    return found
