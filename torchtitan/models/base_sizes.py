"""Decides the sizes of the base: the model on which a job's settings were tuned."""

from collections.abc import Collection, Mapping
from typing import Any

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError, shown
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.family import Family, Flavor
from torchtitan.models.shape import BaseSizes, ModelShape

_LATENTS = ("q_lora_rank", "kv_lora_rank")
# The widths that have a key `model.base_<name>`.
KEYED_WIDTHS = ("dim", "n_heads", "head_dim", "ffn_hidden_dim", "moe_hidden_dim", *_LATENTS)
BASE_KEYS = ("base_n_layers", *(f"base_{name}" for name in KEYED_WIDTHS))
# The other widths, each with the one that it grows in step with.
FOLLOWERS = {
    **dict.fromkeys(("n_kv_heads", "linear_key_heads"), "n_heads"),
    **dict.fromkeys(("linear_key_dim", "linear_value_dim", "v_head_dim", "qk_rope_head_dim"), "head_dim"),
    "query_pre_attn_scalar": "head_dim",
    "moe_shared_hidden_dim": "moe_hidden_dim",
}


def resolve_base(
    model: ModelConfig, shape: ModelShape, family: Family, flavor: Flavor, given: Collection[str]
) -> BaseSizes:
    """Takes each width from its `base_` key. `given` names the keys that the job sets.

    Without that key, a width that the job leaves unset is what the same file gives at `base_dim`. One that it sets
    has grown in proportion to `dim`, except a head's size. A published flavor at its own width sets all of them.
    """
    if not isinstance(shape, DecoderShape):
        raise InputError(
            f'model.parametrization = "completep" needs a family of layer specs, and model.name = '
            f'{shown(shape.family)} is a hand-written module. Use "standard".'
        )
    if not (model.base_dim or model.base_n_layers):
        raise InputError(
            'model.parametrization = "completep" needs the sizes at which the settings were tuned. Set model.base_dim '
            f"and model.base_n_layers. To tune at this size, they are {shape.dim} and {shape.n_layers}."
        )
    here = {name: size for name in (*KEYED_WIDTHS, *FOLLOWERS) if (size := getattr(shape, name, None))}
    if shape.moe_n_experts:
        here.setdefault("moe_hidden_dim", shape.ffn_hidden_dim)
    keyed = {name: size for name in KEYED_WIDTHS if (size := getattr(model, f"base_{name}"))}
    for name in keyed.keys() - here.keys():
        raise InputError(
            f"model.base_{name} = {keyed[name]} is the size of a part that this model lacks. Leave it out."
        )

    is_published = shape.dim == flavor.dim and not model.flavor.lower().startswith("debugmodel")
    stated = {name for name in here if getattr(shape, name) and (is_published or name in given)}
    derived = {"head_dim", "ffn_hidden_dim"} - {*given, *family.defaults, *flavor.options}
    dim = keyed.setdefault("dim", shape.dim)
    if "head_dim" in keyed and shape.n_heads * shape.head_dim == shape.dim:
        keyed.setdefault("n_heads", _scaled(1, dim, keyed["head_dim"]))
    assumed = [name for name in KEYED_WIDTHS if name in stated - {"head_dim", *keyed}]
    base = here | {name: _scaled(here[name], dim, shape.dim) for name in assumed} | keyed
    if "head_dim" in derived - keyed.keys():
        base["head_dim"] = _scaled(1, dim, base["n_heads"])
    if "ffn_hidden_dim" in derived - stated - keyed.keys():
        base["ffn_hidden_dim"] = flavor.ffn_hidden_dim(dim)
    if shape.moe_n_experts and not shape.moe_hidden_dim and "moe_hidden_dim" not in keyed:
        base["moe_hidden_dim"] = base["ffn_hidden_dim"]
    widths = base | _followers(shape, here, base)
    return BaseSizes(
        model.base_n_layers or shape.n_layers, tuple(widths.items()), tuple(assumed) if dim != shape.dim else ()
    )


def _followers(shape: DecoderShape, here: Mapping[str, int], base: Mapping[str, int]) -> dict[str, int]:
    sizes = {
        name: _scaled(here[name], base[leader], here[leader])
        for name, leader in FOLLOWERS.items()
        if name in here and leader in here
    }
    if heads := shape.linear_value_heads:
        for_each_key = max(1, heads // (shape.linear_key_heads or shape.n_heads))
        sizes["linear_value_heads"] = for_each_key * sizes.get("linear_key_heads", base["n_heads"])
    return sizes


def _scaled(size: int, numerator: int, denominator: int) -> int:
    return max(1, round(size * numerator / denominator))


def base_keys(shape: ModelShape) -> dict[str, Any]:
    """Returns the keys of `[model]` that state this shape's base, and leave nothing of it to be assumed."""
    if (base := shape.parametrization) is None:
        return {}
    return {"base_n_layers": base.n_layers} | {f"base_{name}": x for name, x in base.widths if name in KEYED_WIDTHS}
