"""What a source model says of itself besides its weights. Checkpoints carry it on, and an export writes it again.

`State.hints` may hold `stop_ids`, `context_length`, the source's `config` and `generation`, and `tokenizer_unknown`.
"""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.interop.hf_config import CONFIG, GENERATION, balancing_in, read_json, text_config
from torchtitan.checkpoint.state import State
from torchtitan.errors import InputError
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import templates_in
from torchtitan.tokenizer.export import stop_ids
from torchtitan.tokenizer.loading import is_packaged, tokenizer_from
from torchtitan.tokenizer.rule import without_rule
from torchtitan.tokenizer.token_names import TokenNames

Hints = Mapping[str, Any]

_ABOUT_THE_FILE = ("transformers_version", "_from_model_config", "_name_or_path", "_commit_hash")
# Older models have these in `config.json`, which `transformers` no longer consults once there is the other file.
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "min_length", "max_length", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)
_BALANCING = ("aux_loss_weight", "aux_loss_scope")
_WITH_IDS = ("_token_id", "_token_ids", "suppress_tokens")  # the ends of names
_WITH_SEQUENCES = ("bad_words_ids", "force_words_ids", "forced_decoder_ids", "sequence_bias")


def read_hints(folder: Path) -> dict[str, Any]:
    config = text_config(read_json(folder / CONFIG))
    if (folder / GENERATION).is_file():
        generation = read_json(folder / GENERATION)
    else:
        generation = {key: config[key] for key in (*_SAMPLING, "pad_token_id") if config.get(key) is not None}
    stops = [*_ids(generation.get("eos_token_id")), *_ids(config.get("eos_token_id"))]
    hints: dict[str, Any] = {"stop_ids": list(dict.fromkeys(stops))}
    if type(length := config.get("max_position_embeddings")) is int:
        hints["context_length"] = length
    for name, document in (("config", config), ("generation", generation)):
        hints[name] = {key: value for key, value in document.items() if key not in _ABOUT_THE_FILE}
    return hints


def hints_for(state: State, tokenizer: Tokenizer | None, goes_on: bool = False) -> Hints:
    """Adapts the checkpoint's hints to this tokenizer. `goes_on` says that the checkpoint's own run resumes."""
    hints = dict(state.hints)
    if (length := state.trained_length) and state.progress and (hints or not goes_on):
        hints["context_length"] = max(length, hints.get("context_length", 0))
    if "stop_ids" not in hints or tokenizer is None:
        return hints
    # A source may have no tokenizer, and a run on token files then stores the packaged one. The ids are not its.
    if hints.pop("tokenizer_unknown", False) or not state.tokenizer:
        return hints | ({"tokenizer_unknown": True} if is_packaged(tokenizer) else {})
    if without_rule(tokenizer.files) == without_rule(state.tokenizer):
        return hints
    scaling = state.sizes.get("rope_scaling")
    before, tokenizer = tokenizer_from(state.tokenizer).for_rope(scaling), tokenizer.for_rope(scaling)
    if before.special_ids == tokenizer.special_ids and before.gives_same_ids(tokenizer):
        return hints

    old, new = TokenNames(before), TokenNames(tokenizer)

    def translate(value: Any) -> list[int]:
        return [token for each in _ids(value) if (token := old.counterpart(each, new)) is not None]

    documents = {name: _translated(hints[name], translate) for name in ("config", "generation") if name in hints}
    return hints | documents | {"stop_ids": translate(hints["stop_ids"])}


def inherited_balancing(state: State, goes_on: bool) -> dict[str, Any]:
    """Returns, by dotted key, the balancing that a pretrained mixture brings to a job which sets none.

    A run that `goes_on` keeps what it has recorded, even if that is the family's default.
    """
    if not state.hints.get("config"):
        return {}
    if goes_on:
        return {f"model.moe.{name}": state.settings.get(f"model.moe.{name}") for name in _BALANCING}
    with contextlib.suppress(InputError):  # it was read once, but may have needed a plugin that is now gone
        return {f"model.moe.{name}": value for name, value in balancing_in(state.hints["config"]).items()}
    return {}


def _translated(document: Hints, translate: Callable[[Any], list[int]]) -> dict[str, Any]:
    """Each id becomes that of the same text, or is left out. BOS and EOS are left to the new tokenizer."""
    kept = {}
    for key, value in document.items():
        if key in ("bos_token_id", "eos_token_id", *_WITH_SEQUENCES):
            continue
        if not key.endswith(_WITH_IDS):
            kept[key] = value
        elif ids := translate(value):
            kept[key] = ids if isinstance(value, list) else ids[0]
    return kept


def with_ends_of_turns(hints: Hints, tokenizer: Tokenizer | None) -> Hints:
    """Adds the ends of turns to the stop ids, for a model that learns or uses its tokenizer's chat template."""
    if tokenizer is None or not templates_in(tokenizer.files):
        return hints
    return {**hints, "stop_ids": list(dict.fromkeys([*hints.get("stop_ids", ()), *ChatEncoder(tokenizer).stop_ids]))}


def all_stop_ids(hints: Hints, tokenizer: Tokenizer | None) -> list[int]:
    """Returns the source's stop ids and the tokenizer's, since training ends each document with its EOS."""
    return list(dict.fromkeys([*hints.get("stop_ids", ()), *(stop_ids(tokenizer) if tokenizer else ())]))


def token_fields(hints: Hints, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the ids that `config.json` names."""
    stops = all_stop_ids(hints, tokenizer)
    ours = {"bos_token_id": tokenizer.bos_id if tokenizer else None, "eos_token_id": _one_or_list(stops)}
    said = hints.get("config", {})
    return ours | {key: said[key] for key in (*ours, "pad_token_id") if said.get(key) is not None}


def generation_document(hints: Hints, tokenizer: Tokenizer | None, padding: range) -> dict[str, Any]:
    """`padding` are the rows beyond the tokenizer, which must never be sampled."""
    said, stops = hints.get("generation", {}), all_stop_ids(hints, tokenizer)
    document = {"bos_token_id": token_fields(hints, tokenizer)["bos_token_id"], "eos_token_id": None}
    document |= {key: value for key, value in said.items() if value is not None}
    if _ids(document["eos_token_id"]) != stops:
        document["eos_token_id"] = _one_or_list(stops)
    if padding:
        document["suppress_tokens"] = list(dict.fromkeys([*_ids(said.get("suppress_tokens")), *padding]))
    return document


def _ids(value: Any) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int]


def _one_or_list(ids: list[int]) -> int | list[int] | None:
    return ids[0] if len(ids) == 1 else ids or None
