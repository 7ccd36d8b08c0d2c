"""The host memory that snapshots take, from the shapes of the parameters. Only a plugin's own module needs torch."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchtitan.layout.degrees import Layout, split_layers
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.models.plan import ShardingPlan, Sublayer
from torchtitan.models.specs.attention import LatentAttentionSpec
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
    """On the worst node, which keeps its own ranks' parts and those of the node before it."""
    own = own_bytes(rank_bytes(recipe), ranks_each)
    return GENERATIONS * max(size + own[node - 1] * (len(own) > 1) for node, size in enumerate(own))


def own_bytes(parts: list[int], ranks_each: int) -> list[int]:
    """For each node, the sum of its own ranks' parts."""
    return [sum(parts[first : first + ranks_each]) for first in range(0, len(parts), ranks_each)]


def rank_bytes(recipe: Recipe) -> list[int]:
    """Each rank's part of one snapshot, or of one checkpoint. Only the first replica of a shard has it."""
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
    """`rank` counts within one replica of one pipeline rank."""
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
    return _FLOAT32 * (parameter.copies * math.prod(sizes) + parameter.counters * (rank == 0))


def _chunk(size: int, parts: int, index: int) -> int:
    """As `torch.chunk` splits, so the last parts may be short or empty."""
    most = math.ceil(size / parts)
    return max(0, min(most, size - index * most))


def _parameters(recipe: Recipe) -> Iterator[tuple[str, _Parameter]]:
    """Each with the unit by which a pipeline places it."""
    config, plan, rule = recipe.config, family_of(recipe.shape).plan, spec_of(recipe.config.optimizer)
    shapes, matrices = _shapes(recipe, plan)
    for name, shape in shapes.items():
        unit, tp_dim = _in_block(recipe, plan, name) if _within(name, plan.blocks) else _at_ends(plan, name)
        spec = ADAM if rule.whole_matrices and name not in matrices else rule
        copies = 1 + len(spec.slots) + bool(config.training.ema_decay)
        routed = f".{plan.moe}.experts." in name
        yield unit, _Parameter(shape or (1,), tp_dim, routed, copies, len(spec.counters))


def _shapes(recipe: Recipe, plan: ShardingPlan) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """By name; and the names of the matrices that a rule such as Muon takes."""
    if isinstance(recipe.shape, DecoderShape) and not family_of(recipe.shape).handwritten:
        shapes = {name: tensor.shape for name, tensor in recipe.shape.spec.tensors().items()}
        in_blocks = (name for name in shapes if _within(name, plan.blocks) and f".{plan.moe}.router." not in name)
        return shapes, {name for name in in_blocks if len(shapes[name]) > 1}
    from torchtitan.models.build import build_module
    from torchtitan.optim.matrices import block_matrices

    model = build_module(recipe.shape)
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}, set(block_matrices(model, plan))


def _within(name: str, *modules: str | None) -> bool:
    return any(module and name.startswith(f"{module}.") for module in modules)


def _at_ends(plan: ShardingPlan, name: str) -> tuple[str, int | None]:
    """The unit, and the dimension that tensor parallelism splits."""
    if _within(name, plan.embedding, plan.positions):
        return "tok_embeddings", 0
    return ("output", 0) if _within(name, plan.head) else ("norm", None)


def _in_block(recipe: Recipe, plan: ShardingPlan, name: str) -> tuple[str, int | None]:
    """The same for a block's parameter."""
    index, _, name = name.removeprefix(f"{plan.blocks}.").partition(".")
    settings, layer, attention = recipe.config.parallelism, int(index), plan.attention
    if _within(name, attention.name, attention.norm, attention.post_norm):
        unit, chosen = "attention", settings.tensor_parallel_attention_layers
        dim = _attention_dim(recipe, layer, attention, name)
    else:
        unit, chosen = "feed_forward", settings.tensor_parallel_mlp_layers
        is_routed = _within(name, f"{plan.moe}.experts")
        dim = 1 + name.endswith(".w2") if is_routed else _linear_dim(plan.mlp, name)
    return f"layers.{layer}.{unit}", dim if layer in split_layers(chosen, recipe.cost) else None


def _attention_dim(recipe: Recipe, layer: int, usual: Sublayer, name: str) -> int | None:
    spec = recipe.shape.spec.layers[layer].attention if isinstance(recipe.shape, DecoderShape) else None
    if isinstance(spec, LatentAttentionSpec):
        return _linear_dim(spec.plan, name)
    if spec and spec.qk_norm and not spec.qk_norm.per_head and name.endswith((".q_norm.weight", ".k_norm.weight")):
        return 0
    return _linear_dim(usual, name)


def _linear_dim(sublayer: Sublayer, name: str) -> int | None:
    if _within(name, *(f"{sublayer.name}.{column}" for column in sublayer.columns)):
        return 0
    return 1 if name in (f"{sublayer.name}.{row}.weight" for row in sublayer.rows) else None
