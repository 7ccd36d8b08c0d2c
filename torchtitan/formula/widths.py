"""Works out one rank's part of each kind of block, for the memory and time models."""

import functools
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.layout.model_cost import LayerCost, MixerCost
from torchtitan.models.description import ModelDescription
from torchtitan.models.specs.decoder import StageUnit
from torchtitan.models.specs.lora import is_adapter
from torchtitan.models.specs.params import ParamSpec
from torchtitan.recipe.resolve import Recipe

# The assumed share of a mixer's own activations that op-level checkpointing keeps, as results of its matmuls.
_OPERATOR_SHARE = 0.1


class BlockKind(NamedTuple):
    """Says how blocks must agree for the formulas to take their mean."""

    sparse: bool
    attends: bool
    trained: float  # the share of its parameters that train, without the routed experts
    trained_experts: float
    is_depth: bool  # of multi-token prediction
    has_backward: bool  # false below the lowest parameter that trains


@dataclass(frozen=True)
class Widths:
    """Counts channels for each token of a microbatch, and weights before FSDP. Most are means over the layers."""

    queries: float
    keys: float
    values: float  # that the output projection reads
    latents: float
    qk_normed: float  # the channels that a QK-norm reads
    widest_queries: float  # in any one layer
    widest_keys: float
    attended: float  # the share of the causal triangle that the windows leave
    kept_by_operator: float  # attention's result, and that of every other projection to it
    # A mixer's own figures, as in `MixerCost`.
    mixer_flops: float
    mixer_activations: float
    mixer_float32_activations: float
    mixer_cp_activations: float
    mixer_state: float
    weights: float  # without the routed experts
    multiplied: float  # of those, per token: the shared experts see only the rank's slice of the sequence
    branches: float  # 2, or 1 in a block with no MLP
    gathers_for_mlp: float  # 1 if the MLP or the experts gather the sequence, as the mixer always does
    mlp: float  # in a sparse block, the shared experts
    mlp_inputs: float
    # 1 if all the linears of the mixer, or of a dense MLP, are frozen, and so keep none of their inputs.
    frozen_mixer: float
    frozen_mlp: float
    extra_norms: float
    float32_norms: float
    experts: float  # the weights of the routed experts that the rank computes with
    active_experts: float  # of those, per token
    routed_rows: float  # that reach those experts, per token and with an even load
    sent_rows: float  # by all-to-all, per token, if its experts lie on as many ranks as they can
    expert_hidden: float  # the channels of their hidden layers
    biased_hidden: float  # those of them that have biases
    clamped_hidden: float  # and those whose activation has a limit
    scores: float  # the router's


def trained_share(params: list[ParamSpec]) -> float:
    total = sum(param.numel for param in params)
    return sum(param.numel for param in params if param.trainable) / total if total else 1.0


@functools.lru_cache(maxsize=2**4)
def params_by_layer(model: ModelDescription) -> list[dict[str, ParamSpec]]:
    layers: list[dict[str, ParamSpec]] = [{} for _ in model.cost.layers]
    for name, param in model.unique_params.items():
        if (layer := model.layer_of(name)) is not None:
            layers[layer][name] = param
    return layers


@functools.lru_cache(maxsize=2**4)
def block_kinds(model: ModelDescription) -> list[BlockKind]:
    """Returns the kind of each layer."""
    return [
        BlockKind(
            sparse=layer.is_sparse,
            attends=layer.mixer.n_heads > 0,
            trained=trained_share([param for param in params.values() if not param.routed]),
            trained_experts=trained_share([param for param in params.values() if param.routed]),
            is_depth=layer.mtp_weights > 0,
            has_backward=index not in model.forward_only_layers,
        )
        for index, (layer, params) in enumerate(zip(model.cost.layers, params_by_layer(model), strict=True))
    ]


def widths_of(recipe: Recipe) -> dict[BlockKind, Widths]:
    settings, layout = recipe.config.parallelism, recipe.layout
    chosen = (settings.tensor_parallel_attention_layers, settings.tensor_parallel_mlp_layers)
    mixers, mlps = (None if layers is None else frozenset(layers) for layers in chosen)
    training = recipe.config.training
    return _widths(recipe.description, layout.tp, layout.ep, mixers, mlps, training.seq_len, training.bitwise)


