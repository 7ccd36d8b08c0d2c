"""Finds tokens by the text that they decode to, in any kind of tokenizer."""

import functools
import re

from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.byte_level import spelled
from torchtitan.tokenizer.generation import UNFINISHED

_BYTES = re.compile(r"(?:<0x[0-9A-Fa-f]{2}>)+")


class TokenNames:
    """Looks tokens up by text. Encoding would not do: it may add a space, or leave a special token as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.vocabulary()
        self._before = tokenizer.encode("a")
        self._skipped = len(tokenizer.decode(self._before))

    def text_of(self, token: int) -> str:
        """Returns the token's text inside a document. At the start of one, SentencePiece drops a leading space."""
        return self._tokenizer.decode([*self._before, token])[self._skipped :]

    def ids_of(self, name: str) -> list[int]:
        """Returns all tokens that read as `name`: SentencePiece has both `a` and the byte `<0x61>`.

        If none does, `name` may be a token's text at the start of a document, its spelling in the vocabulary, or the
        bytes of part of a character: as `<0xE7>`, or raw, as Python passes them on from a command line.
        """
        if name in self._tokenizer.special_ids:
            return [self._tokenizer.special_ids[name]]
        alone = self._tokenizer.decode
        return (
            self._by_text.get(name)
            or [token for token in self._by_text.get(f" {name}", ()) if alone([token]) == name]
            or [self._vocabulary[spelling] for spelling in _spellings(name) if spelling in self._vocabulary][:1]
        )

    def counterpart(self, token: int, other: "TokenNames") -> int | None:
        """Returns the token of the other tokenizer that stands for the same text."""
        if not 0 <= token < self._tokenizer.vocab_size or not (text := self.text_of(token)) or UNFINISHED in text:
            return None
        same = other._by_text.get(text, [])
        return token if token in same else max(same, default=None)  # bytes come before the tokens that repeat them

    def sizes_in_bytes(self) -> list[int]:
        """Returns the size of each id's text in UTF-8. A special token has none."""
        sizes, special = [0] * self._tokenizer.vocab_size, set(self._tokenizer.special_ids.values())
        for spelling, token in self._vocabulary.items():
            if token in special:
                continue
            if self._tokenizer.is_byte_fallback(token):
                sizes[token] = 1
            elif UNFINISHED in (text := self.text_of(token)) and UNFINISHED not in spelling:
                sizes[token] = len(spelling)  # part of a character, in a byte-level vocabulary
            else:
                sizes[token] = len(text.encode())
        return sizes

    @functools.cached_property
    def _by_text(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for token in sorted(set(self._vocabulary.values())):
            found.setdefault(self.text_of(token), []).append(token)
        return found


def _spellings(name: str) -> list[str]:
    """Returns the ways in which a vocabulary of either kind could write that name."""
    if _BYTES.fullmatch(name):
        data = bytes.fromhex(name.replace("<0x", "").replace(">", ""))
    elif name != name.encode(errors="replace").decode():
        data = name.encode(errors="surrogateescape")
    else:
        return [name]
    return ["".join(f"<0x{byte:02X}>" for byte in data), spelled(data)]
