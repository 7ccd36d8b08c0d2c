"""Works out what the update rule holds, computes and sends, for the memory and time models."""

import functools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchtitan.config.schema import OptimizerConfig, OptimizerGroupConfig
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.widths import BlockKind, block_kinds, params_by_layer
from torchtitan.formula.work import StageContents
from torchtitan.models.description import ModelDescription
from torchtitan.models.specs.params import ParamSpec
from torchtitan.optim.groups import group_of
from torchtitan.optim.owners import bucket_size
from torchtitan.optim.rules.specs import ADAM, spec_of
from torchtitan.recipe.resolve import Recipe


class StateSlots(NamedTuple):
    """Counts the float32 values of optimizer state for each weight."""

    blocks: int
    ends: int  # the embedding and the output


def slots_of(settings: OptimizerConfig) -> StateSlots:
    spec = spec_of(settings)
    return StateSlots(len(spec.slots), len((ADAM if spec.whole_matrices else spec).slots))


class OwnedMatrices(NamedTuple):
    """Describes the whole matrices that the busiest rank transforms, among those that are sharded alike."""

    flops: float
    elements: float
    bucket: float  # of those, the most in one round
    held: float  # its shards of all of them
    hops: int  # the mesh dimensions that split them


def matrix_bytes(recipe: Recipe, device: DeviceMemory) -> int:
    """Returns the size of one element of a whole matrix."""
    config = recipe.config
    precision = config.optimizer.muon.precision if config.optimizer.name == "Muon" else "float32"
    return device.value_bytes(config.training.mixed_precision_param if precision == "auto" else precision)


def owned_matrices(recipe: Recipe, stages: Sequence[StageContents], device: DeviceMemory) -> list[OwnedMatrices]:
    """Returns one entry for the routed experts and one for the rest, or none for a rule that works on shards."""
    settings, layout = recipe.config.optimizer, recipe.layout
    if not (flops := spec_of(settings).matrix_flops):
        return []
    ranks, found = layout.ranks // layout.pp, []
    for experts in (False, True):
        counts: dict[tuple[int, int], float] = {}
        for group in (group for stage in stages for group in stage.groups if group.number):
            for (shape, is_expert), count in _block_matrices(recipe.description)[group.kind].items():
                if is_expert == experts:
                    counts[shape] = counts.get(shape, 0) + group.number * count
        if not counts:
            continue
        # No matrix is divided, so with more ranks than matrices the largest one sets the pace.
        costs = {shape: flops(*shape, settings) for shape in counts}
        work = max(sum(costs[shape] * count for shape, count in counts.items()) / ranks, *costs.values())
        total, largest = sum(math.prod(shape) * count for shape, count in counts.items()), max(map(math.prod, counts))
        elements = max(total / ranks, largest)
        bucket = min(elements, max(largest, bucket_size(device.is_cpu) // largest * largest))
        hops = (layout.dp_shard * layout.cp > 1) + (layout.tp > 1)
        if experts:  # FSDP gives each rank whole experts where it can
            count = max(layer.n_experts for layer in recipe.cost.layers) // layout.ep
            are_split = layout.tp > 1 and layout.ep == 1 and not recipe.config.training.bitwise
            hops = (count % layout.expert_shards > 0) + are_split
        found.append(OwnedMatrices(work, elements, bucket, total * layout.dp_replicate / ranks, hops))
    return found


def exchange_bytes(recipe: Recipe, stages: Sequence[StageContents], device: DeviceMemory) -> float:
    """Counts the buffers of the rounds in flight, two for each all-to-all, and the transform's temporaries."""
    sizes = [
        2 * min(max(0, owned.elements - owned.bucket), 2 * owned.hops * owned.bucket)
        + (4 + bool(owned.hops) + (recipe.layout.dp_replicate > 1)) * owned.bucket
        for owned in owned_matrices(recipe, stages, device)
    ]
    return matrix_bytes(recipe, device) * max(sizes, default=0)


@functools.lru_cache(maxsize=2**4)
def _block_matrices(model: ModelDescription) -> dict[BlockKind, dict[tuple[tuple[int, int], bool], float]]:
    """Counts the matrices that train in the mean block of each kind, by their shape and whether they are routed."""
    kinds = block_kinds(model)
    number = Counter(kinds)
    means: dict[BlockKind, dict[tuple[tuple[int, int], bool], float]] = {kind: {} for kind in kinds}
    for kind, params in zip(kinds, params_by_layer(model), strict=True):
        for param in params.values():
            if param.is_matrix and param.trainable:
                key = (param.shape[-2], param.shape[-1]), param.routed
                means[kind][key] = means[kind].get(key, 0) + math.prod(param.shape[:-2]) / number[kind]
    return means


class OffloadedShares(NamedTuple):
    """Gives the share of each part's weights whose state `[[optimizer.groups]]` keeps in host memory."""

    embedding: float = 0.0
    mean_block: float = 0.0
    least_block: float = 0.0
    head: float = 0.0


@functools.lru_cache(maxsize=2**4)
def offloaded_shares(groups: tuple[OptimizerGroupConfig, ...], model: ModelDescription) -> OffloadedShares:
    if not any(group.offload_state for group in groups):
        return OffloadedShares()

    def share(params: Mapping[str, ParamSpec]) -> float:
        sizes = {name: param.numel for name, param in params.items() if param.trainable}
        away = sum(size for name, size in sizes.items() if group_of(name, groups).offload_state)
        return away / max(1, sum(sizes.values()))

    embedding, head = (
        share({name: param for name, param in model.unique_params.items() if model.unit_of(name) is unit})
        for unit in (model.embedding, model.head)
    )
    blocks = [share(params) for params in params_by_layer(model)]
    return OffloadedShares(embedding, statistics.fmean(blocks), min(blocks), head)
