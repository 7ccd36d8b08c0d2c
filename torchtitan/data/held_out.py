"""Held-out tokens, split into sequences as in training, in order and with the last sequence padded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.packing import Packing
from torchtitan.data.indexed.synthetic import synthetic_batch
from torchtitan.data.opening import NothingHeldOutError, is_streamed, open_corpus
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.corpus import Corpus, SampleBatch
from torchtitan.data.tokens.folder_reader import folders_of
from torchtitan.data.tokens.tokenizer_check import is_made_by
from torchtitan.errors import InputError, count_of
from torchtitan.kernels.loss import IGNORE
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import is_packaged
from torchtitan.tokenizer.lost_text import loses_text

SYNTHETIC_SEQUENCES = 64
HELD_OUT_OF_A_STREAM = 2**20  # tokens. Finding all of them would read the whole stream
_SYNTHETIC_SEED = -1  # which no run trains on
_CHECKED_AT_ONCE = 2**22


class Sequences(NamedTuple):
    """Held-out rows as a model takes them. Each array is int64 [rows, length]."""

    tokens: np.ndarray
    positions: np.ndarray
    labels: np.ndarray  # `IGNORE` in the padding


@dataclass(frozen=True)
class HeldOut:
    name: str
    fingerprint: str
    size: int  # in tokens
    seq_len: int
    read_batch: Callable[[range], SampleBatch]
    corpus: Corpus | None = None  # none for `synthetic`
    conversations: bool = False  # `size` then counts their padding too

    @property
    def count(self) -> int:
        """The number of sequences. A last sequence of a single token has nothing to predict."""
        return -(-(self.size - 1) // (self.seq_len + 1))

    @property
    def description(self) -> str:
        if self.conversations:
            return f"{self.name}: conversations in {count_of(self.count, 'sequence')}"
        return f"{self.name}: {self.size:,} tokens in {count_of(self.count, 'sequence')}"

    def read(self, rows: range, length: int | None = None) -> Sequences:
        """Reads those sequences. Rows past the last one, and columns from `seq_len` up to `length`, are padding."""
        sample_len, length = self.seq_len + 1, length or self.seq_len
        batch = SampleBatch.blank(len(rows), length + 1)
        real = rows[: max(0, self.count - rows.start)]
        for whole, part in zip(batch, self.read_batch(real), strict=True):
            whole[: len(real), :sample_len] = part
        present = np.minimum(self.size - np.array(rows)[:, None] * sample_len, sample_len)
        labels = np.where((np.arange(1, length + 1) < present) & ~batch.masked[:, 1:], batch.tokens[:, 1:], IGNORE)
        return Sequences(batch.tokens[:, :-1], batch.positions(), labels)


def open_sets(
    specs: Mapping[str, SourceSpec],
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seq_len: int,
    most: int = 0,
    masks: bool = False,
) -> dict[str, HeldOut]:
    """Opens each set, but for a small source of a mixture of which `validation.split` holds out nothing."""
    sets, empty = {}, []
    for name, spec in specs.items():
        try:
            sets[name] = open_held_out(spec, data, tokenizer, vocab_size, seq_len, most, masks)
        except NothingHeldOutError as error:
            empty.append(str(error))
    if empty and not sets:
        raise InputError(f"{empty[0]} Raise it, or name other data in validation.sources.")
    for reason in empty:
        logger.warning(f"{reason} That source has no validation loss.")
    return sets


def open_held_out(
    spec: SourceSpec,
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seq_len: int,
    most: int = 0,
    masks: bool = False,
) -> HeldOut:
    """Opens the first `most` sequences, or all. Text goes through the token cache, even if training streams.

    Conversations share a sequence only if attention is masked at their boundaries: by `data.document_masking`, or
    because `masks` says that the model does so anyway.
    """
    sample_len, masking = seq_len + 1, data.document_masking
    if spec.name == "synthetic":

        def make(rows: range) -> SampleBatch:
            return synthetic_batch(rows, sample_len, vocab_size, _SYNTHETIC_SEED, masking)

        return HeldOut("synthetic", "held-out synthetic", (most or SYNTHETIC_SEQUENCES) * sample_len, seq_len, make)

    enough = most * sample_len
    if spec.split and not enough and is_streamed(spec, data):
        enough = HELD_OUT_OF_A_STREAM
    corpus = open_corpus(spec, data, tokenizer, vocab_size, enough)
    if corpus.holds_conversations:
        return _conversations(Packing(corpus, sample_len, together=masks or masking), most)
    size = min(corpus.size, enough or corpus.size)
    if size < 2:
        raise InputError(f"{corpus.name} has one token, so there is nothing to predict. Give {spec.path_key} more.")
    # A bad id is named now, and not by one rank while the others wait for it.
    counts = False
    for start in range(0, size, _CHECKED_AT_ONCE):
        counts |= not corpus.read([start], min(_CHECKED_AT_ONCE, size - start), documents=False).masked.all()
        advance()
    if not counts:
        raise InputError(f"The loss masks of {corpus.name} leave no token to score. Give {spec.path_key} other data.")

    def read(rows: range) -> SampleBatch:
        return corpus.read([row * sample_len for row in rows], sample_len, masking)

    return HeldOut(corpus.name, corpus.fingerprint, size, seq_len, read, corpus)


def _conversations(packing: Packing, most: int) -> HeldOut:
    corpus, sample_len, count = packing.corpus, packing.sample_len, min(packing.count, most or packing.count)
    packing.log_lost_tokens()
    labels = 0
    for index in range(count):  # a bad id is named now, as in plain text
        labels += int((~packing.read([index]).masked).sum())
        advance()
    if not labels:
        raise InputError(
            f"{corpus.name} has no assistant's token within {sample_len:,} tokens of a conversation's start, so there "
            "is nothing to score. Give it answers, or use longer sequences."
        )
    return HeldOut(
        corpus.name, corpus.fingerprint, count * sample_len, sample_len - 1, packing.read, corpus, conversations=True
    )


def bytes_per_token_byte(corpus: Corpus | None, tokenizer: Tokenizer) -> float | None:
    """Returns the bytes of its text for each byte that its tokens spell: 1, unless the tokenizer has lost some.

    None means that its text is unknown. A file that does not name its tokenizer is taken to be of the job's.
    """
    if corpus is None:
        return None
    own = [folder for folder in folders_of(corpus) if folder.tokens.length]
    has_foreign = len(folders_of(corpus)) < len(corpus.files)
    if has_foreign and is_packaged(tokenizer):
        return None
    if not all(is_made_by(file, tokenizer) for file in {file.manifest.tokenizer: file for file in own}.values()):
        return None
    if any(
        declared.matches(tokenizer) is False for declared in {file.declared for file in corpus.files if file.declared}
    ):
        return None
    if not loses_text(tokenizer):
        return 1.0
    size, lost = sum(file.manifest.text_bytes for file in own), sum(file.manifest.lost_bytes for file in own)
    is_counted = not has_foreign and all(file.manifest.text_bytes for file in own)
    return size / (size - lost) if is_counted and size > lost else None
