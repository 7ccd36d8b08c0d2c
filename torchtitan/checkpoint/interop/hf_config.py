"""A Hugging Face `config.json`, to and from our options. This file imports no torch."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from torchtitan.checkpoint.interop import hf_rope
from torchtitan.checkpoint.interop.hf_names import hf_tensors
from torchtitan.errors import InputError, either, shown
from torchtitan.models.architecture import Architecture, Document
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import FAMILIES, LLAMAS, family_of
from torchtitan.models.family import Family
from torchtitan.models.resolve import shape_from
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.storage.errors import reported_as
from torchtitan.storage.text import read_small_text

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 2**24
_MAX_INDEX_BYTES = 2**28  # it has a line for each matrix of each expert, and another for its scales

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "ffn_hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_OPTIONAL = {
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False}
_FIXED: dict[str, tuple[Any, ...]] = {"is_causal": (True,), "per_layer_config": ({},)}
# Fields that tell how one folder was written, and so are not true of an export.
_OF_THE_STORAGE = (
    *("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "transformers_weights"),
    *("rope_interleave", "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
)
# Fields of a multimodal model that take precedence over its text model's.
_OF_THE_WHOLE = (
    *("tie_word_embeddings", "quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_OF_THE_ROPE = ("rope_scaling", "rope_parameters", "original_max_position_embeddings")
_MAX_LAYERS = 4096
# `transformers` goes by the type, and would load a folder of one of these as another model than its class names.
_OTHER_TYPES = (
    *("cohere", "cohere2", "deepseek_v2", "deepseek_v32", "exaone4", "gemma", "gemma2", "gemma3", "gpt2", "granite"),
    *("helium", "ministral3", "olmo", "phi3", "phimoe", "qwen2_moe", "stablelm"),
)
# Options that may keep a model from having an architecture, with the values that every family's can take.
_PLAIN = {"norm_type": "rmsnorm", "sliding_window": 0, "sliding_window_layers": None, "rope_truncate": True}
_PLAIN |= {"linear_attention_layers": None, "value_embeddings": False}
# And those whose plain values are the family's.
_AS_THE_FAMILY = (
    *("qk_norm", "attention_bias", "attention_gate", "attention_sinks", "rope_fraction", "linear_negative_eigenvalues"),
)
_PLAIN_EXPERTS = {
    f"moe_{name}": getattr(DecoderShape, f"moe_{name}")
    for name in ("score", "normalize_weights", "route_scale", "top_groups", "n_shared_experts", "dense_layers")
} | {"moe_first_dense_layers": 0, "moe_shared_hidden_dim": None, "moe_shared_expert_gate": False}


class FolderFormat(NamedTuple):
    """How a folder's tensors are stored, where models of the same function differ."""

    architecture: Architecture
    float8_block: tuple[int, ...] | None
    latent_pairs_halves: bool  # whether latent attention's RoPE does, and not neighbours


