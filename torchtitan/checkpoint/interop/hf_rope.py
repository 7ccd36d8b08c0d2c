"""The RoPE settings of a `config.json`, as `transformers` 4 and 5 spell them, to and from our options."""

import math
from typing import Any

from torchtitan.errors import InputError, either, shown
from torchtitan.models.architecture import FULL, SLIDING, Architecture, Document
from torchtitan.models.decoder_shape import DecoderShape

_FACTOR = {"rope_factor": "factor"}
_STRETCH = _FACTOR | {"rope_original_length": "original_max_position_embeddings"}
_REQUIRED = {
    "default": {},
    "linear": _FACTOR,
    "llama3": _STRETCH | {"rope_low_freq_factor": "low_freq_factor", "rope_high_freq_factor": "high_freq_factor"},
    "yarn": _STRETCH,
}
_OF_YARN = {
    "rope_beta_fast": "beta_fast",
    "rope_beta_slow": "beta_slow",
    "rope_truncate": "truncate",
    "rope_attention_factor": "attention_factor",
}
THEIR_NAMES = (
    _REQUIRED["llama3"] | _OF_YARN | {"rope_local_theta": "rope_local_base_freq", "rope_mscale": "mscale_all_dim"}
)
_PARTIAL = "partial_rotary_factor"
THEIR_NAMES["rope_fraction"] = _PARTIAL


def read_rope(document: Document, architecture: Architecture) -> dict[str, Any]:
    """`document` has no nulls."""
    older, newer = _table(document, "rope_scaling"), _table(document, "rope_parameters")
    partial = architecture.has_partial_rope
    if not architecture.rope_by_layer_type:
        if FULL in newer or SLIDING in newer:
            raise InputError("rope_parameters for each type of layer are not implemented for this architecture.")
        return _read_one(older or newer or _table(architecture.defaults, "rope_parameters"), document, partial)
    if newer and not (FULL in newer or SLIDING in newer):
        raise InputError(
            f"rope_parameters should have an entry for {FULL} or {SLIDING}, to say which layers it is for."
        )
    full = _table(newer, FULL) | older
    local = _read_one({"rope_theta": document["rope_local_base_freq"], **_table(newer, SLIDING)}, document, partial)
    if local["rope_scaling"] != "none":
        raise InputError(f"rope_parameters scales the RoPE of {SLIDING} layers, which is not implemented.")
    if not full.get("truncate", True):
        raise InputError("truncate = false is not implemented for this architecture, where transformers ignores it.")
    return _read_one(full, document, partial) | {"rope_local_theta": local["rope_theta"]}


def _table(document: Document, name: str) -> dict[str, Any]:
    if not isinstance(table := document.get(name) or {}, dict):
        raise InputError(f"the RoPE settings, {shown(table)}, should be a JSON object.")
    return {key: value for key, value in table.items() if value is not None}


def _read_one(settings: Document, document: Document, partial: bool) -> dict[str, Any]:
    rope, kind = {**document, **settings}, settings.get("rope_type") or settings.get("type") or "default"
    if not isinstance(kind, str) or kind not in _REQUIRED:
        raise InputError(f"the RoPE type {shown(kind)} is not implemented. Use a model with {either(_REQUIRED)}.")
    for name, neutral in {"rope_interleaved": False, **({} if partial else {_PARTIAL: 1})}.items():
        if rope.get(name, neutral) != neutral:
            raise InputError(f"a model with {name} = {shown(rope[name])} is not implemented.")
    names = _REQUIRED[kind]
    if kind == "yarn":
        rope = _with_yarn_defaults(rope, document)
        names = names | {ours: theirs for ours, theirs in _OF_YARN.items() if theirs in rope}
    if missing := [theirs for theirs in names.values() if theirs not in rope]:
        raise InputError(f"it lacks {', '.join(missing)}.")
    basics = {"rope_scaling": kind.replace("default", "none"), "rope_theta": rope.get("rope_theta", 10_000.0)}
    basics["rope_fraction"] = rope.get(_PARTIAL, 1.0)
    basics["rope_mscale"] = settings.get("mscale_all_dim", 0)  # which only latent attention reads
    return basics | {ours: rope[theirs] for ours, theirs in names.items()}


def _with_yarn_defaults(rope: Document, document: Document) -> dict[str, Any]:
    """Gives the defaults of `transformers`, so that a family's own do not fill in what the file leaves out."""
    rope, key = {"truncate": True, **rope}, _STRETCH["rope_original_length"]
    longest = document.get("max_position_embeddings")
    if original := document.get(key) or rope.get(key) or longest:
        rope[key] = original
        if longest:
            rope.setdefault("factor", longest / original)
    if "factor" in rope and rope.get("mscale_all_dim"):
        # Without `mscale`, the rotary channels get YaRN's usual factor.
        mscales = (rope["mscale"], rope["mscale_all_dim"]) if rope.get("mscale") else (1, 0)
        above, below = (1 + 0.1 * mscale * math.log(rope["factor"]) for mscale in mscales)
        rope.setdefault("attention_factor", above / below)
    return rope


def write_rope(shape: DecoderShape, architecture: Architecture) -> dict[str, Any]:
    """Writes both spellings, since each version of `transformers` would silently ignore the other's."""
    kind = shape.rope_scaling.replace("none", "default")
    names = _REQUIRED[kind] | (_OF_YARN if kind == "yarn" else {})
    values = {theirs: getattr(shape, ours) for ours, theirs in names.items()}
    scaling = {"rope_type": kind, **{name: value for name, value in values.items() if value is not None}}
    if names and (mscale := getattr(shape, "rope_mscale", 0)):
        scaling |= {"mscale": mscale, "mscale_all_dim": mscale}
    basics = {
        "rope_theta": shape.rope_theta,
        **({_PARTIAL: shape.rope_fraction} if architecture.has_partial_rope else {}),
    }
    parameters = scaling | basics
    fields: dict[str, Any] = {**basics, **({"rope_scaling": scaling} if names else {})}
    if not architecture.rope_by_layer_type:
        return fields | {"rope_parameters": parameters}
    local = getattr(shape, "rope_local_theta", None) or shape.rope_theta
    by_type = {FULL: parameters, SLIDING: {"rope_type": "default", "rope_theta": local}}
    return fields | {"rope_local_base_freq": local, "rope_parameters": by_type}
