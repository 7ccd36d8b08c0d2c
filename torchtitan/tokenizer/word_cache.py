"""Encodes as a byte-level BPE of the `tokenizers` library does, but remembers the ids of each word.

The library spends most of its time on splitting a text and tracking its offsets. Here Python splits what is ASCII,
on which all regex engines agree, and the library encodes the rest. The offsets follow from the tokens' sizes.
"""

import array
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.tokenizer.byte_level import SPLIT_PATTERN, spelled

_MOST_WORDS, _LONGEST_WORD = 2**17, 32  # about 20 MB
_MOST_THREADS = 2  # on more, the library is faster, since it releases the interpreter's lock
_BYTE_LETTERS = frozenset(spelled(bytes(range(256))))
_END_OF_WORD = re.compile(r"(?<=\S)(?= )")  # each pattern below splits here, whatever the rest of the text is

_GPT2 = r" ?[A-Za-z]+|'s|'t|'re|'ve|'m|'ll|'d| ?[0-9]+| ?[^\sA-Za-z0-9]+|\s+(?!\S)|\s+"
_GPT2_AFTER_DIGITS = r" ?[A-Za-z]+|'s|'t|'re|'ve|'m|'ll|'d|[0-9]| ?[^\sA-Za-z0-9]+|\s+(?![^\s0-9])|\s+"
_LLAMA3 = (
    r" ?[A-Za-z]+|(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\nA-Za-z0-9][A-Za-z]+|[0-9]{1,3}| ?[^\sA-Za-z0-9]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_SPLIT = SPLIT_PATTERN.replace("{1,3}", "")
_QWEN35_SPLIT = _QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
# By the steps of a pre-tokenizer, as `_step` names them: the pattern that splits ASCII into the same words.
ASCII_PATTERNS = {
    ("bytes and words",): _GPT2,
    ("single digits", "bytes and words"): _GPT2_AFTER_DIGITS,
    (SPLIT_PATTERN, "bytes"): _LLAMA3,
    (_QWEN2_SPLIT, "bytes"): _LLAMA3.replace("{1,3}", ""),
    (_QWEN35_SPLIT, "bytes"): _LLAMA3.replace("{1,3}", ""),
}


class SizedTokens(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # of each token, in bytes of the text's UTF-8


class _WordIds(dict[str, bytes]):
    """The ids of a word, of an added token or of a text outside ASCII, packed as uint32."""

    def __init__(self, library: Any, added: Iterable[str]) -> None:
        self._library, self._tokenize, self._added = library, library.model.tokenize, set(added)

    def __missing__(self, word: str) -> bytes:
        if word.isascii() and word not in self._added:
            packed = _packed([token.id for token in self._tokenize(spelled(word.encode()))])
        else:
            packed = self.by_library(word)
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = packed
        return packed

    def by_library(self, text: str) -> bytes:
        return _packed(self._library.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class WordCache:
    """Any thread may use it."""

    def __init__(self, library: Any, ascii_pattern: str) -> None:
        added = library.get_added_tokens_decoder()
        plain = [token.content for token in added.values() if _is_plain(token)]
        others = [token.content for token in added.values() if not _is_plain(token)]
        others += [unicodedata.normalize("NFC", name) for name in others]  # as the library may look for them
        self._plain_added = re.compile(f"({longest_of(plain).pattern})")
        self._other_added = longest_of(others) if others else None
        self._ascii_words = re.compile(ascii_pattern, re.ASCII).findall
        self._word_ids, self._normalizes = _WordIds(library, plain), library.normalizer is not None
        vocabulary = library.get_vocab(with_added_tokens=False)
        self._sizes = np.zeros(max(itertools.chain(vocabulary.values(), added), default=0) + 1, np.int32)
        self._sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        self._sizes[list(added)] = [len(token.content.encode()) for token in added.values()]

    def encode(self, text: str, threads: int = 1) -> SizedTokens | None:
        """Returns None if the tokens may not spell the text byte for byte, so that only the library knows offsets.

        `threads` says how many call this at once.
        """
        if self._normalizes and not unicodedata.is_normalized("NFC", text):
            return None
        if self._other_added and self._other_added.search(text):
            return None
        packed = self._word_ids.by_library(text) if threads > _MOST_THREADS else self._by_words(text)
        ids = np.frombuffer(packed, np.uint32)
        ends = self._sizes.take(ids).cumsum()
        return SizedTokens(ids, ends) if len(ids) and ends[-1] == len(text.encode()) else None

    def _by_words(self, text: str) -> bytes:
        first, *rest = self._plain_added.split(text)
        words = self._words(first)
        for name, after in zip(rest[::2], rest[1::2], strict=True):
            words.append(name)
            words += self._words(after)
        return b"".join(map(self._word_ids.__getitem__, words))

    def _words(self, text: str) -> list[str]:
        if text.isascii():
            return self._ascii_words(text)
        words: list[str] = []
        for is_ascii, run in itertools.groupby(_END_OF_WORD.split(text), str.isascii):
            part = "".join(run)
            words += self._ascii_words(part) if is_ascii else [part]
        return words


def word_cache_for(library: Any) -> WordCache | None:
    """Returns None unless that `tokenizers.Tokenizer` is a byte-level BPE that splits its text in a known way."""
    model, normalizer = library.model, library.normalizer
    if type(model).__name__ != "BPE" or (normalizer is not None and type(normalizer).__name__ != "NFC"):
        return None
    if model.unk_token or model.byte_fallback or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    # Such an added token may share its id with an ordinary one of another size.
    names = (token.content for token in library.get_added_tokens_decoder().values())
    if library.pre_tokenizer is None or any(not name.isascii() and _BYTE_LETTERS.issuperset(name) for name in names):
        return None
    settings = json.loads(library.pre_tokenizer.__getstate__())
    pattern = ASCII_PATTERNS.get(tuple(map(_step, settings.get("pretokenizers", [settings]))))
    return WordCache(library, pattern) if pattern else None


def _step(settings: dict[str, Any]) -> str:
    match settings:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "bytes and words" if splits else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"


def _packed(ids: list[int]) -> bytes:
    return array.array("I", ids).tobytes()


def _is_plain(token: Any) -> bool:
    """Whether the library finds that added token wherever a text spells it, and it ends with no white space."""
    return not (token.normalized or token.lstrip or token.rstrip or token.single_word or token.content[-1:].isspace())


def longest_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
