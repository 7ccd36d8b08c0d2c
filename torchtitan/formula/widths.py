"""One rank's part of a block: for the memory and time models."""

import functools
import statistics
from dataclasses import dataclass

from torchtitan.layout.model_cost import LayerCost, ModelCost
from torchtitan.recipe.resolve import Recipe


@dataclass(frozen=True)
class Widths:
    """Channels for each token of a microbatch, and weights before FSDP. Most are means over the layers."""

    queries: float
    keys: float
    values: float  # that the output projection reads
    latents: float
    kept_by_operator: float  # attention's result, and that of every other projection to it
    mlp: float  # in a sparse block, the shared experts
    weights: float  # without the routed experts
    multiplied: float  # of those, per token: the shared experts see only the rank's slice of the sequence
    split_sublayers: float  # how many of the block's two gather the sequence
    gathers_for_mlp: float
    widest_queries: float  # in any one layer
    widest_keys: float
    mlp_inputs: float
    qk_normed: float  # the channels that a QK-norm reads
    extra_norms: float
    float32_norms: float
    attended: float  # the share of the causal triangle that the windows leave
    experts: float  # the weights of the routed experts that the rank computes with
    active_experts: float  # of those, per token
    routed_rows: float  # that reach those experts, per token and with an even load
    sent_rows: float  # by all-to-all, per token, if its experts lie on as many ranks as they can
    expert_hidden: float  # the channels of their hidden layers
    scores: float  # the router's


def widths_of(recipe: Recipe) -> dict[bool, Widths]:
    """By whether the block is sparse."""
    settings, seq_len, layout = recipe.config.parallelism, recipe.config.training.seq_len, recipe.layout
    chosen = (settings.tensor_parallel_attention_layers, settings.tensor_parallel_mlp_layers)
    attention, mlp = (None if layers is None else frozenset(layers) for layers in chosen)
    return _widths(recipe.cost, recipe.shape.dim, layout.tp, layout.ep, attention, mlp, seq_len)


@functools.lru_cache(maxsize=2**8)
def _widths(
    model: ModelCost,
    dim: int,
    tp: int,
    ep: int,
    attention: frozenset[int] | None,
    mlp: frozenset[int] | None,
    seq_len: int,
) -> dict[bool, Widths]:
    rows: dict[bool, list[dict[str, float]]] = {}
    for index, layer in enumerate(model.layers):
        heads_split, mlp_split = (tp if chosen is None or index in chosen else 1 for chosen in (attention, mlp))
        gathers = (mlp is None or index in mlp) and not (layer.is_sparse and ep > 1)
        queries, keys = (
            heads * layer.mixer.head_dim / heads_split for heads in (layer.mixer.n_heads, layer.mixer.n_kv_heads)
        )
        to_latents = dim * layer.mixer.latent_width
        in_attention = (layer.mixer.weights - to_latents) / heads_split + to_latents
        # Without a latent of the queries, their projection and the output's alone would have more weights.
        outer = dim * layer.mixer.n_heads * (layer.mixer.head_dim + (layer.mixer.value_dim or layer.mixer.head_dim))
        projected = layer.mixer.latent_width if layer.mixer.weights < outer else queries + keys
        rows.setdefault(layer.is_sparse, []).append(
            {
                "queries": queries,
                "keys": keys,
                "values": layer.mixer.n_heads * (layer.mixer.value_dim or layer.mixer.head_dim) / heads_split,
                "latents": layer.mixer.latent_width,
                "kept_by_operator": queries + projected,
                # An MLP that is not split runs on a slice of the sequence, so its activations are as small.
                "mlp": layer.mlp_width / tp,
                "weights": in_attention + layer.mlp_weights / (1 if layer.is_sparse else mlp_split),
                "multiplied": in_attention + layer.mlp_weights / (tp if layer.is_sparse else mlp_split),
                "split_sublayers": 1 + gathers,
                "gathers_for_mlp": gathers,
                "mlp_inputs": layer.mlp_inputs,
                "qk_normed": (queries + keys) * layer.mixer.qk_norm,
                "extra_norms": layer.extra_norms,
                "float32_norms": layer.float32_norms,
                "attended": 1 - (1 - layer.mixer.attended(seq_len) / seq_len) ** 2,
                **_routed(layer, tp, ep, gathers),
            }
        )
    return {sparse: _mean(layers) for sparse, layers in rows.items()}


def _routed(layer: LayerCost, tp: int, ep: int, gathers: bool) -> dict[str, float]:
    """Experts that tensor parallelism splits see the whole sequence. Whole ones get as many rows as a slice sends."""
    return {
        "experts": layer.n_experts * layer.expert_weights / (tp if gathers else ep),
        "active_experts": layer.top_k * layer.expert_weights / tp,
        "routed_rows": layer.top_k / (1 if gathers else tp),
        "sent_rows": min(layer.top_k, ep) / tp * (ep > 1),
        "expert_hidden": layer.top_k * layer.expert_width / tp,
        "scores": layer.n_experts / tp,
    }


def _mean(rows: list[dict[str, float]]) -> Widths:
    means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    return Widths(**means, **{f"widest_{name}": max(row[name] for row in rows) for name in ("queries", "keys")})
