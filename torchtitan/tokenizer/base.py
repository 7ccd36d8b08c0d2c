"""What a tokenizer of any format offers, and when two of them are the same."""

import copy
import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from torchtitan.tokenizer.rule import FIRST_RULE, TextRule, recording, rule_in
from torchtitan.tokenizer.settings import CHAT_TEMPLATE, NAMED_TEMPLATES, Settings, settings_of, tokens_by_role

TEMPLATES = (CHAT_TEMPLATE, NAMED_TEMPLATES)
# A tiktoken file has no configuration that would name its padding, and not every configuration does.
_PADDING = re.compile(r"<\|finetune_right_pad_id\|>|<\|?pad(ding)?\|?>|\[pad\]", re.IGNORECASE)
_LEAD_IN = "\0"  # no document has it, so no token joins it to what follows


class Tokenizer(ABC):
    files: Mapping[str, str]  # by their usual names: all that is needed to make it again
    fingerprint: str  # of the files that decide the ids. Token folders and checkpoints store it.
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    special_ids: dict[str, int]  # by name; encoding a text gives only those in `spelled`
    unknown_id: int | None = None  # stands for text that the vocabulary lacks
    adds_bos: bool  # to a prompt; a document always gets the BOS and EOS that there are
    cuts_long_texts: bool  # at each `MAX_PIECE` characters, so that a reader may split there too

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, with no BOS or EOS. A special token stays text unless it is in `spelled`."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Returns every token, as a `tokenizer.json` spells it."""

    @abstractmethod
    def _rules(self) -> Settings:
        """Returns the parts of its `tokenizer.json` that turn a text into ids."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes texts that go on from others, without the space that SentencePiece puts before a text."""
        if not (lead := self._lead_in):
            return self.encode_batch(texts)
        found = self.encode_batch([_LEAD_IN + text for text in texts])
        pairs = zip(texts, found, strict=True)
        return [ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text) for text, ids in pairs]

    @functools.cached_property
    def _lead_in(self) -> list[int]:
        """The ids of a character that takes that space, or none if the tokenizer adds no space."""
        letter = self.encode("a")
        return self.encode(_LEAD_IN) if " " in self.decode(letter + letter) else []

    @property
    def added_ids(self) -> dict[str, int]:
        """The tokens that were added to the learned ones, by name, whether or not they are special."""
        return self.special_ids

    @property
    def needed_rows(self) -> int:
        """The fewest rows of an embedding that it fits.

        Its last ids may lie beyond them, as Gemma 3's image token does, if they are special tokens that neither frame
        a document nor appear in a chat template.
        """
        templates = "".join(self.files.get(name, "") for name in TEMPLATES)
        templates += str(settings_of(self.files).get("chat_template", ""))
        spare = {token for name, token in self.special_ids.items() if name not in templates}
        spare -= {self.bos_id, self.eos_id}
        return next((token + 1 for token in reversed(range(self.vocab_size)) if token not in spare), 0)

    @functools.cached_property
    def rule(self) -> TextRule:
        return rule_in(self.files)

    @functools.cached_property
    def spelled(self) -> dict[str, int]:
        """The special tokens that get their id where a text spells them."""
        if (names := self.rule.special_tokens) is not None:
            return {name: self.special_ids[name] for name in names if name in self.special_ids}
        if settings_of(self.files).get("split_special_tokens"):
            return {}
        withheld, ends = {*self.template_tokens, tokens_by_role(self.files).get("pad_token")}, self.framing_ids
        return {
            name: token
            for name, token in self.special_ids.items()
            if not (name in withheld or token in ends or _PADDING.fullmatch(name))
        }

    @property
    def framing_ids(self) -> set[int]:
        """The ids of BOS and EOS, where it has them."""
        return {token for token in (self.bos_id, self.eos_id) if token is not None}

    @property
    def template_tokens(self) -> set[str]:
        """The special tokens that its chat templates write, reasoning tags aside."""
        if not (self.files.keys() & set(TEMPLATES) or settings_of(self.files).get("chat_template")):
            return set()
        from torchtitan.tokenizer.chat.structure import structural_tokens  # which imports Jinja

        return structural_tokens(self.files, self.special_ids)

    @property
    def document_ends(self) -> tuple[list[int], list[int]]:
        """The ids before a document's text, and those after it."""
        before, after = ([] if token is None else [token] for token in (self.bos_id, self.eos_id))
        if before == after and self.rule.single_separator:  # a document then begins as a prompt does
            return (before, []) if self.adds_bos else ([], after)
        return before, after

    @property
    def text_fingerprint(self) -> str:
        """A digest of all that decides the tokens of a document: the files and the rule."""
        if self.rule == FIRST_RULE:
            return self.fingerprint
        return digest([self.fingerprint, self.spelled, self.document_ends])

    def with_rule(self, rule: TextRule) -> "Tokenizer":
        return self if rule == self.rule else self.with_files(recording(self.files, rule))

    def spelling(self, names: Iterable[str]) -> "Tokenizer":
        """Returns a copy in which a text may spell just those special tokens."""
        wanted = set(names)
        in_order = tuple(name for name in self.special_ids if name in wanted)
        return self.with_rule(self.rule._replace(special_tokens=in_order))

    def with_files(self, files: Mapping[str, str]) -> "Tokenizer":
        """Returns the same vocabulary, with the rule and the chat templates of those files."""
        other = copy.copy(self)
        other.files = files
        for name in ("rule", "spelled"):
            vars(other).pop(name, None)
        return other

    def is_byte_fallback(self, token: int) -> bool:
        """Whether it is a byte such as `<0xE7>`. A run of those is decoded as a whole, and is valid or not as one."""
        return False

    def for_rope(self, scaling: str | None) -> "Tokenizer":
        """Returns the same ids, with the names that they have in a model whose `rope_scaling` this is."""
        return self

    def with_templates(self, files: Mapping[str, str]) -> "Tokenizer":
        """Returns a copy with the chat templates among those files, if there are any. The ids stay the same."""
        if not (templates := {name: files[name] for name in TEMPLATES if name in files}):
            return self
        other = self.with_files({name: text for name, text in self.files.items() if name not in TEMPLATES} | templates)
        if self.rule.special_tokens is None and self.template_tokens:  # the model may have learned the replaced one
            return other.spelling(other.spelled.keys() & self.spelled.keys())
        return other

    def __copy__(self) -> "Tokenizer":
        """Copies the attributes, since the default goes through `__reduce__` and would read the files again."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @functools.cached_property
    def vocabulary_digest(self) -> str:
        """A digest that tokenizers of any format share if they encode every text alike. Token folders store it."""
        rules = self._rules()
        model = {key: value for key, value in rules["model"].items() if value and key != "dropout"}
        if "merges" in model:
            model["merges"] = _in_standard_order(model["merges"])
        return digest([_without_offsets(rules | {"model": None}), model])

    def gives_same_ids(self, other: "Tokenizer") -> bool:
        """Whether both give every document the same ids, with its BOS and EOS."""
        if (self.bos_id, self.eos_id) != (other.bos_id, other.eos_id):
            return False
        return self.fingerprint == other.fingerprint or self.vocabulary_digest == other.vocabulary_digest


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _in_standard_order(merges: Iterable[str | Sequence[str]]) -> list[list[tuple[str, ...]]]:
    """Converters list the ways to make one token in different orders, and older files write a pair as one string."""
    pairs = (tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges)
    return [sorted(group) for _, group in itertools.groupby(pairs, key="".join)]


def _without_offsets(rules: Any) -> Any:
    if isinstance(rules, dict):
        return {key: _without_offsets(value) for key, value in rules.items() if key != "trim_offsets"}
    return [_without_offsets(each) for each in rules] if isinstance(rules, list) else rules
