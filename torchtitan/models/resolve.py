"""Decides a model's shape. A key that the job sets wins; then a checkpoint's, the flavor's and the family's value."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torchtitan.config.keys import nest
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError, either, shown
from torchtitan.layout.degrees import divisors, multiples_around
from torchtitan.models.base_sizes import BASE_KEYS, KEYED_WIDTHS, base_keys, resolve_base
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import FAMILIES, LLAMAS
from torchtitan.models.family import Family, Flavor
from torchtitan.models.shape import SECTIONS, ModelShape, key_of
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec

# No tensor depends on these, and a new use of old weights often changes them, as for a longer context.
FREE_OPTIONS = tuple(
    name
    for name in ModelConfig.model_fields
    if name.startswith(("norm_eps", "latent_norm_eps", "rope_", "sliding_window")) and name != "rope_fraction"
)
_LATER_OPTIONS = (
    *("qk_norm", "attention_bias", "sliding_window", "attention_gate", "attention_sinks", "rope_fraction"),
    *("linear_attention_layers", "moe_shared_hidden_dim", "moe_shared_expert_gate", "mtp_depth", "value_embeddings"),
)
LAYER_LISTS = ("sliding_window_layers", "linear_attention_layers", "nope_layers", "moe_dense_layers")
FLAVOR_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_hidden_dim")
# The keys of `[model]` that are not part of a shape.
_BESIDE_THE_SHAPE = (
    "name",
    "flavor",
    "tokenizer_path",
    "attention",
    "linear_attention",
    "depth_init",
    "parametrization",
    *BASE_KEYS,
    "dropout",
    "converters",
    "print_after_conversion",
)


def given_keys(model: ModelConfig) -> dict[str, Any]:
    """Returns the keys that the job sets, by the names of a shape's fields."""
    given = {name: value for name, value in model if name in model.model_fields_set and name not in SECTIONS}
    given |= {f"{section}_{name}": value for section in SECTIONS for name, value in getattr(model, section)}
    return {name: value for name, value in given.items() if value is not None}


def find_flavor(model: ModelConfig) -> tuple[Family, Flavor]:
    if (family := FAMILIES.get(model.name.lower())) is None:
        raise InputError(
            f"model.name = {shown(model.name)} is not a known family. Use {either(sorted(FAMILIES))}, or name the "
            "plugin that registers it in job.plugins."
        )
    if (flavor := family.flavor(model.flavor)) is None:
        raise InputError(
            f"model.flavor = {shown(model.flavor)} is not a {family.name} flavor. Use {either(family.flavors)}."
        )
    return family, flavor


def resolve_shape(model: ModelConfig, tokenizer_size: int = 0) -> ModelShape:
    family, flavor = find_flavor(model)
    given = given_keys(model)
    _refuse_other_options(given, family)
    usual = {name: getattr(model, name) for name in ("norm_type", "norm_eps", "tie_embeddings")}
    usual |= {"rope_theta": 10_000.0, "rope_scaling": "none", "dim": flavor.dim, "n_layers": flavor.n_layers}
    usual |= {"n_heads": flavor.n_heads, "n_kv_heads": flavor.n_kv_heads, **family.defaults, **flavor.options}
    # A published vocabulary is padded beyond its tokenizer's.
    usual["vocab_size"] = max(usual.get("vocab_size", 0), tokenizer_size)
    sizes = usual | {name: value for name, value in given.items() if name in family.options}
    sizes["n_kv_heads"] = sizes["n_kv_heads"] or sizes["n_heads"]
    _check_heads(sizes["dim"], sizes["n_heads"], sizes["n_kv_heads"], sizes.get("head_dim"))
    sizes.setdefault("head_dim", sizes["dim"] // sizes["n_heads"])
    sizes.setdefault("ffn_hidden_dim", flavor.ffn_hidden_dim(sizes["dim"]))
    sizes["norm_type"] = sizes["norm_type"].removeprefix("fused_")
    hashable: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in sizes.items()
    }
    shape = family.shape_type(family=family.name, **hashable)
    if shape.rope_low_freq_factor >= shape.rope_high_freq_factor:
        raise InputError(
            f"model.rope_low_freq_factor = {shape.rope_low_freq_factor} should be below "
            f"model.rope_high_freq_factor = {shape.rope_high_freq_factor}."
        )
    if isinstance(shape, DecoderShape):
        shape.check()
    elif shape.rope_scaling not in ("none", "llama3"):  # a module that knows only these would ignore another
        raise InputError(f"model.rope_scaling = {shown(shape.rope_scaling)} means nothing to a {family.name}.")
    if model.parametrization == "completep":
        return dataclasses.replace(shape, parametrization=resolve_base(model, shape, family, flavor, given))
    return shape


