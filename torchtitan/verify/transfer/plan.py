"""Makes small models of a job's kind, which grow in the way that the job grew from its base."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torchtitan.config.keys import replace
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import InputError, shown
from torchtitan.models.base_sizes import BASE_KEYS, KEYED_WIDTHS
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import describe, family_of
from torchtitan.models.resolve import resolve_shape
from torchtitan.models.shape import key_of
from torchtitan.optim.groups import group_of
from torchtitan.recipe.resolve import Recipe, runnable_recipe

Axis = Literal["width", "depth"]

STEPS, FACTORS = 3, (1, 2, 4, 8)
# The sizes at the first width.
_SMALLEST = {"dim": 64, "n_heads": 4, "head_dim": 16, "ffn_hidden_dim": 128, "moe_hidden_dim": 64}
_SMALLEST |= {"q_lora_rank": 48, "kv_lora_rank": 48}
# A token goes to every expert, since a change of its route would be a jump that no size explains.
_EXPERTS = {"moe_n_experts": 3, "moe_top_k": 3, "moe_n_groups": 1, "moe_top_groups": 1}
_RUN: dict[str, Any] = {
    "job.device": "cpu",
    "model.tokenizer_path": None,
    "model.vocab_size": 64,
    "model.attention": "auto",
    "model.linear_attention": "auto",
    "model.converters": [],
    "model.dropout": 0.0,
    "model.print_after_conversion": False,
    "training.dataset": "synthetic",
    # The limit of large widths sets in once a model has many more channels than the batch has tokens.
    "training.seq_len": 8,
    "training.local_batch_size": 1,
    "training.steps": STEPS,
    "training.mixed_precision_param": "float32",
    "activation_checkpoint.mode": "none",
    "optimizer.lr": 1e-4,  # so that no activation saturates, which would hide its growth
    "optimizer.eps": 1e-16,  # only its growth is measured, and it must not shrink an update
    "optimizer.early_step_in_backward": False,
    "optimizer.muon.precision": "auto",
    "lr_scheduler.warmup_steps": 0,
    "lr_scheduler.min_lr_factor": 1.0,
}


class SmallJob(NamedTuple):
    config: Config
    names: Mapping[str, str]  # for each of its parameters, the first of that kind in the user's model


class TransferPlan(NamedTuple):
    jobs: Mapping[tuple[int, int], SmallJob]  # by width and depth
    axes: Mapping[Axis, Sequence[tuple[int, int]]]
    growing: Sequence[str]  # the keys of `[model]` that grow along the width

    def __str__(self) -> str:
        lists = {axis: ", ".join(str(size[axis == "depth"]) for size in sizes) for axis, sizes in self.axes.items()}
        parts = [
            f"{STEPS} steps of small models of its kind, at {' and at '.join(f'{a}s {x}' for a, x in lists.items())}"
        ]
        if "width" in self.axes:
            parts.append(f"What grows with the width: {', '.join(self.growing)}")
        for axis, key in (("width", "base_dim"), ("depth", "base_n_layers")):
            if axis not in self.axes:
                parts.append(f"Nothing is scaled or checked along the {axis}, since model.{key} is unset")
        return ". ".join(parts)


def plan_transfer(recipe: Recipe, factors: Sequence[int] = FACTORS) -> TransferPlan:
    """The smallest model is the base of the others. An axis that a completep job has no base for is left out."""
    shape, model = recipe.shape, recipe.config.model
    if not isinstance(shape, DecoderShape):
        raise InputError(
            f"verify --transfer needs a family of layer specs, and model.name = {shown(shape.family)} is a "
            "hand-written module."
        )
    growing, pattern = _growing_widths(model, shape), _layer_pattern(shape)
    is_standard, ratios = shape.parametrization is None, dict[Axis, list[tuple[int, int]]]()
    if is_standard or model.base_dim:
        ratios["width"] = [(factor, 1) for factor in factors]
    if is_standard or model.base_n_layers:
        ratios["depth"] = [(1, factor) for factor in factors]
    jobs, axes = {}, dict[Axis, list[tuple[int, int]]]()
    for axis, pairs in ratios.items():
        for width, depth in pairs:
            size = _SMALLEST["dim"] * width, len(pattern) * depth
            axes.setdefault(axis, []).append(size)
            jobs[size] = _small_job(recipe, shape, _widths(shape, growing, width), pattern, depth)
    return TransferPlan(jobs, axes, [key_of(name) for name in growing])


def _growing_widths(model: ModelConfig, shape: DecoderShape) -> list[str]:
    """Names the widths that differ from the base's. At the base, those that completep would take to follow `dim`."""
    base = shape.parametrization
    if base is None or dict(base.widths)["dim"] == shape.dim:
        wider = dict.fromkeys(BASE_KEYS) | {"parametrization": "completep", "base_dim": 4 * shape.dim}
        base = resolve_shape(model.model_copy(update=wider), shape.vocab_size).parametrization
    assert base
    widths = (each for each in base.widths if each[0] in KEYED_WIDTHS)
    return [name for name, size in widths if size != (getattr(shape, name) or shape.ffn_hidden_dim)]


