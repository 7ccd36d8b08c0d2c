"""Works out what each pipeline rank holds and how its schedule makes it wait, for the memory and time models."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchtitan.config.schema import Config
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.widths import BlockKind, Widths, block_kinds, trained_share
from torchtitan.kernels.options import chunk_rows
from torchtitan.layout.degrees import Layout
from torchtitan.layout.pipeline import IN_ROUNDS, V_SHAPED
from torchtitan.layout.split_points import Stage
from torchtitan.models.description import ModelDescription
from torchtitan.recipe.resolve import Recipe


class BlockGroup(NamedTuple):
    """Counts a stage's blocks of one kind. A block that a split point divides counts as a half on each side."""

    kind: BlockKind
    number: float
    recomputed: float  # of those, the ones that backward recomputes whole
    expert_layers: int  # of those, the ones whose experts the stage holds

    @property
    def in_backward(self) -> float:
        """The number of them that have a backward pass."""
        return self.number if self.kind.has_backward else 0


class StageContents(NamedTuple):
    """Lists what one pipeline stage holds."""

    groups: tuple[BlockGroup, ...]  # one for each kind of block that the model has
    first: bool
    last: bool
    # Whether it computes its input's gradient, or the embedding's, and whether it has a backward pass at all.
    sends_gradient: bool
    has_backward: bool

    @property
    def blocks(self) -> float:
        return sum(group.number for group in self.groups)

    @property
    def expert_layers(self) -> int:
        return sum(group.expert_layers for group in self.groups)


class WeightCounts(NamedTuple):
    """Counts weights before FSDP, which shards the routed experts over other ranks than the rest."""

    common: float
    experts: float

    @property
    def total(self) -> float:
        return self.common + self.experts

    def trained(self, kind: BlockKind) -> "WeightCounts":
        """Returns the weights that train, if all lie in blocks of that kind."""
        return WeightCounts(self.common * kind.trained, self.experts * kind.trained_experts)

    def sharded(self, layout: Layout) -> float:
        return self.common / (layout.dp_shard * layout.cp) + self.experts / layout.expert_shards


def stages_by_rank(recipe: Recipe) -> tuple[tuple[StageContents, ...], ...]:
    """Returns the stages of each pipeline rank."""
    plan = recipe.pipeline
    stages, ranks = (plan.stages, plan.stage_ranks) if plan else ((tuple(recipe.cost.units),), (0,))
    return _stages_by_rank(recipe.description, stages, ranks, recompute_interval(recipe.config))


@functools.lru_cache(maxsize=2**12)
def _stages_by_rank(
    model: ModelDescription, stages: tuple[Stage, ...], ranks: tuple[int, ...], every: int
) -> tuple[tuple[StageContents, ...], ...]:
    owned = [(owner, _stage_contents(model, units, every)) for owner, units in zip(ranks, stages, strict=True)]
    return tuple(tuple(share for owner, share in owned if owner == rank) for rank in range(max(ranks) + 1))


def _stage_contents(model: ModelDescription, names: Stage, every: int) -> StageContents:
    held, kinds = set(names), block_kinds(model)
    units = [unit for unit in model.units if unit.name in held]
    branches = Counter(model.cost.units.values())
    groups = {kind: BlockGroup(kind, 0, 0, 0) for kind in sorted(kinds)}
    for unit in units:
        if unit.layer is not None:
            kind, number, recomputed, expert_layers = groups[kinds[unit.layer]]
            share = 1 / branches[unit.layer]
            if every and kind.has_backward and (unit.layer + 1) % every == 0:
                recomputed += share
            groups[kind] = BlockGroup(kind, number + share, recomputed, expert_layers + (unit.kind == "moe"))
    before = model.units[max(0, model.units.index(units[0]) - 1)]
    return StageContents(
        tuple(groups.values()),
        first=model.embedding.name in held,
        last=model.head.name in held,
        sends_gradient=before.name not in model.forward_only_units,
        has_backward=not held <= model.forward_only_units,
    )


def weights_of(
    stages: Sequence[StageContents], recipe: Recipe, widths: Mapping[BlockKind, Widths], only_trained: bool = False
) -> WeightCounts:
    first, last = trained_ends(recipe.description) if only_trained else (1, 1)
    embeddings = sum(first for stage in stages if stage.first) + sum(last for stage in stages if stage.last)
    if recipe.shape.tie_embeddings and recipe.pipeline is None:
        embeddings = first
    common, experts = embeddings * embedding_weights(recipe), 0.0
    for kind, number, _, expert_layers in (group for stage in stages for group in stage.groups):
        common += number * widths[kind].weights * (kind.trained if only_trained else 1)
        experts += expert_layers * widths[kind].experts * (kind.trained_experts if only_trained else 1)
    return WeightCounts(common, experts)


@functools.lru_cache(maxsize=2**4)
def trained_ends(model: ModelDescription) -> tuple[float, float]:
    """Returns the shares of the embedding and of the output layer that train."""
    first, last = (trained_share([*model.params_of(unit).values()]) for unit in (model.embedding, model.head))
    return first, last


def embedding_weights(recipe: Recipe) -> int:
    """Counts a tensor-parallel rank's weights of the embedding, or of the output layer."""
    return math.ceil(recipe.shape.vocab_size / recipe.layout.tp) * recipe.shape.dim


def microbatches(recipe: Recipe) -> int:
    return recipe.pipeline.microbatches if recipe.pipeline else 1


def microbatch_size(recipe: Recipe) -> int:
    return recipe.pipeline.microbatch_size if recipe.pipeline else recipe.batch.local_batch_size


def microbatch_tokens(recipe: Recipe) -> int:
    """Counts the tokens of one microbatch on one context-parallel rank."""
    return microbatch_size(recipe) * recipe.config.training.seq_len // recipe.layout.cp


