"""Llama 3's tiktoken format, and Hugging Face's `tokenizer.json`."""

import base64
import copy
import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from torchtitan.errors import InputError, either, shown
from torchtitan.faults import reading
from torchtitan.runtime.log import logger
from torchtitan.text_files import read_small_text, user_path
from torchtitan.tokenizer.byte_level import PRE_TOKENIZER, SPLIT_PATTERN, merges_of, spelled
from torchtitan.tokenizer.settings import (
    CHAT_TEMPLATE,
    HF,
    HF_ADDED,
    HF_CONFIG,
    HF_SPECIAL,
    MAX_FILE_BYTES,
    NAMED_TEMPLATES,
    Settings,
    content_of,
    document_in,
    files_beside,
    listed_tokens,
    named_tokens,
    settings_of,
)

DEFAULT_PATH = Path(__file__).parents[1] / "data" / "assets" / "tokenizer.model"
TIKTOKEN = "tokenizer.model"
# Version 1 of the reader left out the tokens that only the configuration lists, and applied BPE dropout. This file
# names the version wherever that matters, so that a checkpoint's model keeps the ids that it was trained on.
READER = "tokenizer_reader.json"
_TEMPLATES = (CHAT_TEMPLATE, NAMED_TEMPLATES)

# Llama 3 splits longer texts, and longer runs with or without spaces, which would overflow its regex engine.
MAX_PIECE, MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN + 1},}}|(?<!\s)\s{{{MAX_RUN + 1},}}")
_RUN = re.compile(r"\S++|\s++")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def special_tokens(llama31: bool = False) -> list[str]:
    """The 256 special tokens that follow the ranks of a Llama 3 file. Llama 3.1 gave names to three more."""
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    named |= {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"} if llama31 else {}
    reserved = iter(range(256))
    return [f"<|{named.get(index) or f'reserved_special_token_{next(reserved)}'}|>" for index in range(256)]


class Tokenizer(ABC):
    files: Mapping[str, str]  # by their usual names: all that is needed to make it again
    fingerprint: str  # of the files that decide the ids. Token folders and checkpoints store it.
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    special_ids: dict[str, int]  # by name; encoding a text never gives these
    adds_bos: bool  # to a prompt; a document always gets the BOS and EOS that there are
    cuts_long_texts: bool  # at each `MAX_PIECE` characters, so that a reader may split there too

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no BOS or EOS. The name of a special token in the text stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Every token, as a `tokenizer.json` spells it."""

    @abstractmethod
    def _rules(self) -> Settings:
        """The parts of its `tokenizer.json` that turn a text into ids."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def is_byte_fallback(self, token: int) -> bool:
        """Whether it is a byte such as `<0xE7>`. A run of those is decoded as a whole, and is valid or not as one."""
        return False

    def is_packaged(self) -> bool:
        """Whether it is the small one that a job gets if it names none."""
        return self.fingerprint == load_tokenizer().fingerprint

    def for_rope(self, scaling: str | None) -> "Tokenizer":
        """The same ids, with the names that they have in a model whose `rope_scaling` this is."""
        return self

    def with_templates(self, files: Mapping[str, str]) -> "Tokenizer":
        """With the chat templates among those files in place of its own, if there are any. The ids stay the same."""
        if not (templates := {name: files[name] for name in _TEMPLATES if name in files}):
            return self
        other = copy.copy(self)
        other.files = {name: text for name, text in self.files.items() if name not in _TEMPLATES} | templates
        return other

    def __copy__(self) -> "Tokenizer":
        """`__reduce__` would read the files again."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """Equal for tokenizers that encode every text alike, whatever their format. Token folders store it."""
        rules = self._rules()
        model = {key: value for key, value in rules["model"].items() if value and key != "dropout"}
        if "merges" in model:
            model["merges"] = _in_standard_order(model["merges"])
        return _digest([_without_offsets(rules | {"model": None}), model])

    def gives_same_ids(self, other: "Tokenizer") -> bool:
        """To every document, with its BOS and EOS."""
        if (self.bos_id, self.eos_id) != (other.bos_id, other.eos_id):
            return False
        return self.fingerprint == other.fingerprint or self.vocabulary_digest == other.vocabulary_digest

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets that the names of special tokens are text."""
        return tokenizer_from, (dict(self.files),)


class Tiktoken(Tokenizer):
    adds_bos = cuts_long_texts = True

    def __init__(self, ranks: dict[bytes, int], llama31: bool = False) -> None:
        import tiktoken

        self._ranks, self._llama31 = ranks, llama31
        self.files = {TIKTOKEN: "".join(f"{base64.b64encode(token).decode()} {at}\n" for token, at in ranks.items())}
        self.fingerprint = _digest(self.files)
        self.special_ids = {name: len(ranks) + index for index, name in enumerate(special_tokens(llama31))}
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

    def ranks(self) -> dict[str, int]:
        return {spelled(token): rank for token, rank in self._ranks.items()}

    def vocabulary(self) -> dict[str, int]:
        return self.ranks() | self.special_ids

    def for_rope(self, scaling: str | None) -> Tokenizer:
        """The file is the same for Llama 3 and 3.1. Only their RoPE tells them apart."""
        llama31 = scaling == "llama3"
        return self if llama31 == self._llama31 else Tiktoken(self._ranks, llama31).with_templates(self.files)

    def _rules(self) -> Settings:
        ranks = self.ranks()
        model = {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": list(merges_of(ranks))}
        return {"normalizer": None, "pre_tokenizer": PRE_TOKENIZER, "model": model, "added_tokens": {}}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiktoken, (self._ranks, self._llama31), {"files": self.files}


class HuggingFace(Tokenizer):
    cuts_long_texts = False

    def __init__(self, files: Mapping[str, str], where: object, version: int) -> None:
        """`version` is the reader's, unless the files name one."""
        self.notes: list[str] = []
        try:
            version = document_in(files, READER).get("version", version)
            if version not in (1, 2):
                raise ValueError(f"its {READER} is from a newer version of torchtitan")
            ids_differ, size_differs = self._read(files, version)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"model.tokenizer_path: cannot read {where} or its configuration: {error}") from None
        self._tokenizer.encode_special_tokens = True
        self.vocab_size = max(self.vocabulary().values(), default=0) + 1
        self.special_ids = {token.content: index for index, token in self.added_tokens().items() if token.special}

        self.is_outdated = version == 1 and (ids_differ or size_differs)
        self.has_outdated_ids = version == 1 and ids_differ
        self.files = {**files, READER: json.dumps({"version": version})} if ids_differ or size_differs else files
        names = (HF, HF_CONFIG, HF_SPECIAL, *((HF_ADDED, READER) if ids_differ and version > 1 else ()))
        self.fingerprint = _digest({name: self.files[name] for name in names if name in self.files})

    def _read(self, files: Mapping[str, str], version: int) -> tuple[bool, bool]:
        """Whether the two versions of the reader give a document other ids, and whether the vocabulary differs."""
        settings, first = settings_of(files), document_in(files, HF_SPECIAL) | document_in(files, HF_CONFIG)
        self._open(files[HF])
        plain = self._outline()
        self._add_tokens(listed_tokens(files, settings), named_tokens(settings))
        if self._outline() == plain and _ends(settings) == _ends(first) and not self.had_dropout:
            self._find_ends(settings)  # the usual case, in which one reading of a large file is enough
            return False, False

        outlines = {}
        for each in (3 - version, version):
            self._open(files[HF])
            if each > 1:
                self._add_tokens(listed_tokens(files, settings), named_tokens(settings))
            self._find_ends(settings if each > 1 else first)
            outlines[each] = (self.bos_id, self.eos_id, self._plain_added_tokens()), self._outline()
        return self.had_dropout or outlines[1][0] != outlines[2][0], outlines[1][1] != outlines[2][1]

    def _open(self, text: str) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(text)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.notes = []
        self.had_dropout = bool(dropout := getattr(self._tokenizer.model, "dropout", None))
        if self.had_dropout:
            self._tokenizer.model.dropout = None
            self.notes.append(f"has BPE dropout of {dropout:.3g}, which is turned off: no seed could repeat it")

    def _add_tokens(self, listed: Mapping[int, Settings], named: Iterable[str]) -> None:
        """As in `transformers`, new tokens follow the vocabulary in order, whatever ids the files give them."""
        from tokenizers import AddedToken

        self._tokenizer.add_tokens([AddedToken(**token) for _, token in sorted(listed.items())])
        self._tokenizer.add_special_tokens([name for name in named if self._tokenizer.token_to_id(name) is None])
        for index, token in sorted(listed.items()):
            if (actual := self._tokenizer.token_to_id(token["content"])) != index:
                self.notes.append(
                    f"gives {shown(token['content'])} the id {actual}, and its configuration says {index}"
                )
                break

    def _find_ends(self, settings: Settings) -> None:
        """Where the configuration names no BOS or EOS, they are what the tokenizer itself puts around a text."""
        framed = self._tokenizer.encode("a")
        added = [
            token if is_special else None
            for token, is_special in zip(framed.ids, framed.special_tokens_mask, strict=True)
        ]
        before, after = (added[0], added[-1]) if len(added) > 1 else (None, None)
        bos, eos = _ends(settings)
        self.bos_id = self._special_id(bos) if bos else before
        self.eos_id = self._special_id(eos) if eos else after
        self.file_adds_bos = self.bos_id is not None and before == self.bos_id
        self.adds_bos = self.file_adds_bos or (self.bos_id is not None and bool(settings.get("add_bos_token")))

    def _special_id(self, name: str) -> int | None:
        # Adding it again would reset its flags, such as whether it takes the spaces beside it.
        if not any(token.special and token.content == name for token in self.added_tokens().values()):
            self._tokenizer.add_special_tokens([name])
        return self._tokenizer.token_to_id(name)

    def _outline(self) -> tuple[int, dict[int, Settings]]:
        return self._tokenizer.get_vocab_size(), self._plain_added_tokens()

    def _plain_added_tokens(self) -> dict[int, Settings]:
        """Those that a text can contain."""
        return {index: token.__getstate__() for index, token in self.added_tokens().items() if not token.special}

    def as_read(self) -> str:
        """A `tokenizer.json` with all that its configuration adds."""
        return self._tokenizer.to_str()

    def added_tokens(self) -> dict[int, Any]:
        return dict(sorted(self._tokenizer.get_added_tokens_decoder().items()))

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [item.ids for item in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def is_byte_fallback(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def _rules(self) -> Settings:
        """From the file, since the library's own serialisation changes with its version."""
        document = json.loads(self.files[HF])
        parts = {name: document.get(name) for name in ("normalizer", "pre_tokenizer", "model")}
        return parts | {"added_tokens": self._plain_added_tokens()}


_kept: dict[Path, Tokenizer] = {}


def load_tokenizer(location: str | Path | None = None) -> Tokenizer:
    path = user_path(location) if location else DEFAULT_PATH
    with reading(path):
        return _kept.get(path) or _load(path)


def keep_tokenizer(location: str | None) -> None:
    """This process and its forks will not read that one again, or the packaged one."""
    for each in {location, None}:
        _kept[user_path(each) if each else DEFAULT_PATH] = load_tokenizer(each)


def tokenizer_from(files: Mapping[str, str]) -> Tokenizer:
    """From `Tokenizer.files`, as a checkpoint of any age stores them."""
    if HF in files:
        return HuggingFace(files, f"the checkpoint's {HF}", version=1)
    return Tiktoken(_read_ranks(files.get(TIKTOKEN, ""), f"the checkpoint's {TIKTOKEN}")).with_templates(files)


def _load(path: Path) -> Tokenizer:
    if path.is_dir():
        path = _file_in(path)
    try:
        text = read_small_text(path, "model.tokenizer_path", MAX_FILE_BYTES)
    except InputError as error:
        fix = "It should be a tiktoken file or a tokenizer.json; not SentencePiece."
        raise InputError(
            f"{error} {fix}" + " scripts/download_tokenizer.py fetches one." * (not path.exists())
        ) from None
    if not text.lstrip().startswith("{"):
        return Tiktoken(_read_ranks(text, path)).with_templates(files_beside(path, _TEMPLATES))
    files = {HF: text} | files_beside(path)
    if (reader := path.with_name(READER)).is_file():
        files[READER] = read_small_text(reader, "the tokenizer's configuration", MAX_FILE_BYTES)
    tokenizer = HuggingFace(files, path, version=2)
    for note in tokenizer.notes:
        logger.warning(f"note: {path} {note}.")
    return tokenizer


def _file_in(folder: Path) -> Path:
    """Llama 3 is published in both formats. Two different tokenizers in one folder are a mistake."""
    names = (HF, TIKTOKEN, f"original/{TIKTOKEN}")
    found = [folder / name for name in names if (folder / name).is_file()]
    if not found:
        raise InputError(f"model.tokenizer_path: the folder {folder} has no {either(names)}.")
    if folder / names[-1] in found[1:] and are_different_tokenizers(found[0], folder / names[-1]):
        raise InputError(
            f"model.tokenizer_path: {found[0]} and {folder / names[-1]} are two different tokenizers. Name the file "
            "that you mean, or give each a folder of its own."
        )
    return found[0]


def are_different_tokenizers(first: Path, second: Path) -> bool:
    """By their ordinary tokens. False if either file is none that we read, such as SentencePiece's."""

    def vocabulary(path: Path) -> dict[str, int]:
        if (text := read_small_text(path, "the tokenizer", MAX_FILE_BYTES)).lstrip().startswith("{"):
            return dict(json.loads(text)["model"]["vocab"])
        return {spelled(token): rank for token, rank in _read_ranks(text, path).items()}

    try:
        one, other = vocabulary(first).items(), vocabulary(second).items()
    except (InputError, ValueError, KeyError, TypeError):
        return False
    return not (one <= other or other <= one)


def _ends(settings: Settings) -> list[str | None]:
    return [content_of(settings[role]) if settings.get(role) else None for role in ("bos_token", "eos_token")]


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _in_standard_order(merges: Iterable[str | Sequence[str]]) -> list[list[tuple[str, ...]]]:
    """Converters list the ways to make one token in different orders, and older files write a pair as one string."""
    pairs = (tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges)
    return [sorted(group) for _, group in itertools.groupby(pairs, key="".join)]


def _without_offsets(rules: Any) -> Any:
    if isinstance(rules, dict):
        return {key: _without_offsets(value) for key, value in rules.items() if key != "trim_offsets"}
    return [_without_offsets(each) for each in rules] if isinstance(rules, list) else rules


def _read_ranks(text: str, path: object) -> dict[bytes, int]:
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
