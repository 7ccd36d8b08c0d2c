"""Llama 3's tiktoken format."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torchtitan.errors import InputError
from torchtitan.tokenizer.base import Tokenizer, digest
from torchtitan.tokenizer.byte_level import PRE_TOKENIZER, SPLIT_PATTERN, merges_of, spelled
from torchtitan.tokenizer.settings import Settings

TIKTOKEN = "tokenizer.model"

# Llama 3 splits longer texts, and longer runs with or without spaces, which would overflow its regex engine.
MAX_PIECE, MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN + 1},}}|(?<!\s)\s{{{MAX_RUN + 1},}}")
_RUN = re.compile(r"\S++|\s++")
_NAME = re.compile(r"<\|[a-z0-9_]+\|>")  # as that of each special token is


def special_tokens(llama31: bool = False) -> list[str]:
    """Returns the 256 special tokens that follow the ranks of a Llama 3 file. Llama 3.1 gave names to three more."""
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    named |= {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"} if llama31 else {}
    reserved = iter(range(256))
    return [f"<|{named.get(index) or f'reserved_special_token_{next(reserved)}'}|>" for index in range(256)]


class Tiktoken(Tokenizer):
    adds_bos = cuts_long_texts = True

    def __init__(self, ranks: dict[bytes, int], llama31: bool = False) -> None:
        import tiktoken

        self._ranks, self._llama31 = ranks, llama31
        self.files = {TIKTOKEN: "".join(f"{base64.b64encode(token).decode()} {at}\n" for token, at in ranks.items())}
        self.fingerprint = digest(self.files)
        self.special_ids = {name: len(ranks) + index for index, name in enumerate(special_tokens(llama31))}
        self.vocab_size = len(ranks) + len(self.special_ids)
        self.bos_id, self.eos_id = self.special_ids["<|begin_of_text|>"], self.special_ids["<|end_of_text|>"]
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self.special_ids
        )

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode_with_names(text) if "|" in text else self._encode_ordinary(text) for text in texts]

    def _encode_with_names(self, text: str) -> list[int]:
        ids, start = list[int](), 0
        for name in _NAME.finditer(text):
            if name[0] in self.spelled:
                ids += self._encode_ordinary(text[start : name.start()])
                ids.append(self.spelled[name[0]])
                start = name.end()
        rest = self._encode_ordinary(text[start:])
        return ids + rest if ids else rest

    def _encode_ordinary(self, text: str) -> list[int]:
        if len(text) <= MAX_PIECE and not _may_have_long_run(text):  # nearly every text; its ids are not copied
            return self._encoding.encode_ordinary(text)
        ids = []
        for piece in _pieces(text):
            ids += self._encoding.encode_ordinary(piece)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(list(ids))

    def ranks(self) -> dict[str, int]:
        return {spelled(token): rank for token, rank in self._ranks.items()}

    def vocabulary(self) -> dict[str, int]:
        return self.ranks() | self.special_ids

    def for_rope(self, scaling: str | None) -> Tokenizer:
        """The file is the same for Llama 3 and 3.1. Only their RoPE tells them apart."""
        llama31 = scaling == "llama3"
        return self if llama31 == self._llama31 else Tiktoken(self._ranks, llama31).with_files(self.files)

    def _rules(self) -> Settings:
        ranks = self.ranks()
        model = {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": list(merges_of(ranks))}
        return {"normalizer": None, "pre_tokenizer": PRE_TOKENIZER, "model": model, "added_tokens": {}}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiktoken, (self._ranks, self._llama31), {"files": self.files}


def read_ranks(text: str, path: object) -> dict[bytes, int]:
    """Parses the file itself, since `tiktoken.load` caches by path and would miss a changed file."""
    ranks = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise InputError(f"{path}, line {number}: a tiktoken file has a base64 token and its rank.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{path}: a tiktoken file needs all 256 single bytes, and ranks that count from 0.")
    return ranks


def _pieces(text: str) -> Iterator[str]:
    for at in range(0, len(text), MAX_PIECE):
        piece, start = text[at : at + MAX_PIECE], 0
        for run in _LONG_RUN.finditer(piece) if _may_have_long_run(piece) else ():
            for split_point in range(run.start() + MAX_RUN, run.end(), MAX_RUN):
                yield piece[start:split_point]
                start = split_point
        yield piece[start:]


def _may_have_long_run(text: str) -> bool:
    """Such a run covers a whole block of half its length. Searching for it costs a quarter of the tokenising."""
    block = MAX_RUN // 2
    return len(text) > MAX_RUN and any(_RUN.fullmatch(text, at, at + block) for at in range(0, len(text), block))
