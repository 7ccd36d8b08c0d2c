"""A Hugging Face `config.json`, as `transformers` 4 and 5 spell it, to and from our sizes. No torch here."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from torchtitan.checkpoint.folders import reported_as
from torchtitan.config.schema import Model
from torchtitan.errors import InputError, shown
from torchtitan.models.flavors import LLAMAS, resolve_shape
from torchtitan.models.shape import ModelShape
from torchtitan.text_files import read_small_text

CONFIG, GENERATION = "config.json", "generation_config.json"
MAX_JSON_BYTES = 2**24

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
_SCALING = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}
# What a Llama's file may change and ours cannot, with the values that change nothing.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "quantization_config": (),
}


def read_json(path: Path) -> dict[str, Any]:
    with reported_as(InputError, f"Cannot read {path}"):
        text = read_small_text(path, "the file", MAX_JSON_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return document


def read_sizes(path: Path) -> dict[str, Any]:
    """By the names of `[model]`. Refuses what we do not implement."""
    document = {name: value for name, value in read_json(path).items() if value is not None}
    rope = document.get("rope_scaling") or document.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"{path}: the RoPE settings, {shown(rope)}, should be a JSON object.")
    _check_architecture(document | rope, path)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise InputError(f"{path}: the RoPE type {shown(kind)} is not implemented. Only default and llama3 are.")

    names = _SIZES | (_SCALING if kind == "llama3" else {})
    document |= rope
    if missing := [theirs for theirs in names.values() if theirs not in document]:
        raise InputError(f"{path} lacks {', '.join(missing)}.")
    names |= _OPTIONAL | {"rope_theta": "rope_theta"}
    defaults = {"norm_eps": 1e-6, "rope_theta": 10_000.0, "rope_scaling": "llama3" if kind == "llama3" else "none"}
    return checked_sizes(
        defaults | {ours: document[key] for ours, key in names.items() if key in document}, names, path
    )


def checked_sizes(sizes: Mapping[str, Any], names: Mapping[str, str], path: Path) -> dict[str, Any]:
    """With those filled in that follow from the others. `names` are the file's, for messages."""
    try:
        shape = resolve_shape(Model.model_validate(sizes))
    except ValidationError as error:
        first = error.errors()[0]
        name, reason = str(first["loc"][0]), first["msg"].removeprefix("Input ")
        raise InputError(f"{path}: {names.get(name, name)} = {shown(first['input'])} {reason}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return {name: size for name, size in vars(shape).items() if name != "family"}


def _check_architecture(document: Mapping[str, Any], path: Path) -> None:
    classes = str(document.get("architectures") or ["LlamaForCausalLM"])
    if document.get("model_type") != "llama" or classes.lower() != "['llamaforcausallm']":
        found = ", ".join(f"{key} = {shown(document.get(key))}" for key in ("model_type", "architectures"))
        raise InputError(f"{path}: this architecture is not implemented ({found}). Only LlamaForCausalLM is.")
    if "AutoModel" in str(document.get("auto_map")):
        raise InputError(f"{path}: auto_map says that the model has code of its own, and an import runs none.")
    for name, allowed in _FIXED.items():
        if name in document and document[name] not in allowed:
            raise InputError(f"{path}: a Llama with {name} = {shown(document[name])} is not implemented.")


def read_hints(folder: Path) -> dict[str, Any]:
    """See `State.hints`."""
    documents = [read_json(folder / name) for name in (CONFIG, GENERATION) if (folder / name).is_file()]
    stops = [document.get("eos_token_id") for document in documents]
    ids = [token for stop in stops for token in (stop if isinstance(stop, list) else [stop]) if type(token) is int]
    length = documents[0].get("max_position_embeddings")
    return {"stop_ids": list(dict.fromkeys(ids)), **({"context_length": length} if type(length) is int else {})}


def check_exportable(shape: ModelShape) -> None:
    if shape.family not in LLAMAS:
        raise InputError(f"Only a Llama can be written for Hugging Face, and model.name is {shown(shape.family)}.")
    if shape.norm_type != "rmsnorm":
        raise InputError(f"Hugging Face's Llama has only RMSNorm, and model.norm_type is {shown(shape.norm_type)}.")
    if shape.dim % shape.n_heads:
        raise InputError(
            f"transformers refuses a Llama whose {shape.n_heads} heads do not divide its width of {shape.dim}, so this "
            "one cannot be written for Hugging Face."
        )


def to_document(shape: ModelShape, dtype: str, context_length: int) -> dict[str, Any]:
    """In both spellings, since each version of `transformers` would silently take a default for the other's."""
    scaling = None
    if shape.rope_scaling == "llama3":
        scaling = {"rope_type": "llama3", **{theirs: getattr(shape, ours) for ours, theirs in _SCALING.items()}}
        if context_length <= shape.rope_original_length:  # transformers warns of that
            context_length = max(shape.rope_original_length + 1, int(shape.rope_original_length * shape.rope_factor))
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(shape, ours) for ours, theirs in (_SIZES | _OPTIONAL).items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": context_length,
        "rope_theta": shape.rope_theta,
        **({"rope_scaling": scaling} if scaling else {}),
        "rope_parameters": {"rope_type": "default", **(scaling or {}), "rope_theta": shape.rope_theta},
        "dtype": dtype,
        "torch_dtype": dtype,
    }
