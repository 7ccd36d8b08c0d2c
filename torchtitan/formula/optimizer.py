"""Works out what the update rule holds, computes and sends, for the memory and time models."""

import functools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.config.schema import OptimizerConfig, OptimizerGroupConfig
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.work import StageContents
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.decoder import MOE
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
        for kind in (kind for stage in stages for kind in stage.kinds if kind.number):
            for (shape, is_expert), count in _block_matrices(recipe.shape)[kind.sparse].items():
                if is_expert == experts:
                    counts[shape] = counts.get(shape, 0) + kind.number * count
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
            hops = (count % layout.expert_shards > 0) + (layout.tp > 1 and layout.ep == 1)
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


@functools.cache
def _block_matrices(shape: ModelShape) -> dict[bool, dict[tuple[tuple[int, int], bool], float]]:
    """In the mean dense and sparse block: how many matrices have each shape, and are experts or not."""
    if isinstance(shape, DecoderShape):
        layers = [
            [tensor.shape for name, tensor in layer.tensors(shape.dim, 1).items() if f"{MOE}.router." not in name]
            for layer in shape.spec.layers
        ]
    else:
        from torchtitan.models.build import build_module
        from torchtitan.models.families import family_of
        from torchtitan.optim.matrices import block_matrices

        model, plan = build_module(shape), family_of(shape).plan
        sizes = {name: tuple(model.get_parameter(name).shape) for name in block_matrices(model, plan)}
        prefixes = (f"{plan.blocks}.{layer}." for layer in range(shape.n_layers))
        layers = [[size for name, size in sizes.items() if name.startswith(prefix)] for prefix in prefixes]
    kinds = [any(len(size) == 3 for size in layer) for layer in layers]
    number, means = Counter(kinds), dict[bool, dict[tuple[tuple[int, int], bool], float]]()
    for sparse, layer in zip(kinds, layers, strict=True):
        counts = means.setdefault(sparse, {})
        for size in (size for size in layer if len(size) > 1):
            key = (size[-2], size[-1]), len(size) == 3
            counts[key] = counts.get(key, 0) + math.prod(size[:-2]) / number[sparse]
    return means


class OffloadedShares(NamedTuple):
    """Gives the share of each part's weights whose state `[[optimizer.groups]]` keeps in host memory."""

    embedding: float = 0.0
    mean_block: float = 0.0
    least_block: float = 0.0
    head: float = 0.0


@functools.cache
def offloaded_shares(groups: tuple[OptimizerGroupConfig, ...], shape: ModelShape) -> OffloadedShares:
    if not any(group.offload_state for group in groups):
        return OffloadedShares()
    # Groups match names, which only the model knows. No other plan needs torch.
    from torchtitan.models.build import build_module
    from torchtitan.models.families import family_of
    from torchtitan.optim.groups import group_of

    family = family_of(shape)
    weights = dict(build_module(shape).named_parameters())

    def share(module: str) -> float:
        sizes = {name: weight.numel() for name, weight in weights.items() if name.startswith(f"{module}.")}
        away = sum(size for name, size in sizes.items() if group_of(name, groups).offload_state)
        return away / max(1, sum(sizes.values()))

    plan = family.plan
    blocks = [share(f"{plan.blocks}.{layer}") for layer in range(shape.n_layers)]
    return OffloadedShares(share(plan.embedding), statistics.fmean(blocks), min(blocks), share(plan.head))
