"""Notices a tokenizer that loses text, and counts the bytes that it loses."""

import unicodedata
import weakref
from collections.abc import Sequence

from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.tiktoken_file import Tiktoken
from torchtitan.tokenizer.token_names import TokenNames

_TRIALS = {
    "white space": "a b  c\td\ne\r\nf\n\n    g",
    "capital letters": "aBCDEFGHIJKLMNOPQRSTUVWXYZ",
    "some of ASCII": "abcdefghijklmnopqrstuvwxyz0123456789!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~z",
    "some characters outside ASCII": "aéÜñßøłΩжאبकไ日本語한²…“€√🙂𓀀\N{NO-BREAK SPACE}\N{ZERO WIDTH JOINER}z",
}
_sizes = weakref.WeakKeyDictionary[Tokenizer, list[int] | None]()


def what_is_lost(tokenizer: Tokenizer) -> list[str]:
    """Returns the kinds of text that do not come back from their tokens."""
    # Its file has all 256 bytes. A trial on this thread would also slow the threads that use its regex later.
    if isinstance(tokenizer, Tiktoken):
        return []

    def comes_back(text: str) -> bool:
        try:
            back = tokenizer.decode(tokenizer.encode(text))
        except Exception:  # the library raises nothing narrower where a vocabulary has no unknown token
            return False
        return unicodedata.normalize("NFC", back).removeprefix(" ") == text

    return [kind for kind, text in _TRIALS.items() if not comes_back(text)]


def loses_text(tokenizer: Tokenizer) -> bool:
    return _token_sizes(tokenizer) is not None


def lost_bytes(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """Returns how many of that text's bytes its tokens do not stand for, as when one is the unknown token."""
    sizes = _token_sizes(tokenizer)
    return 0 if sizes is None else max(0, len(text.encode()) - sum(map(sizes.__getitem__, ids)))


def describe_loss(lost: int, size: int, conversations: bool) -> str:
    whose = "answers'" if conversations else "text's"
    return f"The tokenizer has lost {lost:,} of the {whose} {size:,} bytes ({lost / size:.2%})."


def _token_sizes(tokenizer: Tokenizer) -> list[int] | None:
    """Returns each token's bytes, or None for a tokenizer that keeps all text and so needs no count."""
    if tokenizer not in _sizes:
        sizes = TokenNames(tokenizer).sizes_in_bytes() if what_is_lost(tokenizer) else None
        for name, token in tokenizer.spelled.items():
            if sizes and token != tokenizer.unknown_id:
                sizes[token] = len(name.encode())
        _sizes[tokenizer] = sizes
    return _sizes[tokenizer]