def _layer_pattern(shape: DecoderShape) -> list[int]:
    """Returns the first layer with each set of parameters, and at least two layers."""
    kinds = _kinds(shape)
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    return firsts if len(firsts) > 1 else [0, 0]


def _kinds(shape: DecoderShape) -> list[tuple[str, ...]]:
    return [tuple(layer.tensors(shape.dim, 1)) for layer in shape.spec.layers]


def _widths(shape: DecoderShape, growing: Sequence[str], factor: int) -> dict[str, int]:
    factors = dict.fromkeys(growing, factor)
    if {"n_heads", "head_dim"} <= factors.keys():  # the two share the growth
        factors["head_dim"] = 2 ** (int(math.log2(factor)) // 2)
        factors["n_heads"] = factor // factors["head_dim"]
    has = {name: getattr(shape, name, None) for name in KEYED_WIDTHS} | {"moe_hidden_dim": shape.moe_n_experts}
    return {name: size * factors.get(name, 1) for name, size in _SMALLEST.items() if has[name]}


def _small_job(recipe: Recipe, shape: DecoderShape, widths: dict[str, int], pattern: list[int], depth: int) -> SmallJob:
    layers, given = pattern * depth, recipe.config
    sizes = widths | _other_sizes(shape, widths) | _layer_lists(shape, layers)
    sizes = {name: size for name, size in sizes.items() if name in family_of(shape).options}
    sizes |= dict.fromkeys(BASE_KEYS)
    if shape.parametrization:
        sizes |= {f"base_{name}": _SMALLEST[name] for name in widths} | {"base_n_layers": len(pattern)}
    changes = _RUN | {f"model.{key_of(name)}": size for name, size in sizes.items()}
    changes |= {"job.plugins": given.job.plugins, "debug.seed": given.debug.seed or 0, "optimizer.groups": []}
    changes |= {f"training.{name}": getattr(given.training, name) for name in ("max_norm", "z_loss_weight")}
    config = replace(Config(model=given.model, optimizer=given.optimizer), changes)
    small = runnable_recipe(config, 1, read_checkpoint=False).shape
    assert isinstance(small, DecoderShape)
    if _kinds(small) != [*map(_kinds(shape).__getitem__, layers)]:
        raise InputError(
            f"verify --transfer cannot make a shallow {shape.family} with each kind of layer. Give the family a key "
            "that lists the layers of each kind, with a name that ends in _layers."
        )
    theirs = [*layers, *shape.spec.mtp_indices]
    names = {
        name: re.sub(r"(?<=^layers\.)\d+", lambda index: str(theirs[int(index[0])]), name)
        for name in describe(small).unique_params
    }
    return SmallJob(replace(config, {"optimizer.groups": _groups(given, names)}), names)


def _other_sizes(shape: DecoderShape, widths: Mapping[str, int]) -> dict[str, Any]:
    heads, head_dim, pairs = widths["n_heads"], widths["head_dim"], _SMALLEST["head_dim"] // 2
    sizes: dict[str, Any] = {
        "n_kv_heads": heads if shape.n_kv_heads == shape.n_heads else heads // 2,
        "rope_fraction": math.ceil(shape.rope_fraction * pairs) / pairs,
        "qk_rope_head_dim": head_dim // 2,
        **dict.fromkeys(("linear_key_heads", "linear_value_heads"), heads),
        **dict.fromkeys(("linear_key_dim", "linear_value_dim", "v_head_dim", "query_pre_attn_scalar"), head_dim),
    }
    if shape.moe_n_experts:
        sizes |= _EXPERTS | {"moe_shared_hidden_dim": widths["moe_hidden_dim"]}
    return sizes


def _layer_lists(shape: DecoderShape, layers: Sequence[int]) -> dict[str, Any]:
    """Gives each layer of the small model the kind of that layer of the job's."""

    def those(chosen: Any) -> list[int]:
        return [index for index, layer in enumerate(layers) if layer in chosen]

    trunk = range(shape.n_layers)
    lists: dict[str, Any] = {
        name: x for name, x in vars(shape).items() if name.endswith("_layers") and type(x) is tuple
    }
    lists["linear_attention_layers"] = list(filter(shape.is_linear, trunk))
    lists["moe_dense_layers"] = {*trunk} - shape.spec.routers.keys() if shape.moe_n_experts else ()
    sizes = {name: those(chosen) for name, chosen in lists.items()}
    return {**sizes, "n_layers": len(layers), "moe_first_dense_layers": 0}


def _groups(given: Config, names: Mapping[str, str]) -> list[dict[str, Any]]:
    """Puts each parameter into the group of the one that it stands for."""
    groups = given.optimizer.groups
    members = ([name for name, theirs in names.items() if group_of(theirs, groups) is group] for group in groups)
    return [
        group.model_dump() | {"match": f"^({'|'.join(map(re.escape, own))})$", "offload_state": False}
        for group, own in zip(groups, members, strict=True)
        if own
    ]
