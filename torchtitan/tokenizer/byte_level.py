"""Llama 3's byte-level BPE in the terms of a `tokenizer.json`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tokenizers

# Llama 3 splits text as GPT-4's cl100k_base does.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ],
}


def _letters() -> list[str]:
    """A visible Latin-1 byte is its own letter, and the rest count on from 256."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256)]


_LETTERS = _letters()


def spelled(token: bytes) -> str:
    """Returns the token as a byte-level vocabulary writes it: `b" the"` is `Ġthe`."""
    return token.decode("latin-1").translate(_LETTERS)


def merges_of(ranks: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """tiktoken joins the two neighbours that make the token of the lowest rank, so every such pair is a merge."""
    for token in sorted(ranks, key=ranks.__getitem__):
        for split in range(1, len(token)):
            if token[:split] in ranks and token[split:] in ranks:
                yield token[:split], token[split:]


def byte_level_tokenizer(model: Any) -> "tokenizers.Tokenizer":
    import tokenizers
    from tokenizers import decoders, pre_tokenizers

    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def start_with(tokenizer: "tokenizers.Tokenizer", bos: str) -> None:
    """Makes the tokenizer put that token before each text."""
    from tokenizers import processors

    # The template's own syntax cannot name a token that has a space or a colon.
    special = {"id": "bos", "ids": [tokenizer.token_to_id(bos)], "tokens": [bos]}
    tokenizer.post_processor = processors.TemplateProcessing(
        single="bos $A", pair="bos $A bos:1 $B:1", special_tokens=[special]
    )
