"""Finds the tokens that mark a prefix, a suffix and a middle for fill-in-the-middle."""

from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.errors import InputError, shown
from torchtitan.tokenizer.base import Tokenizer

USUAL_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Each has the names before the prefix, the suffix and the middle, and perhaps one that follows the middle.
_KNOWN = (
    USUAL_MARKERS,  # Qwen, CodeGemma, OLMo 2
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    tuple(f"<{_BAR}fim▁{word}{_BAR}>" for word in ("begin", "hole", "end")),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5
)


class Marker(NamedTuple):
    name: str
    id: int


def find_markers(tokenizer: Tokenizer, names: Sequence[str] | None, rows: int) -> list[Marker]:
    """Returns the markers for an embedding of that many rows. `names` is the value of `data.fim_markers`."""
    vocabulary = tokenizer.vocabulary()
    if names is not None:
        _check_chosen(tokenizer, names)
    elif not (names := next((known for known in _KNOWN if vocabulary.keys() >= set(known)), None)):
        spare = [name for name in tokenizer.special_ids if "reserved" in name or "unused" in name][-3:]
        example = f", such as {','.join(spare)}" if len(spare) == 3 else ""
        raise InputError(
            f"The tokenizer has no markers for fill-in-the-middle, such as {', '.join(USUAL_MARKERS)}, so "
            f"data.fim_rate cannot apply. Make one that has them with `torchtitan tokenizer train --fim`, or give "
            f"data.fim_markers three special tokens that are not in use{example}."
        )
    markers = [Marker(name, vocabulary[name]) for name in names]
    if (last := max(markers, key=lambda marker: marker.id)).id >= rows:
        raise InputError(
            f"The marker {shown(last.name)} for fill-in-the-middle has the id {last.id:,}, past the {rows:,} rows of "
            "the model's embedding. Raise model.vocab_size."
        )
    return markers


def _check_chosen(tokenizer: Tokenizer, names: Sequence[str]) -> None:
    if len(names) not in (3, 4) or len(set(names)) < len(names):
        raise InputError(
            "data.fim_markers should name three different tokens, for the prefix, the suffix and the middle, and "
            "perhaps a fourth that ends the middle."
        )
    added, in_template = tokenizer.added_ids, tokenizer.template_tokens
    for name in names:
        if name not in added or len(name.lstrip("▁")) < 2:
            raise InputError(f"data.fim_markers has {shown(name)}, which is not a special token of the tokenizer.")
        if added[name] in tokenizer.framing_ids or name in in_template:
            raise InputError(
                f"data.fim_markers has {shown(name)}, which already frames a document or a turn. Name a token that is "
                "not in use."
            )