def read_json(path: Path) -> dict[str, Any]:
    with reported_as(InputError, f"Cannot read {path}"):
        text = read_small_text(path, "the file", _MAX_INDEX_BYTES if path.name == INDEX else MAX_JSON_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return document


def read_sizes(path: Path) -> dict[str, Any]:
    """Returns the sizes of the file's model by the names of `[model]`, and refuses what we do not implement."""
    file = read_json(path)
    with _about(path):
        document = text_config(file)
        balancing_in(document)
        return portable_sizes(_read(document)) | {"mtp_depth": _mtp_depth(document, path.parent)}


def _mtp_depth(file: Document, folder: Path) -> int:
    """Counts the depths whose tensors are there: transformers saves none, and leaves their number in the file."""
    architecture = _identify(file)[1]
    if (mtp := architecture.mtp) is None:
        return 0
    count = _completed(file, architecture).get(mtp.count, 0)
    if type(count) is not int or not 0 <= count <= (mtp.max_depth or _MAX_LAYERS):
        raise InputError(f"{mtp.count} = {shown(count)} should be from 0 to {mtp.max_depth or _MAX_LAYERS}.")
    if not count or (names := _tensor_names(folder)) is None:
        return count
    blocks = (mtp.block.format(depth=depth, layer=file["num_hidden_layers"] + depth) for depth in range(count))
    return next(
        (depth for depth, block in enumerate(blocks) if not any(name.startswith(block) for name in names)), count
    )


def _tensor_names(folder: Path) -> list[str] | None:
    """Returns None for weights that are not downloaded yet, or that are damaged, which opening them will report."""
    from safetensors import SafetensorError, safe_open

    with contextlib.suppress(InputError, OSError, SafetensorError, KeyError, TypeError):
        if not (folder / WEIGHTS).is_file():
            return list(map(str, read_json(folder / INDEX)["weight_map"]))
        with safe_open(folder / WEIGHTS, "numpy") as tensors:
            return list(tensors.keys())
    return None


def text_config(file: Document) -> Document:
    """Returns a multimodal model's file as that of its text model alone, and any other file as it is."""
    for _, architecture in _architectures().values():
        outer = architecture.multimodal
        if (
            outer
            and file.get("model_type") == outer.model_type
            and file.get("architectures") in (None, [outer.class_name])
        ):
            if not isinstance(text := file.get("text_config"), dict):
                raise InputError(f"text_config = {shown(text)} should be a JSON object.")
            if (kind := text.get("model_type", architecture.model_type)) != architecture.model_type:
                raise InputError(
                    f"a {outer.class_name} whose text_config has model_type = {shown(kind)} is not implemented."
                )
            if name := next((name for name in outer.unheeded if text.get(name) is not None), None):
                raise InputError(f"a {outer.class_name} with {name} = {shown(text[name])} is not implemented.")
            length = {name: size for name, size in architecture.defaults.items() if name == "max_position_embeddings"}
            shared = {name: file[name] for name in _OF_THE_WHOLE if file.get(name) is not None}
            return length | text | shared | {"model_type": kind, "architectures": [architecture.class_name]}
    return file


def balancing_in(file: Document) -> dict[str, Any]:
    """Returns the keys of `[model.moe]` that give a sparse model the balancing loss that its `config.json` names."""
    shape = _read(file)
    if not (isinstance(shape, DecoderShape) and shape.moe_n_experts):
        return {}
    if file.get("router_aux_loss_coef") is not None:
        # `transformers` takes one mean over the layers, of shares that sum to top-k. Here the layers' losses add up.
        per_layer = shape.moe_top_k / len(shape.spec.routers)
        return {"aux_loss_weight": (corrected_aux_loss(file) or _coefficient(file, "router_aux_loss_coef")) * per_layer}
    if file.get("aux_loss_alpha") is not None:  # DeepSeek's own code, whose loss is ours
        weight = _coefficient(file, "aux_loss_alpha")
        is_global = weight > 0 and file.get("seq_aux") is False
        return {"aux_loss_weight": weight, **({"aux_loss_scope": "global"} if is_global else {})}
    return {}


def corrected_aux_loss(file: Document) -> float | None:
    """Returns what stands for a published `router_aux_loss_coef` that `transformers` leaves off and we would not."""
    if file.get("router_aux_loss_coef") is None or file.get("output_router_logits"):
        return None
    return _identify(file)[1].aux_loss_corrections.get(_coefficient(file, "router_aux_loss_coef"))


def _coefficient(file: Document, name: str) -> float:
    if type(value := file[name]) not in (int, float) or not 0 <= value < math.inf:
        raise InputError(f"{name} = {shown(value)} should be a number, and not negative.")
    return float(value)


def read_storage(path: Path) -> FolderFormat:
    file = read_json(path)
    with _about(path):
        architecture = _identify(text := text_config(file))[1]
        document = _completed(text, architecture)
        return FolderFormat(architecture, _float8_block(document), not document.get("rope_interleave"))


def _float8_block(document: Document) -> tuple[int, ...] | None:
    if (settings := document.get("quantization_config")) is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if isinstance(settings, dict) and method == "mxfp4":  # whose tensors show all that there is to know
        return None
    if not (isinstance(settings, dict) and method == "fp8"):
        raise InputError(
            f"quantization_config has quant_method = {shown(method)}, and only block-scaled 'fp8' and 'mxfp4' are "
            "implemented. Load a copy of the model that is not quantised."
        )
    block = settings.get("weight_block_size", [128, 128])
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise InputError(f"quantization_config has weight_block_size = {shown(block)}, which should be two sizes.")
    return tuple(block)


def portable_sizes(shape: ModelShape) -> dict[str, Any]:
    """Llama 2 and 3 differ only in their sizes, so a Llama names no family, and a job of either can start from it."""
    return {name: size for name, size in shape.sizes().items() if name != "family" or size not in LLAMAS}


def checked_sizes(sizes: Mapping[str, Any], names: Mapping[str, str], path: Path) -> dict[str, Any]:
    """Checks the sizes, and adds those that follow from them. `names` are the file's own, for messages."""
    with _about(path):
        return portable_sizes(_shape(sizes, names))


@contextlib.contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}".replace(": it lacks", " lacks", 1)) from None


