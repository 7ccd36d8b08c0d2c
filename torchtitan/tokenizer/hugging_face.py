"""Hugging Face's `tokenizer.json`, with what its configuration adds."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchtitan.errors import InputError, shown
from torchtitan.tokenizer.base import Tokenizer, digest
from torchtitan.tokenizer.rule import FIRST_RULE
from torchtitan.tokenizer.settings import (
    HF,
    HF_CONFIG,
    HF_SPECIAL,
    Settings,
    content_of,
    listed_tokens,
    named_tokens,
    settings_of,
    tokens_by_role,
)

IDENTIFYING_FILES = (HF, HF_CONFIG, HF_SPECIAL)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class HuggingFace(Tokenizer):
    cuts_long_texts = False
    files_as_found: Mapping[str, str] | None = None  # set if they name no EOS, and `files` has that of their model

    def __init__(self, files: Mapping[str, str], where: object) -> None:
        """`where` names the files in an error. Files that may be of an earlier release go through `migrate.py`."""
        self.files, self.fingerprint = files, files_fingerprint(files)
        self.notes: list[str] = []
        try:
            settings = settings_of(files)
            self._open(files[HF])
            before = self._tokenizer.get_vocab_size(), self.plain_added_tokens()
            self._add_tokens(listed_tokens(files, settings), named_tokens(settings))
            self.has_configured_tokens = before != (self._tokenizer.get_vocab_size(), self.plain_added_tokens())
            self._find_ends(settings)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"model.tokenizer_path: cannot read {where} or its configuration: {error}") from None
        self._tokenizer.encode_special_tokens = True
        self.vocab_size = max(self.vocabulary().values(), default=0) + 1
        self.special_ids = {token.content: index for index, token in self.added_tokens().items() if token.special}
        unknown = getattr(self._tokenizer.model, "unk_token", None) or tokens_by_role(files).get("unk_token")
        self.unknown_id = self._tokenizer.token_to_id(unknown) if unknown else None

    def _open(self, text: str) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(text)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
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
        bos, eos = names_of_ends(settings)
        self.bos_id = self._special_id(bos) if bos else before
        self.eos_id = self._special_id(eos) if eos else after
        self.file_adds_bos = self.bos_id is not None and before == self.bos_id
        self.adds_bos = self.file_adds_bos or (self.bos_id is not None and bool(settings.get("add_bos_token")))

    def _special_id(self, name: str) -> int | None:
        # Adding it again would reset its flags, such as whether it takes the spaces beside it.
        if not any(token.special and token.content == name for token in self.added_tokens().values()):
            self._tokenizer.add_special_tokens([name])
        return self._tokenizer.token_to_id(name)

    def plain_added_tokens(self) -> dict[int, Settings]:
        """Returns the added tokens that are not special, and so get their id in any text."""
        return {index: token.__getstate__() for index, token in self.added_tokens().items() if not token.special}

    @property
    def added_ids(self) -> dict[str, int]:
        return {token.content: index for index, token in self.added_tokens().items()}

    def as_read(self) -> str:
        """Returns a `tokenizer.json` with all that its configuration adds."""
        return self._tokenizer.to_str()

    def added_tokens(self) -> dict[int, Any]:
        return dict(sorted(self._tokenizer.get_added_tokens_decoder().items()))

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        is_plain = not any(mark in text for mark in self._name_prefixes for text in texts)
        library = self._tokenizer if is_plain else self.by_the_rule
        return [item.ids for item in library.encode_batch_fast(list(texts), add_special_tokens=False)]

    def with_files(self, files: Mapping[str, str]) -> Tokenizer:
        other = super().with_files(files)
        for name in ("_name_prefixes", "by_the_rule"):
            vars(other).pop(name, None)
        return other

    @functools.cached_property
    def _name_prefixes(self) -> set[str]:
        """A text with none of these needs no `by_the_rule`, which takes seconds to build for a large vocabulary."""
        if self._tokenizer.normalizer is not None:
            added = self.added_tokens()
            if any(added[token].normalized for token in self.spelled.values()) or self._ordinary_spellings():
                return {""}  # a name may appear only once the text is normalised
        return {name[:3] for name in (*self.spelled, *self._ordinary_spellings())}

    def _ordinary_spellings(self) -> list[str]:
        """A Unigram model has its special tokens among its pieces, and would find them in any text."""
        if self.rule == FIRST_RULE or type(self._tokenizer.model).__name__ != "Unigram":
            return []
        withheld = (name for name, token in self.special_ids.items() if token != self.unknown_id)
        return [name for name in withheld if name not in self.spelled]

    @functools.cached_property
    def by_the_rule(self) -> Any:
        """The library gives ids to all special tokens or to none, so here those in `spelled` are not special."""
        import tokenizers

        document, hidden = json.loads(self.as_read()), set(self._ordinary_spellings())
        for token in document["added_tokens"]:
            if token["content"] in self.spelled:
                token["special"] = False
        if hidden:
            for entry in (*document["model"]["vocab"], *document["added_tokens"]):
                key = 0 if isinstance(entry, list) else "content"
                if entry[key] in hidden:
                    entry[key] = f"\0{entry[key]}"  # no document has a NUL
        library = tokenizers.Tokenizer.from_str(json.dumps(document))
        library.encode_special_tokens = True
        return library

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def is_byte_fallback(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def _rules(self) -> Settings:
        """They are taken from the file, since the library's own serialisation changes with its version."""
        document = json.loads(self.files[HF])
        parts = {name: document.get(name) for name in ("normalizer", "pre_tokenizer", "model")}
        return parts | {"added_tokens": self.plain_added_tokens()}

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets that the names of special tokens are text."""
        return HuggingFace, (dict(self.files), f"a copy of {HF}"), {"fingerprint": self.fingerprint}


def files_fingerprint(files: Mapping[str, str]) -> str:
    return digest({name: files[name] for name in IDENTIFYING_FILES if name in files})


def names_of_ends(settings: Settings) -> list[str | None]:
    """Returns the names that the configuration gives BOS and EOS."""
    return [content_of(settings[role]) if settings.get(role) else None for role in ("bos_token", "eos_token")]
