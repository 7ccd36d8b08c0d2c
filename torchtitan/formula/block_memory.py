"""Predicts the bytes that one block holds during a microbatch."""

from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.formula import work
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.widths import Widths
from torchtitan.recipe.resolve import Recipe

# The assumed size of the gradients that a mixer's backward pass holds at once, as a share of its own activations.
_BACKWARD_SHARE = 0.6


@dataclass(frozen=True)
class BlockMemory:
    kept: float  # by its forward pass, for backward
    by_operator: float  # the same under op-level activation checkpointing
    scratch: float  # what its backward pass adds, beside its weights' gradients. With none, what forward holds at once.
    weights: work.WeightCounts


class _Half(NamedTuple):
    """Holds the figures of `BlockMemory` for the MLP, or for the mixture of experts."""

    kept: float
    by_operator: float
    scratch: float


def block_memory(recipe: Recipe, device: DeviceMemory, widths: Widths, has_backward: bool) -> BlockMemory:
    config, shape, layout = recipe.config, recipe.shape, recipe.layout
    tokens, value = work.microbatch_tokens(recipe), device.value_bytes(config.training.mixed_precision_param)
    row = tokens * value
    gathered, attention = row * shape.dim, row * 2 * (widths.queries + widths.keys)
    stream = gathered / layout.tp  # between blocks
    reference, by_operator = config.debug.reference_kernels, work.recomputes_by_operator(recipe)
    fused = (device.is_cpu or config.compile.covers_blocks) and not reference
    in_mlp = (widths.mlp_inputs + 1) * row * widths.mlp
    if widths.mlp_inputs > 1 and not fused:  # the gate's activation is kept too
        in_mlp += row * widths.mlp
    # On a CPU, fused projections are one matmul. Op-level checkpointing then keeps all of theirs, and none of the rest.
    joined = device.is_cpu and not reference and (config.training.bitwise or not by_operator)
    projected = row * widths.mlp * (widths.mlp_inputs if joined else 1)
    mlp = _Half((widths.branches - 1) * gathered + in_mlp, projected, 2 * row * widths.mlp)
    if widths.experts:
        routed = _experts(recipe, widths, value, fused)
        scratch = max(mlp.scratch, routed.scratch - in_mlp)  # the shared experts' backward pass comes first
        mlp = _Half(stream + in_mlp + routed.kept, mlp.by_operator + routed.by_operator, scratch)

    weights = work.WeightCounts(widths.weights, widths.experts)
    if not has_backward:
        return BlockMemory(0, 0, max(mlp.kept, 2 * attention) + 3 * gathered, weights)

    # Each half of a block keeps its input, and that input normed and gathered.
    widening = 1 + (4 / value - 1) * widths.float32_norms
    norms = stream * (1 + widths.extra_norms / widths.branches) * widening
    own = row * widths.mixer_activations + 4 * tokens * widths.mixer_float32_activations
    if layout.cp > 1:
        own += 4 * tokens * widths.mixer_cp_activations
    kept = widths.branches * norms + gathered + attention + own + row * widths.qk_normed * widening + mlp.kept
    kept -= widths.frozen_mixer * gathered + widths.frozen_mlp * (gathered + row * widths.mlp)
    if widths.latents:  # each before and after its norm, and the heads' output again without its padding
        kept += row * (2 * widths.latents + widths.values)
    elif joined and value != 4 and layout.cp == 1:
        kept += attention / 2  # the values are a view of the joined projections, and keep them whole
    scores = 0.0
    if config.model.attention.lower() == "reference" or (reference and config.model.attention.lower() == "auto"):
        scores = 4 * tokens * config.training.seq_len / layout.cp * widths.queries / shape.head_dim
        if layout.cp == 1:
            kept += scores
    chosen = stream * (3 if layout.tp > 1 else 1) + (row * widths.keys if joined else gathered)
    chosen += row * widths.kept_by_operator
    # By the time that backward reaches attention, the MLP has freed what it kept.
    in_attention = (4 if layout.cp > 1 else 2) * scores + _other_shares(recipe, widths, value) - norms - mlp.kept
    in_mixer = _BACKWARD_SHARE * own + _other_states(recipe, widths) - mlp.kept
    scratch = max(mlp.scratch, in_attention, in_mixer) + gathered
    return BlockMemory(kept, chosen + mlp.by_operator, scratch, weights)


def _experts(recipe: Recipe, widths: Widths, value: int, fused: bool) -> _Half:
    """Counts the bytes of the router and the routed experts."""
    tokens, layout = work.microbatch_tokens(recipe), recipe.layout
    gathered = tokens * value * recipe.shape.dim
    rows, hidden = gathered * widths.routed_rows, tokens * value * widths.expert_hidden
    arrived = gathered * widths.sent_rows
    widened = 0 if value == 4 else recipe.shape.dim / layout.tp  # the router computes in float32
    kept = 4 * tokens * (widened + 2 * widths.scores) + arrived + 2 * hidden
    if layout.tp > 1:
        kept += gathered * widths.gathers_for_mlp
    # The gradients of the hidden channels peak before those of the weights exist, which the caller adds.
    in_activation = (4 if fused else 5) * hidden + 2 * tokens * value * widths.clamped_hidden
    scratch = arrived + rows + max(in_activation - value * widths.experts, arrived + 2 * hidden)
    return _Half(kept, arrived, scratch)


def _other_shares(recipe: Recipe, widths: Widths, value: int) -> float:
    """Counts the keys, values and float32 gradients that context parallelism's backward pass holds."""
    cp = recipe.layout.cp
    if cp == 1:
        return 0.0
    shares = 3.5 if recipe.config.parallelism.context_parallel_rotate_method == "alltoall" else cp + 2
    channels = 2 * shares * widths.widest_keys + 1.5 * widths.widest_queries
    return work.microbatch_tokens(recipe) * (value + 4) * channels


def _other_states(recipe: Recipe, widths: Widths) -> float:
    """Counts the float32 recurrent states that context parallelism gathers, one for each piece of each sequence."""
    return 4 * work.gathered_states(recipe) * widths.mixer_state
