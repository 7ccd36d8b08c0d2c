"""What each pipeline rank holds of the model, and how its schedule makes it wait: for the memory and time models."""

import functools
import itertools
import math
import statistics
from dataclasses import dataclass

from torchtitan.kernels.chunks import chunk_rows
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.pipeline import IN_ROUNDS, V_SHAPED
from torchtitan.layout.split_points import Stage, model_units
from torchtitan.planning.approximations import recompute_interval
from torchtitan.planning.devices import Device
from torchtitan.recipe.resolve import Recipe


@dataclass(frozen=True)
class Share:
    """One stage. A block that a split point divides counts as a half on each side."""

    blocks: float
    recomputed: float  # of those, the ones that backward recomputes whole
    first: bool
    last: bool


@dataclass(frozen=True)
class Widths:
    """A tensor-parallel rank's part of one block, as a mean over layers that are split and layers that are not."""

    queries: float
    keys: float
    mlp: float
    weights: float
    split_sublayers: float  # how many of the block's two gather the sequence
    embedding: int  # the elements of its part of the embedding, or of the output
    widest_queries: float  # in any one layer
    widest_keys: float
    mlp_inputs: float
    qk_normed: float  # the channels that a QK-norm reads
    extra_norms: float
    float32_norms: float
    attended: float  # the share of the causal triangle that the windows leave

    @classmethod
    def of(cls, recipe: Recipe) -> "Widths":
        settings, seq_len = recipe.config.parallelism, recipe.config.training.seq_len
        chosen = (settings.tensor_parallel_attention_layers, settings.tensor_parallel_mlp_layers)
        attention, mlp = (None if layers is None else frozenset(layers) for layers in chosen)
        return _widths(recipe.cost, recipe.shape.dim, recipe.layout.tp, attention, mlp, seq_len)


@functools.lru_cache(maxsize=2**8)
def _widths(
    model: ModelCost, dim: int, tp: int, attention: frozenset[int] | None, mlp: frozenset[int] | None, seq_len: int
) -> Widths:
    rows = []
    for index, layer in enumerate(model.layers):
        heads_split, mlp_split = (tp if chosen is None or index in chosen else 1 for chosen in (attention, mlp))
        queries, keys = (heads * layer.head_dim / heads_split for heads in (layer.n_heads, layer.n_kv_heads))
        rows.append(
            {
                "queries": queries,
                "keys": keys,
                # An MLP that is not split runs on a slice of the sequence, so its activations are as small.
                "mlp": layer.mlp_width / tp,
                "weights": layer.attention_weights / heads_split + layer.mlp_weights / mlp_split,
                "split_sublayers": 1 + (mlp is None or index in mlp),
                "mlp_inputs": layer.mlp_inputs,
                "qk_normed": (queries + keys) * layer.qk_norm,
                "extra_norms": layer.extra_norms,
                "float32_norms": layer.float32_norms,
                "attended": 1 - (1 - layer.attended(seq_len) / seq_len) ** 2,
            }
        )
    means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    widest = {f"widest_{name}": max(row[name] for row in rows) for name in ("queries", "keys")}
    return Widths(embedding=math.ceil(model.vocab_size / tp) * dim, **means, **widest)


def shares(recipe: Recipe) -> list[list[Share]]:
    """The stages of each pipeline rank."""
    every, plan = recompute_interval(recipe.config), recipe.pipeline
    if plan is None:
        return [[_share(_whole(recipe.shape.n_layers), every)]]
    return [[_share(plan.stages[index], every) for index in plan.stages_of(rank)] for rank in range(recipe.layout.pp)]


_whole = functools.cache(model_units)


@functools.lru_cache(maxsize=2**14)
def _share(units: Stage, every: int) -> Share:
    layers = [int(unit.split(".")[1]) for unit in units if unit.startswith("layers.")]
    recomputed = sum(every > 0 and (layer + 1) % every == 0 for layer in layers)
    return Share(len(layers) / 2, recomputed / 2, "tok_embeddings" in units, "output" in units)


def weights_of(stages: list[Share], recipe: Recipe, widths: Widths) -> float:
    """Elements, before FSDP shards them."""
    embeddings = sum(stage.first + stage.last for stage in stages)
    if recipe.shape.tie_embeddings and recipe.pipeline is None:
        embeddings = 1
    return sum(stage.blocks for stage in stages) * widths.weights + embeddings * widths.embedding


def microbatches(recipe: Recipe) -> int:
    return recipe.pipeline.microbatches if recipe.pipeline else 1


def tokens_at_once(recipe: Recipe) -> int:
    """In one microbatch, on one context-parallel rank."""
    return recipe.batch.pass_size // microbatches(recipe) * recipe.config.training.seq_len // recipe.layout.cp


def recomputes_by_operator(recipe: Recipe) -> bool:
    settings = recipe.config.activation_checkpoint
    return settings.mode == "selective" and settings.selective_ac_option.lower() == "op"


def keeps_weights(recipe: Recipe) -> bool:
    """Gathered, from one accumulation step to the next."""
    return recipe.batch.passes > 1 and recipe.config.parallelism.fsdp_keep_unsharded != "none"


def keeps_gradients(recipe: Recipe) -> bool:
    """Whole and in float32, until the last accumulation step."""
    return recipe.batch.passes > 1 and recipe.config.parallelism.fsdp_keep_unsharded == "weights_and_gradients"


def gathers_per_step(recipe: Recipe) -> int:
    """How often FSDP gathers each block's weights."""
    passes, setting = recipe.batch.passes, recipe.config.parallelism.fsdp_reshard_after_forward
    before_forward = 1 if keeps_weights(recipe) else passes
    reshards = setting == "always" or (setting == "default" and not keeps_weights(recipe))
    return before_forward + passes * (reshards and not recipe.pipeline)


def in_flight(recipe: Recipe, rank: int) -> int:
    """The most forward passes of its stages for which a pipeline rank has not yet finished backward."""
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
    """The time that an accumulation step idles, in units of one microbatch's work on one rank."""
    plan, pp = recipe.pipeline, recipe.layout.pp
    if plan is None:
        return 0.0
    stages = len(plan.stages) / pp
    # With fewer microbatches than ranks, each further stage of a rank waits for its input too.
    idle = ((pp - 1) + (stages - 1) * max(0, pp - plan.microbatches)) / stages
    return idle / 3 if recipe.split_backward and plan.microbatches >= pp else idle


def telling_ranks(recipe: Recipe) -> list[int]:
    """The pipeline ranks that can be the worst: the ends, and any that holds more than each one between before it."""
    held = shares(recipe)
    if recipe.pipeline and (recipe.pipeline.table or recipe.split_backward):
        return list(range(len(held)))
    chosen: dict[int, list[float]] = {}
    for rank, stages in enumerate(held[1:-1], start=1):
        sizes = [size for stage in stages for size in (stage.blocks, stage.blocks - stage.recomputed)]
        if not any(all(a >= b for a, b in zip(earlier, sizes, strict=True)) for earlier in chosen.values()):
            chosen[rank] = sizes
    return sorted({0, *chosen, len(held) - 1})


def loss_chunk_rows(recipe: Recipe, device: Device) -> int:
    """The tokens whose logits the chunked loss holds at once."""
    vocabulary = math.ceil(recipe.shape.vocab_size / recipe.layout.tp)
    return chunk_rows(vocabulary, "cpu" if device.is_cpu else "cuda")