@functools.lru_cache(maxsize=2**8)
def _widths(
    model: ModelDescription,
    tp: int,
    ep: int,
    split_mixers: frozenset[int] | None,
    split_mlps: frozenset[int] | None,
    seq_len: int,
    bitwise: bool,
) -> dict[BlockKind, Widths]:
    mixers = {unit.layer: unit for unit in model.units if unit.kind == "mixer"}
    frozen = {(unit.layer, unit.kind) for unit in model.units if _has_only_frozen_linears(model, unit)}
    with_mlp = {unit.layer for unit in model.units if unit.kind in ("mlp", "moe")}
    rows: dict[BlockKind, list[dict[str, float]]] = {}
    for index, (layer, kind) in enumerate(zip(model.cost.layers, block_kinds(model), strict=True)):
        mixer_split = tp if split_mixers is None or index in split_mixers else 1
        splits_mlp = index in with_mlp and (split_mlps is None or index in split_mlps)
        gathers = splits_mlp and not (layer.is_sparse and (ep > 1 or bitwise))
        params = [param for name, param in model.params_of(mixers[index]).items() if not is_adapter(name)]
        replicated = sum(param.numel for param in params if param.is_matrix and param.tp_dim is None)
        in_mixer = (layer.mixer.weights - replicated) / mixer_split + replicated
        tables = (param for param in params if param.role == "embedding")
        looked_up = sum(param.numel / (1 if param.tp_dim is None else mixer_split) for param in tables)
        in_mlp = layer.mlp_weights / tp if splits_mlp and not layer.is_sparse else layer.mlp_weights
        held = in_mixer + looked_up + in_mlp + layer.mtp_weights
        routed = _routed(layer, tp, ep, gathers, bitwise)
        routed["experts"] *= _growth_by_adapters(model, index, routed=True)
        rows.setdefault(kind, []).append(
            {
                **_mixer(layer.mixer, model.shape.dim, mixer_split, seq_len),
                "weights": held * _growth_by_adapters(model, index, routed=False),
                "multiplied": in_mixer + (in_mlp / tp if layer.is_sparse else in_mlp) + layer.mtp_weights / tp,
                "branches": 2 if index in with_mlp else 1,
                "gathers_for_mlp": gathers,
                # An MLP that is not split runs on a slice of the sequence, so its activations are as small.
                "mlp": layer.mlp_width / tp,
                "mlp_inputs": layer.mlp_inputs,
                "frozen_mixer": (index, "mixer") in frozen,
                "frozen_mlp": (index, "mlp") in frozen,
                # A depth has three more norms, and its projection keeps an input as wide as two of theirs.
                "extra_norms": layer.extra_norms + (5 if kind.is_depth else 0),
                "float32_norms": layer.float32_norms,
                **routed,
            }
        )
    return {kind: _mean(layers) for kind, layers in rows.items()}


def _growth_by_adapters(model: ModelDescription, layer: int, routed: bool) -> float:
    """Returns the factor by which adapters add to a block's routed experts, or to its other weights."""
    sizes = {name: param.numel for name, param in params_by_layer(model)[layer].items() if param.routed == routed}
    own = sum(size for name, size in sizes.items() if name not in model.adapters)
    return sum(sizes.values()) / own if own else 1.0


def _has_only_frozen_linears(model: ModelDescription, unit: StageUnit) -> bool:
    return not any(param.trainable and len(param.shape) > 1 for param in model.params_of(unit).values())


def _mixer(mixer: MixerCost, dim: int, split: int, seq_len: int) -> dict[str, float]:
    queries, keys = mixer.n_heads * mixer.head_dim, mixer.n_kv_heads * mixer.head_dim
    values = mixer.n_heads * (mixer.value_dim or mixer.head_dim)
    # Without a latent of the queries, their projection and the output's alone would have more weights.
    projected = mixer.latent_width if mixer.weights < dim * (queries + values) else (queries + keys) / split
    return {
        "queries": queries / split,
        "keys": keys / split,
        "values": values / split,
        "latents": mixer.latent_width,
        "qk_normed": (queries + keys) / split if mixer.qk_norm else 0,
        "attended": 1 - (1 - mixer.attended(seq_len) / seq_len) ** 2,
        "kept_by_operator": queries / split + projected + _OPERATOR_SHARE * mixer.activations / split,
        "mixer_flops": mixer.flops / split,
        "mixer_activations": mixer.activations / split,
        "mixer_float32_activations": mixer.float32_activations / split,
        "mixer_cp_activations": mixer.cp_activations / split,
        "mixer_state": mixer.state / split,
    }


def _routed(layer: LayerCost, tp: int, ep: int, gathers: bool, bitwise: bool) -> dict[str, float]:
    """Experts that tensor parallelism splits see the whole sequence. Whole ones get as many rows as a slice sends."""
    hidden = layer.top_k * layer.expert_width / tp
    return {
        "experts": layer.n_experts * layer.expert_weights / (tp if gathers else ep),
        "active_experts": layer.top_k * layer.expert_weights / tp,
        "routed_rows": layer.top_k / (1 if gathers else tp),
        "sent_rows": (layer.top_k if bitwise else min(layer.top_k, ep)) / tp if ep > 1 else 0,
        "expert_hidden": hidden,
        "biased_hidden": hidden if layer.expert_biases else 0,
        "clamped_hidden": hidden if layer.clamped_experts else 0,
        "scores": layer.n_experts / tp,
    }


def _mean(rows: list[dict[str, float]]) -> Widths:
    means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    return Widths(**means, **{f"widest_{name}": max(row[name] for row in rows) for name in ("queries", "keys")})