def _shape(sizes: Mapping[str, Any], names: Mapping[str, str]) -> ModelShape:
    try:
        return shape_from(sizes)
    except ValidationError as error:
        first = error.errors()[0]
        name = "_".join(map(str, first["loc"][: 2 if first["loc"][0] in ("moe", "mtp") else 1]))
        reason = first["msg"].removeprefix("Input ")
        raise InputError(f"{names.get(name, name)} = {shown(first['input'])} {reason}.") from None


def _completed(file: Document, architecture: Architecture) -> Document:
    """Returns the file with each field in its main spelling, with the class's defaults, and without nulls."""
    file = dict(file)
    for alias, name in architecture.aliases.items():
        if alias in file and file.setdefault(name, file[alias]) != file[alias]:
            raise InputError(f"{alias} = {shown(file[alias])} contradicts {name} = {shown(file[name])}.")
    # A null is not the class's default: for `sliding_window`, it means that there is none.
    return {name: value for name, value in {**_DEFAULTS, **architecture.defaults, **file}.items() if value is not None}


def _read(file: Document) -> ModelShape:
    family, architecture = _identify(file)
    document = _completed(file, architecture)
    _check_implemented(document, architecture)
    if missing := [theirs for theirs in (*_SIZES.values(), *architecture.required) if theirs not in document]:
        raise InputError(f"it lacks {', '.join(missing)}.")
    if type(layers := document["num_hidden_layers"]) is not int or not 0 < layers <= _MAX_LAYERS:
        raise InputError(f"num_hidden_layers = {shown(layers)} should be a whole number from 1 to {_MAX_LAYERS}.")
    names = _SIZES | _OPTIONAL | dict(architecture.fields)
    sizes = {"family": family.name, **{ours: document[theirs] for ours, theirs in names.items() if theirs in document}}
    sizes.setdefault("n_kv_heads", sizes["n_heads"])
    sizes.setdefault("tie_embeddings", False)
    try:
        sizes |= hf_rope.read_rope(document, architecture) | dict(architecture.read(document))
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"a field for its RoPE, layers or heads has a wrong value ({error}).") from None
    return _plainest(_shape(sizes, names | hf_rope.THEIR_NAMES))


def _plainest(shape: ModelShape) -> ModelShape:
    """Drops each list of layers that only repeats the family's pattern."""
    assert isinstance(shape, DecoderShape)
    for name in ("sliding_window_layers", "linear_attention_layers"):
        unset: dict[str, Any] = {name: None}
        with contextlib.suppress(InputError):  # the pattern may have layers that this model's sizes do not suit
            if (plain := dataclasses.replace(shape, **unset)).spec == shape.spec:
                shape = plain
    return shape


