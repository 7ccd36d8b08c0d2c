"""Llama 3's tiktoken format, and Hugging Face's `tokenizer.json`."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from torchtitan.errors import InputError, either
from torchtitan.faults import reading
from torchtitan.text_files import read_small_text, user_path

DEFAULT_PATH = Path(__file__).parents[1] / "data" / "assets" / "tokenizer.model"
MAX_FILE_BYTES = 2**27
TIKTOKEN, HF, HF_CONFIG = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"
HF_SPECIAL = "special_tokens_map.json"

# Llama 3 splits text as GPT-4's cl100k_base does.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# Llama 3 splits longer texts, and longer runs with or without spaces, which would overflow its regex engine.
MAX_PIECE, MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN + 1},}}|(?<!\s)\s{{{MAX_RUN + 1},}}")
_RUN = re.compile(r"\S++|\s++")


def special_tokens() -> list[str]:
    """The 256 special tokens that follow the ranks of a Llama 3 file."""
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    reserved = iter(range(256))
    return [f"<|{named.get(index) or f'reserved_special_token_{next(reserved)}'}|>" for index in range(256)]


class Tokenizer(ABC):
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    adds_bos: bool  # to a prompt; a document always gets the BOS and EOS that there are
    cuts_long_texts: bool  # at each `MAX_PIECE` characters, so that a reader may split there too

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = files  # by their usual names: all that is needed to make it again
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(files, sort_keys=True).encode())

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no BOS or EOS. The name of a special token in the text stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]


class Tiktoken(Tokenizer):
    adds_bos = cuts_long_texts = True

    def __init__(self, text: str, path: Path) -> None:
        import tiktoken

        ranks = _read_ranks(text, path)
        lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
        super().__init__({TIKTOKEN: "".join(lines)})
        self.special_ids = {name: len(ranks) + index for index, name in enumerate(special_tokens())}
        self.vocab_size = len(ranks) + len(self.special_ids)
        self.bos_id, self.eos_id = self.special_ids["<|begin_of_text|>"], self.special_ids["<|end_of_text|>"]
        self._encoding = tiktoken.Encoding(
            "llama3", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=self.special_ids
        )

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encoded: list[list[int]] = [[] for _ in texts]
        for ids, text in zip(encoded, texts, strict=True):
            for piece in _pieces(text):
                ids += self._encoding.encode_ordinary(piece)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(list(ids))


class HuggingFace(Tokenizer):
    cuts_long_texts = False

    def __init__(self, text: str, path: Path) -> None:
        import tokenizers

        files = {HF: text}
        for name in (HF_SPECIAL, HF_CONFIG):
            if (beside := path.with_name(name)).is_file():
                files[name] = read_small_text(beside, "the tokenizer's configuration", MAX_FILE_BYTES)
        super().__init__(files)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._configure(json.loads(files.get(HF_SPECIAL, "{}")) | json.loads(files.get(HF_CONFIG, "{}")))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"model.tokenizer_path: cannot read {path} or its configuration: {error}") from None
        self._tokenizer.encode_special_tokens = True
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=0) + 1

    def _configure(self, settings: dict[str, Any]) -> None:
        """Where the configuration names no BOS or EOS, they are what the tokenizer itself puts around a text."""
        framed = self._tokenizer.encode("a")
        added = [
            token if is_special else None
            for token, is_special in zip(framed.ids, framed.special_tokens_mask, strict=True)
        ]
        before, after = (added[0], added[-1]) if len(added) > 1 else (None, None)
        self.bos_id = self._id(settings["bos_token"]) if settings.get("bos_token") else before
        self.eos_id = self._id(settings["eos_token"]) if settings.get("eos_token") else after
        self.adds_bos = self.bos_id is not None and (before == self.bos_id or bool(settings.get("add_bos_token")))

    def _id(self, token: str | dict[str, str]) -> int | None:
        """One that the vocabulary lacks is added at its end, as `transformers` and PyTorch's torchtitan do."""
        name = token if isinstance(token, str) else token["content"]
        self._tokenizer.add_special_tokens([name])
        return self._tokenizer.token_to_id(name)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [item.ids for item in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)


def load_tokenizer(location: str | Path | None = None) -> Tokenizer:
    path = user_path(location) if location else DEFAULT_PATH
    with reading(path):
        return _load(path)


def _load(path: Path) -> Tokenizer:
    if path.is_dir():
        names = (HF, TIKTOKEN, f"original/{TIKTOKEN}")
        found = next((path / name for name in names if (path / name).is_file()), None)
        if found is None:
            raise InputError(f"model.tokenizer_path: the folder {path} has no {either(names)}.")
        path = found
    try:
        text = read_small_text(path, "model.tokenizer_path", MAX_FILE_BYTES)
    except InputError as error:
        fix = "It should be a tiktoken file or a tokenizer.json; not SentencePiece."
        raise InputError(
            f"{error} {fix}" + " scripts/download_tokenizer.py fetches one." * (not path.exists())
        ) from None
    return HuggingFace(text, path) if text.lstrip().startswith("{") else Tiktoken(text, path)


def _read_ranks(text: str, path: Path) -> dict[bytes, int]:
    """Not through `tiktoken.load`, which caches by path and would miss a changed file."""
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