def gathered_states(recipe: Recipe) -> int:
    """Counts the recurrent states that one pass of a layer gathers under context parallelism."""
    if recipe.layout.cp == 1:
        return 0
    pieces = 1 if recipe.config.parallelism.context_parallel_load_balancer == "none" else 2
    return microbatch_size(recipe) * pieces * recipe.layout.cp


def recompute_interval(config: Config) -> int:
    """Returns N if every Nth block is checkpointed whole, and 0 for no or op-level activation checkpointing."""
    settings = config.activation_checkpoint
    if settings.mode == "selective":
        option = settings.selective_ac_option
        return max(1, int(option)) if option.isdecimal() else 0
    if settings.mode == "memory_budget":
        # The interval that keeps at least the budget's share of the blocks.
        return next((n for n in range(1, 9) if 1 - 1 / n >= settings.memory_budget), 0)
    return int(settings.mode == "full")


def recomputes_by_operator(recipe: Recipe) -> bool:
    settings = recipe.config.activation_checkpoint
    return settings.mode == "selective" and settings.selective_ac_option.lower() == "op"


def keeps_weights(recipe: Recipe) -> bool:
    """Returns whether the weights stay gathered from one accumulation step to the next."""
    return recipe.batch.accumulation_steps > 1 and recipe.config.parallelism.fsdp_keep_unsharded != "none"


def keeps_gradients(recipe: Recipe) -> bool:
    """Returns whether the summed gradients stay unsharded until the last accumulation step."""
    return (
        recipe.batch.accumulation_steps > 1 and recipe.config.parallelism.fsdp_keep_unsharded == "weights_and_gradients"
    )


def reduces_each_microbatch(recipe: Recipe) -> bool:
    """Returns whether a pipeline's stages reduce-scatter after every microbatch, and so sum only shards."""
    keeps = recipe.config.parallelism.fsdp_keep_unsharded == "weights_and_gradients"
    return recipe.config.training.bitwise and recipe.layout.pp > 1 and not keeps


def summed_bytes(recipe: Recipe) -> int:
    """Returns the size of an element of the gradients while they are summed and sent."""
    return 8 if recipe.config.training.bitwise else 4


def reductions_per_step(recipe: Recipe) -> int:
    """Returns how often FSDP reduce-scatters each block's gradients."""
    if keeps_gradients(recipe):
        return 1
    return recipe.batch.accumulation_steps * (microbatches(recipe) if reduces_each_microbatch(recipe) else 1)


def gathers_per_step(recipe: Recipe, has_backward: bool = True) -> int:
    """Returns how often FSDP gathers a block's weights."""
    steps, setting = recipe.batch.accumulation_steps, recipe.config.parallelism.fsdp_reshard_after_forward
    before_forward = 1 if keeps_weights(recipe) else steps
    reshards = setting == "always" or (setting == "default" and not keeps_weights(recipe))
    return before_forward + (steps if reshards and has_backward and not recipe.pipeline else 0)


def in_flight(recipe: Recipe, rank: int) -> int:
    """Returns the most forward passes of its stages for which a pipeline rank has not yet finished backward."""
    plan, pp = recipe.pipeline, recipe.layout.pp
    if plan is None:
        return 1
    count, stages = plan.microbatches, len(plan.stages) // pp
    if plan.table:
        ends = "BW" if recipe.split_backward else "BI"
        kinds = (action.kind for action in plan.table.rows[rank])
        return max(itertools.accumulate((kind == "F") - (kind in ends) for kind in kinds))
    if plan.schedule == "1F1B":
        return min(count, pp - rank)
    if plan.schedule in IN_ROUNDS:
        if plan.schedule == "Interleaved1F1B":
            lead = 2 * (pp - 1 - rank)
        else:
            lead = pp - 1 if recipe.split_backward else pp - 1 - rank
        return min(stages * count, (stages - 1) * (count // max(1, count // pp)) + lead + 1)
    if plan.schedule in V_SHAPED:
        return min(stages * count, 2 * pp + (plan.schedule == "DualPipeV"))
    return stages * count


def bubble(recipe: Recipe) -> float:
    """Returns the time that an accumulation step idles, in units of one microbatch's work on one rank."""
    plan, pp = recipe.pipeline, recipe.layout.pp
    if plan is None:
        return 0.0
    stages = len(plan.stages) / pp
    # With fewer microbatches than ranks, each further stage of a rank waits for its input too.
    idle = ((pp - 1) + (stages - 1) * max(0, pp - plan.microbatches)) / stages
    return idle / 3 if recipe.split_backward and plan.microbatches >= pp else idle


def candidate_worst_ranks(recipe: Recipe) -> list[int]:
    """Returns the pipeline ranks that can be the worst: the ends, and any that no earlier inner rank outweighs."""
    held = stages_by_rank(recipe)
    if recipe.pipeline and (recipe.pipeline.table or recipe.split_backward):
        return list(range(len(held)))
    chosen: dict[int, list[float]] = {}
    for rank, stages in enumerate(held[1:-1], start=1):
        groups = [group for stage in stages for group in stage.groups]
        sizes = [size for each in groups for size in (each.number, each.number - each.recomputed, each.expert_layers)]
        if not any(all(a >= b for a, b in zip(earlier, sizes, strict=True)) for earlier in chosen.values()):
            chosen[rank] = sizes
    return sorted({0, *chosen, len(held) - 1})


def loss_chunk_rows(recipe: Recipe, device: DeviceMemory) -> int:
    """Counts the tokens whose logits the chunked loss holds at once."""
    vocabulary = math.ceil(recipe.shape.vocab_size / recipe.layout.tp)
    return chunk_rows(vocabulary, "cpu" if device.is_cpu else "cuda")