def _architectures() -> dict[str, tuple[Family, Architecture]]:
    """Returns each architecture with the first family that has it, by the name of its class."""
    found: dict[str, tuple[Family, Architecture]] = {}
    for family in FAMILIES.values():
        for architecture in family.architectures:
            found.setdefault(architecture.class_name, (family, architecture))
    return found


def _identify(document: Document) -> tuple[Family, Architecture]:
    """Goes by the class if the file names one, since a known class may have a new type, as in Kimi K2."""
    kind, classes = document.get("model_type"), document.get("architectures")
    taken = (*_OTHER_TYPES, *(architecture.model_type for _, architecture in _architectures().values()))
    for name, (family, architecture) in _architectures().items():
        is_named = str(classes).lower() == str([name]).lower()
        is_its_type = kind == architecture.model_type
        if (is_its_type and not classes) or (is_named and (is_its_type or kind not in taken)):
            return family, architecture
    found = ", ".join(f"{key} = {shown(document.get(key))}" for key in ("model_type", "architectures"))
    raise InputError(f"this architecture is not implemented ({found}). Use a {either(_architectures())}.")


def _check_implemented(document: Document, architecture: Architecture) -> None:
    if "AutoModel" in str(code := document.get("auto_map")) and not _is_original(code, architecture):
        raise InputError("auto_map says that the model has code of its own, and an import runs none.")
    _float8_block(document)
    # A Llama that was trained with dropout on its attention weights loads with a note, in `open_huggingface`.
    dropout = {} if architecture.model_type == "llama" else {"attention_dropout": (0,)}
    for name, allowed in {**architecture.fixed, **dropout, **_FIXED}.items():
        if name in document and document[name] not in allowed:
            raise InputError(f"a {architecture.class_name} with {name} = {shown(document[name])} is not implemented.")


def _is_original(auto_map: object, architecture: Architecture) -> bool:
    """Says whether it names only the architecture's original code, perhaps as `repository--module.Class`."""
    if not (isinstance(auto_map, dict) and architecture.original_code):
        return False
    classes = (str(name).rpartition("--")[2] for role, name in auto_map.items() if role.startswith("AutoModel"))
    return all(name.startswith(architecture.original_code) for name in classes)


def architecture_for(shape: ModelShape) -> Architecture:
    """Returns the architecture that computes this model's function, preferably its own family's."""
    if not family_of(shape).has_specs:
        raise InputError(
            f"Only a family of layer specs can be written for Hugging Face, and model.name = {shown(shape.family)} "
            "has a module of its own."
        )
    assert isinstance(shape, DecoderShape)
    shape = dataclasses.replace(shape, mtp_depth=0)  # an export leaves out what it has no place for
    if architecture := _find_architecture(shape):
        hf_tensors(shape.spec, architecture)  # a plugin's may lack a name, which must show before any work
        return architecture
    mixers = (layer.attention for layer in shape.spec.layers)
    if others := [mixer.name for mixer in mixers if not isinstance(mixer, AttentionSpec | GatedDeltaSpec)]:
        what = f"{others[0]} layers"
    elif guilty := _obstacles(shape):
        what = " and ".join(f"model.{key_of(name)} = {shown(shape.sizes()[name])}" for name in guilty)
    elif family_of(shape).huggingface and shape.dim % shape.n_heads:
        what = f"{shape.n_heads} heads, which do not divide its width of {shape.dim}"
    else:
        what = "these layers"
    raise InputError(
        f"This model cannot be written for Hugging Face: no {either(_architectures())} is a {shape.family} with {what}."
    )


