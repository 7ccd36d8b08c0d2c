"""Counts the host memory that snapshots take, from the parameters' specs. Only a plugin's own module needs torch."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchtitan.layout.degrees import Layout, split_layers
from torchtitan.optim.rules.specs import ADAM, spec_of
from torchtitan.planning.approximations import with_vocabulary
from torchtitan.recipe.resolve import Recipe, check_recipe

GENERATIONS = 2  # the one before stays until the next is whole
_FLOAT32 = 4


class _Parameter(NamedTuple):
    shape: tuple[int, ...]
    tp_dim: int | None  # None: tensor parallelism replicates it
    routed: bool  # a stack of experts
    copies: int  # the weight, the optimizer's slots and the running average
    counters: int


def node_bytes(recipe: Recipe, ranks_each: int) -> int:
    """Counts the bytes on the worst node, which keeps its own ranks' parts and those of the node before it."""
    own = own_bytes(rank_bytes(recipe), ranks_each)
    generations = GENERATIONS + bool(recipe.config.fault_tolerance.audit_interval)  # the last that has passed one
    return generations * max(size + (own[node - 1] if len(own) > 1 else 0) for node, size in enumerate(own))


def own_bytes(parts: list[int], ranks_each: int) -> list[int]:
    """Sums, for each node, its own ranks' parts."""
    return [sum(parts[first : first + ranks_each]) for first in range(0, len(parts), ranks_each)]


def rank_bytes(recipe: Recipe) -> list[int]:
    """Counts each rank's part of one snapshot, or of one checkpoint. Only the first replica of a shard has it."""
    if not recipe.config.model.vocab_size:  # the vocabulary also moves a pipeline's split points
        recipe = check_recipe(with_vocabulary(recipe.config)[0], recipe.layout.ranks)
    layout, pipeline = recipe.layout, recipe.pipeline
    stages = zip(pipeline.stages, pipeline.stage_ranks, strict=True) if pipeline else ()
    owners = {unit: owner for units, owner in stages for unit in units}
    held = [Counter[_Parameter]() for _ in range(layout.pp)]
    for unit, parameter in _parameters(recipe):
        held[owners[unit] if pipeline else 0][parameter] += 1
    replica = layout.dp_shard * layout.cp * layout.tp
    parts = []
    for counts in held:
        parts += [sum(n * _bytes(each, layout, rank) for each, n in counts.items()) for rank in range(replica)]
        parts += [0] * (replica * (layout.dp_replicate - 1))
    return parts


def _bytes(parameter: _Parameter, layout: Layout, rank: int) -> int:
    """Counts a parameter's bytes on a `rank` that is numbered within one replica of one pipeline rank."""
    if parameter.routed and layout.ep > 1:
        dim: int | None = 0
        inner, shards = layout.ep, layout.expert_shards
    else:
        dim, inner, shards = parameter.tp_dim, layout.tp, layout.dp_shard * layout.cp
    shard, index = divmod(rank, inner)
    sizes = list(parameter.shape)
    if dim is not None:
        sizes[dim] = _chunk(sizes[dim], inner, index)
    elif index:
        return 0
    # FSDP shards what is left: a stack of experts along its first dimension that divides evenly.
    dim = next((at for at, size in enumerate(sizes) if size % shards == 0), 0) if parameter.routed else 0
    sizes[dim] = _chunk(sizes[dim], shards, shard)
    return _FLOAT32 * (parameter.copies * math.prod(sizes) + (parameter.counters if rank == 0 else 0))


def _chunk(size: int, parts: int, index: int) -> int:
    """Returns the size of one part as `torch.chunk` splits, so the last parts may be short or empty."""
    most = math.ceil(size / parts)
    return max(0, min(most, size - index * most))


def _parameters(recipe: Recipe) -> Iterator[tuple[str, _Parameter]]:
    """Yields each saved parameter with the name of the unit by which a pipeline places it."""
    config, model, rule = recipe.config, recipe.description, spec_of(recipe.config.optimizer)
    split_mixers = split_layers(config.parallelism.tensor_parallel_attention_layers, model.cost)
    split_mlps = split_layers(config.parallelism.tensor_parallel_mlp_layers, model.cost)
    # A hand-written module may have a parameter outside all units, which goes with the end of its block or model.
    last_units = {unit.layer: unit for unit in model.units}
    for name, param in (model.adapters or model.unique_params).items():
        unit = model.unit_of(name) or last_units[model.layer_of(name)]
        is_split = unit.layer is None or unit.layer in (split_mixers if unit.kind == "mixer" else split_mlps)
        copies, counters = 1, 0
        if param.trainable:
            spec = ADAM if rule.whole_matrices and not param.is_matrix else rule
            copies, counters = 1 + bool(config.training.ema_decay) + len(spec.slots), len(spec.counters)
        tp_dim = param.tp_dim if is_split and not (param.routed and config.training.bitwise) else None
        yield unit.name, _Parameter(param.shape or (1,), tp_dim, param.routed, copies, counters)