def vocabulary_note(model: ModelConfig, shape: ModelShape) -> str | None:
    """Says so if the tokenizer has given a published model more rows than it has, as another model's would."""
    family, flavor = find_flavor(model)
    published = {**family.defaults, **flavor.options}.get("vocab_size", 0)
    if model.vocab_size or not 0 < published < shape.vocab_size or model.flavor.lower().startswith("debugmodel"):
        return None
    return (
        f"the tokenizer has {shape.vocab_size:,} tokens, so the vocabulary of {family.name} {model.flavor} grows from "
        f"{published:,}. See that model.tokenizer_path is the one that you mean, and set model.vocab_size to say so."
    )


def _refuse_other_options(given: Mapping[str, Any], family: Family) -> None:
    for name, value in given.items():
        is_read = name not in family.unused_keys and (name in family.options or name in _BESIDE_THE_SHAPE)
        if not is_read and not (name in ModelConfig.model_fields and value == ModelConfig.model_fields[name].default):
            owners = [other.name for other in FAMILIES.values() if name in other.options]
            whose = f" It is an option of {either(owners)}." if 0 < len(owners) < 3 else ""
            raise InputError(
                f"model.{key_of(name)} = {shown(value)} means nothing to a {family.name}. Leave it out.{whose}"
            )


def _check_heads(dim: int, n_heads: int, n_kv_heads: int, head_dim: int | None) -> None:
    if head_dim is None and dim % (2 * n_heads):
        heads = f", or {either(divisors(dim // 2))} heads" if dim % 2 == 0 else ""
        raise InputError(
            f"model.n_heads = {n_heads} does not divide model.dim = {dim} into heads of even size, as RoPE needs. "
            f"Use a dim of {either(multiples_around(dim, 2 * n_heads))}{heads}."
        )
    if head_dim and head_dim % 2:
        raise InputError(f"model.head_dim = {head_dim} is odd, but RoPE rotates pairs of channels.")
    if n_heads % n_kv_heads:
        raise InputError(
            f"model.n_kv_heads = {n_kv_heads} does not divide the {n_heads} heads. Use {either(divisors(n_heads))}."
        )


def inherited_keys(model: ModelConfig, sizes: Mapping[str, Any], family_wins: bool = False) -> dict[str, Any]:
    """Returns the keys of `[model]` that the job leaves to a checkpoint with these `sizes`.

    A flavor other than the default counts as setting its sizes. With `family_wins`, the checkpoint decides the family
    even if the job names another, except that a plugin's module may read a Llama's weights.
    """
    given, name, keys = given_keys(model), model.name.lower(), {}
    stored = sizes.get("family") or (name if name in LLAMAS else ModelConfig().name)
    reads_llamas = name in LLAMAS or name not in FAMILIES or not FAMILIES[name].has_specs
    if stored != name and ("name" not in given or (family_wins and not (stored in LLAMAS and reads_llamas))):
        keys["name"] = stored
    if (family := FAMILIES.get(keys.get("name", name))) is None:
        return keys
    if keys and family.flavor(model.flavor) is None and (family_wins or "flavor" not in given):
        keys["flavor"] = next(iter(family.flavors))  # any will do, since the checkpoint has all the sizes
    elif model.flavor.lower() != ModelConfig().flavor:
        given |= dict.fromkeys(FLAVOR_SIZES)
    # A dense model does not store its count of experts. A job that names a sparse family or flavor keeps its own.
    is_left_open = stored == family.name and (family_wins or model.flavor.lower() == ModelConfig().flavor)
    if is_left_open and "moe_n_experts" not in sizes and _has_experts(family, keys.get("flavor", model.flavor)):
        sizes = {**sizes, "moe_n_experts": 0}
    if family.has_specs and (given.get("n_layers") or 0) > sizes.get("n_layers", math.inf):
        sizes = {**sizes, **continued_lists(sizes, given["n_layers"])}
    wanted = (key for key in family.options if key in sizes and key not in given)
    keys |= {key_of(key): sizes[key] for key in wanted if family.has_specs or _is_valid(key, sizes[key])}
    return keys | _own_base(model, sizes)


