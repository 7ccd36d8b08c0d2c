"""Works out what each pipeline rank holds and how its schedule makes it wait, for the memory and time models."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchtitan.config.schema import Config
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.widths import Widths
from torchtitan.kernels.options import chunk_rows
from torchtitan.layout.degrees import Layout
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.pipeline import IN_ROUNDS, V_SHAPED
from torchtitan.layout.split_points import Stage, model_units
from torchtitan.recipe.resolve import Recipe


class BlockGroup(NamedTuple):
    """Counts a stage's blocks of one kind. A block that a split point divides counts as a half on each side."""

    sparse: bool
    number: float
    recomputed: float  # of those, the ones that backward recomputes whole


class StageContents(NamedTuple):
    """Lists what one pipeline stage holds."""

    kinds: tuple[BlockGroup, ...]  # one for each kind of block that the model has
    expert_layers: int  # the layers whose experts it holds
    first: bool
    last: bool

    @property
    def blocks(self) -> float:
        return sum(kind.number for kind in self.kinds)


class WeightCounts(NamedTuple):
    """Counts weights before FSDP, which shards the routed experts over other ranks than the rest."""

    common: float
    experts: float

    @property
    def total(self) -> float:
        return self.common + self.experts

    def sharded(self, layout: Layout) -> float:
        return self.common / (layout.dp_shard * layout.cp) + self.experts / layout.expert_shards


def stages_by_rank(recipe: Recipe) -> tuple[tuple[StageContents, ...], ...]:
    """Returns the stages of each pipeline rank."""
    plan = recipe.pipeline
    stages, ranks = (plan.stages, plan.stage_ranks) if plan else ((model_units(recipe.shape.n_layers),), (0,))
    return _stages_by_rank(recipe.cost, stages, ranks, recompute_interval(recipe.config))


@functools.lru_cache(maxsize=2**12)
def _stages_by_rank(
    model: ModelCost, stages: tuple[Stage, ...], ranks: tuple[int, ...], every: int
) -> tuple[tuple[StageContents, ...], ...]:
    owned = [(owner, _stage_contents(model, units, every)) for owner, units in zip(ranks, stages, strict=True)]
    return tuple(tuple(share for owner, share in owned if owner == rank) for rank in range(max(ranks) + 1))


def _stage_contents(model: ModelCost, units: Stage, every: int) -> StageContents:
    halves = [int(unit.split(".")[1]) for unit in units if unit.startswith("layers.")]
    kinds = []
    for sparse in sorted({layer.is_sparse for layer in model.layers}):
        layers = [layer for layer in halves if model.layers[layer].is_sparse == sparse]
        recomputed = sum(every > 0 and (layer + 1) % every == 0 for layer in layers)
        kinds.append(BlockGroup(sparse, len(layers) / 2, recomputed / 2))
    experts = sum(model.layers[layer].is_sparse and f"layers.{layer}.feed_forward" in units for layer in set(halves))
    return StageContents(tuple(kinds), experts, "tok_embeddings" in units, "output" in units)


def weights_of(stages: Sequence[StageContents], recipe: Recipe, widths: Mapping[bool, Widths]) -> WeightCounts:
    embeddings = sum(stage.first + stage.last for stage in stages)
    if recipe.shape.tie_embeddings and recipe.pipeline is None:
        embeddings = 1
    common = sum(kind.number * widths[kind.sparse].weights for stage in stages for kind in stage.kinds)
    experts = sum(stage.expert_layers * widths[True].experts for stage in stages if stage.expert_layers)
    return WeightCounts(common + embeddings * embedding_weights(recipe), experts)


def embedding_weights(recipe: Recipe) -> int:
    """Counts a tensor-parallel rank's weights of the embedding, or of the output layer."""
    return math.ceil(recipe.shape.vocab_size / recipe.layout.tp) * recipe.shape.dim


def microbatches(recipe: Recipe) -> int:
    return recipe.pipeline.microbatches if recipe.pipeline else 1


def microbatch_tokens(recipe: Recipe) -> int:
    """Counts the tokens of one microbatch on one context-parallel rank."""
    return recipe.batch.local_batch_size // microbatches(recipe) * recipe.config.training.seq_len // recipe.layout.cp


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
    """Returns whether the gradients stay unsharded, in float32, until the last accumulation step."""
    return (
        recipe.batch.accumulation_steps > 1 and recipe.config.parallelism.fsdp_keep_unsharded == "weights_and_gradients"
    )


def gathers_per_step(recipe: Recipe) -> int:
    """Returns how often FSDP gathers each block's weights."""
    passes, setting = recipe.batch.accumulation_steps, recipe.config.parallelism.fsdp_reshard_after_forward
    before_forward = 1 if keeps_weights(recipe) else passes
    reshards = setting == "always" or (setting == "default" and not keeps_weights(recipe))
    return before_forward + passes * (reshards and not recipe.pipeline)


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
        lead = (
            2 * (pp - 1 - rank) if plan.schedule == "Interleaved1F1B" else pp - 1 - rank * (not recipe.split_backward)
        )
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
        kinds = [kind for stage in stages for kind in stage.kinds]
        sizes = [size for kind in kinds for size in (kind.number, kind.number - kind.recomputed)]
        sizes += [stage.expert_layers for stage in stages]
        if not any(all(a >= b for a, b in zip(earlier, sizes, strict=True)) for earlier in chosen.values()):
            chosen[rank] = sizes
    return sorted({0, *chosen, len(held) - 1})


def loss_chunk_rows(recipe: Recipe, device: DeviceMemory) -> int:
    """Counts the tokens whose logits the chunked loss holds at once."""
    vocabulary = math.ceil(recipe.shape.vocab_size / recipe.layout.tp)
    return chunk_rows(vocabulary, "cpu" if device.is_cpu else "cuda")