def _obstacles(shape: DecoderShape) -> list[str]:
    """Returns the options that keep a model from having an architecture, each alone or else a few together."""
    family = family_of(shape)
    usual = _PLAIN | {key: family.defaults.get(key, getattr(DecoderShape, key)) for key in _AS_THE_FAMILY}
    if shape.moe_n_experts:
        usual |= _PLAIN_EXPERTS | {"head_dim": shape.dim // shape.n_heads}
    usual |= family.huggingface.implied if family.huggingface else {}
    changed = {name: value for name, value in usual.items() if getattr(shape, name, value) != value}

    def fits(changes: Mapping[str, Any]) -> bool:
        return _find_architecture(dataclasses.replace(shape, **changes)) is not None

    if alone := [name for name in changed if fits({name: changed[name]})]:
        return alone
    # Latent attention's head size has another meaning, and a family may have no sparse class at all.
    without_head_dim = {name: value for name, value in changed.items() if name != "head_dim"}
    for changes in (without_head_dim, changed, without_head_dim | {"moe_n_experts": 0}):
        if fits(changes):
            for name in list(changes):
                if fits(fewer := {other: value for other, value in changes.items() if other != name}):
                    changes = fewer
            return list(changes)
    return []


def _find_architecture(shape: DecoderShape) -> Architecture | None:
    """An architecture fits if the file that we would write for it reads back as the same spec."""
    for architecture in (*family_of(shape).architectures, *(each for _, each in _architectures().values())):
        if not (architecture.heads_divide_width and shape.dim % shape.n_heads):
            with contextlib.suppress(InputError):
                if _describes(_fields(shape, architecture), shape):
                    return architecture
    return None


def _fields(shape: DecoderShape, architecture: Architecture) -> dict[str, Any]:
    names = _SIZES | _OPTIONAL | dict(architecture.fields)
    fields = {
        "architectures": [architecture.class_name],
        "model_type": architecture.model_type,
        **{theirs: getattr(shape, ours, None) for ours, theirs in names.items()},
        **{name: allowed[0] for name, allowed in architecture.fixed.items()},
        **hf_rope.write_rope(shape, architecture),
        **architecture.write(shape.spec),
    }
    return fields | {alias: fields[name] for alias, name in architecture.aliases.items() if name in fields}


def to_document(
    shape: DecoderShape, architecture: Architecture, context_length: int, source: Document
) -> dict[str, Any]:
    """`source` is the `config.json` that the model came with, if any. What is still true of it is kept."""
    document = _trunk_document(dataclasses.replace(shape, mtp_depth=0), architecture, context_length, source)
    if (mtp := architecture.mtp) is None:
        return document
    aliases = (alias for alias, name in architecture.aliases.items() if name == mtp.count)
    return document | dict.fromkeys((mtp.count, *aliases), shape.mtp_depth)


def _trunk_document(
    shape: DecoderShape, architecture: Architecture, context_length: int, source: Document
) -> dict[str, Any]:
    was = None
    with contextlib.suppress(InputError):
        was = _read(source), _identify(source)[1]
    unchanged = was is not None and (getattr(was[0], "spec", None), was[1]) == (shape.spec, architecture)
    # transformers warns of a context that is no longer than before the scaling.
    if not unchanged and shape.rope_scaling in ("llama3", "yarn") and context_length <= shape.rope_original_length:
        context_length = max(shape.rope_original_length + 1, int(shape.rope_original_length * shape.rope_factor))
    # Some classes default to a padding token, which may lie beyond this vocabulary.
    ours = _fields(shape, architecture) | {"max_position_embeddings": context_length, "pad_token_id": None}
    if was is None:
        return ours

    kept = {name: value for name, value in source.items() if name not in _OF_THE_STORAGE}
    if unchanged:
        document = ours | {name: value for name, value in kept.items() if value is not None or name not in ours}
        if _describes(document := document | {"max_position_embeddings": context_length}, shape):
            return document
    assert isinstance(was[0], DecoderShape)
    outdated = {*_fields(was[0], was[1]), *ours, *_OF_THE_ROPE}
    for name in kept:
        if name not in outdated and _describes(document := ours | {name: kept[name]}, shape):
            ours = document
    return ours


def _describes(document: Document, shape: DecoderShape) -> bool:
    with contextlib.suppress(InputError):
        return getattr(_read(document), "spec", None) == shape.spec
    return False