def _own_base(model: ModelConfig, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the base of a job that has the checkpoint's widths by itself. Once inherited, they would count as set."""
    if model.parametrization != "standard":
        with contextlib.suppress(InputError):  # it may be whole only with what it inherits
            shape = resolve_shape(model)
            if all(shape.sizes().get(name) == sizes.get(name) for name in ("n_layers", *KEYED_WIDTHS)):
                return base_keys(shape)
    return {}


def continued_lists(sizes: Mapping[str, Any], n_layers: int) -> dict[str, list[int]]:
    """Continues a checkpoint's lists of layers through a deeper model, each with the shortest period that it has."""
    count, lists = sizes["n_layers"], {name: sizes[name] for name in LAYER_LISTS if sizes.get(name)}
    if sizes.get("linear_attention_layers") is None:  # a family's own pattern may depend on the depth
        before, after = _spec_of(sizes), _spec_of({**sizes, "n_layers": n_layers})
        if before and after and before.layers != after.layers[:count]:
            mixers = enumerate(layer.attention for layer in before.layers)
            lists["linear_attention_layers"] = [index for index, each in mixers if isinstance(each, GatedDeltaSpec)]
    continued = {}
    for name, listed in lists.items():
        pattern = [index in listed for index in range(count)]
        period = next(length for length in range(1, count + 1) if pattern[length:] == pattern[: count - length])
        continued[name] = [index for index in range(n_layers) if pattern[index % period]]
    return continued


def _has_experts(family: Family, name: str) -> bool:
    flavor = family.flavor(name)
    return bool({**family.defaults, **(flavor.options if flavor else {})}.get("moe_n_experts"))


def _is_valid(key: str, value: Any) -> bool:
    """A plugin's field may share its name with a built-in key and have another type. It then keeps its default."""
    try:
        ModelConfig.model_validate({key: value})
    except ValueError:
        return False
    return True


def shape_from(sizes: Mapping[str, Any]) -> ModelShape:
    """Returns the shape that a checkpoint's `sizes` describe. One that names no family is a Llama."""
    known = {name: size for name, size in sizes.items() if name != "vocab_size" or size}
    return resolve_shape(ModelConfig.model_validate(nest(inherited_keys(ModelConfig(), known))))


def differences(shape: ModelShape, sizes: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns each option's value here and in a checkpoint's `sizes`, where the two differ."""
    here, stored = shape.sizes(), dict(sizes)
    if isinstance(shape, DecoderShape):
        if stored.get("family") == shape.family and shape.family not in LLAMAS and "rope_truncate" not in stored:
            raise InputError(
                f"The checkpoint's {shape.family} is a plugin's own module, and not the family that has this name "
                "here. Name that plugin in job.plugins."
            )
        # A checkpoint that lacks an option was made without it, and one that names no family is a Llama.
        stored = {name: getattr(DecoderShape, name) for name in _LATER_OPTIONS} | stored
        if shape.moe_n_experts or "moe_n_experts" in stored:
            here, stored = {"moe_n_experts": 0} | here, {"moe_n_experts": 0} | stored
        stored.setdefault("family", shape.family if shape.family in LLAMAS else ModelConfig().name)
    found = {name: (here[name], size) for name, size in stored.items() if name in here and here[name] != size}
    if not (found and isinstance(shape, DecoderShape)):
        return found
    if "family" not in found:  # a list of layers may only spell out the family's own pattern
        return {} if type(shape)(**here | {name: stored[name] for name in found}).spec == shape.spec else found
    free = {name: here[name] for name in FREE_OPTIONS if name in here}
    if {shape.family, stored["family"]} - {*LLAMAS} and _spec_of(stored | free) == shape.spec:
        del found["family"]  # as when a Llama with a QK-norm starts from its own export, which is a Qwen3
    return found


def _spec_of(sizes: Mapping[str, Any]) -> DecoderSpec | None:
    try:
        return getattr(shape_from(sizes), "spec", None)
    except (InputError, ValueError):
        return None
