"""The tokenizer that another program's token file says it was made by."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from torchtitan.errors import InputError
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.settings import HF


@dataclass(frozen=True)
class DeclaredTokenizer:
    name: str  # as the file gives it
    known_token: tuple[str, int] | None = None  # of a well-known tokenizer: a special token, and its id
    narrow_ids: bool = False  # the file says that the tokenizer's ids fit 16 bits

    def matches(self, tokenizer: Tokenizer) -> bool | None:
        """Whether that tokenizer gives the file's ids the same meaning, or None if nothing here can tell."""
        if self.known_token:
            name, token = self.known_token
            return tokenizer.special_ids.get(name) == token or token in tokenizer.framing_ids
        if named := _at_hand(self.name):
            return _has_the_tokens_of(named, tokenizer)
        if self.narrow_ids and tokenizer.vocab_size - len(tokenizer.special_ids) > 2**16:
            return False
        return None


GPT2, LLAMA3 = (
    DeclaredTokenizer("GPT-2", ("<|endoftext|>", 50256)),
    DeclaredTokenizer("Llama 3", ("<|begin_of_text|>", 128000)),
)
_WELL_KNOWN = {
    r"(openai-community/)?gpt2(-medium|-large|-xl)?": GPT2,
    r"meta-llama/(Meta-)?Llama-3(\.[123])?-\d+B(-Instruct)?": LLAMA3,
}


def declared_tokenizer(name: str, narrow_ids: bool) -> DeclaredTokenizer | None:
    """Returns the tokenizer that the hub id or the path in datatrove's metadata names, if it names one."""
    if not name or name.startswith("Unknown Tokenizer"):
        return None
    known = (declared for pattern, declared in _WELL_KNOWN.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    return next(known, DeclaredTokenizer(name, narrow_ids=narrow_ids))


def _at_hand(name: str) -> Tokenizer | None:
    """Loads it from a disk or from the hub's cache, if it is there. A name in a data file starts no download."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = name if os.path.exists(name) else try_to_load_from_cache(name, HF)
        return load_tokenizer(Path(path)) if isinstance(path, str) else None
    except (InputError, ValueError):  # it is no tokenizer that we read, or no hub id
        return None


def _has_the_tokens_of(named: Tokenizer, tokenizer: Tokenizer) -> bool:
    """Compares the ordinary tokens, since a model that was tuned for chat may have renamed or added special ones."""
    ours, special = tokenizer.vocabulary(), set(tokenizer.special_ids.values())
    ordinary = ((name, token) for name, token in named.vocabulary().items() if name not in named.special_ids)
    return all(ours.get(name) == token for name, token in ordinary) and named.framing_ids <= special
