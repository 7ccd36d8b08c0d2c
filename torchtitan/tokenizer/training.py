"""Trains a byte-level BPE tokenizer that splits text as Llama 3's does."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.errors import InputError, shown
from torchtitan.tokenizer.byte_level import byte_level_tokenizer, start_with
from torchtitan.tokenizer.export import new_config
from torchtitan.tokenizer.settings import HF, HF_CONFIG

_BYTES = 256
# A merge costs time in proportion to the length of each word that it changes, and a file can be one long word.
_MAX_WORD = 1024
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{_MAX_WORD + 1},}}|(?<!\s)\s{{{_MAX_WORD + 1},}}")
_MAX_TEXT = 2**14  # the library holds 256 texts for each thread, and needs a hundred times their size
_MEASURED_CHARACTERS = 2**21


@dataclass(frozen=True)
class Vocabulary:
    """What to train. The special tokens count in `size`, and follow the ordinary ones: BOS, EOS, then the others."""

    size: int
    bos: str | None
    eos: str
    others: Sequence[str] = ()

    @property
    def special(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.bos]), self.eos, *self.others]))

    def __post_init__(self) -> None:
        from tokenizers import models

        if self.size < (least := _BYTES + len(self.special)):
            raise InputError(
                f"--vocab-size {self.size} is too small: the {_BYTES} bytes and {len(self.special)} special tokens "
                f"need {least}."
            )
        empty = byte_level_tokenizer(models.BPE())
        for name in self.special:
            if name != name.encode(errors="replace").decode():
                raise InputError(f"The special token {shown(name)} is not UTF-8 text.")
            if (read := empty.decoder.decode([name])) != name:
                raise InputError(
                    f"The special token {shown(name)} would decode as {shown(read)}, since a byte-level vocabulary "
                    "spells bytes with those letters. Write it in ASCII."
                )
            if len(empty.pre_tokenizer.pre_tokenize_str(name)) < 2:
                raise InputError(
                    f"The special token {shown(name)} could also be learned as an ordinary one. Give it a name such "
                    "as <|name|>."
                )


class Trained(NamedTuple):
    files: dict[str, str]
    vocab_size: int  # less than was asked for, if the text has too few pairs to merge
    bytes_per_token: float  # of texts from all over the training text; 0 if there is none


def train(texts: Iterable[str], vocabulary: Vocabulary) -> Trained:
    """The result depends on the texts alone, and not on the number of threads."""
    from tokenizers import models, pre_tokenizers, trainers

    tokenizer, sample = byte_level_tokenizer(models.BPE()), _Sample()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary.size - len(vocabulary.special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((sample.offer(part) for text in texts for part in _parts(text)), trainer)
    tokens = sum(map(len, tokenizer.encode_batch_fast(sample.texts)))
    size = sum(len(text.encode()) for text in sample.texts)

    tokenizer.add_special_tokens(vocabulary.special)
    if vocabulary.bos:
        start_with(tokenizer, vocabulary.bos)
    files = {HF_CONFIG: new_config(vocabulary.bos or None, vocabulary.eos), HF: tokenizer.to_str()}
    return Trained(files, tokenizer.get_vocab_size(), size / max(tokens, 1))


class _Sample:
    """Keeps every n-th text, with n doubling whenever they outgrow their room."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._seen, self._stride, self._size = 0, 1, 0

    def offer(self, text: str) -> str:
        if self._seen % self._stride == 0:
            self.texts.append(text)
            self._size += len(text)
            if self._size > _MEASURED_CHARACTERS:
                self.texts, self._stride = self.texts[::2], 2 * self._stride
                self._size = sum(map(len, self.texts))
        self._seen += 1
        return text


def _parts(text: str) -> Iterator[str]:
    """Cuts a long text before a space, where it would be split anyway, and cuts any very long word."""
    start = 0
    while start < len(text):
        end = start + _MAX_TEXT
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        if word := _LONG_WORD.search(text[start:end]):
            end = start + word.start() + _MAX_WORD
        yield text[start:end]
        start = end
