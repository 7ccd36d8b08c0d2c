"""Turns documents into tokens: BOS, the text and EOS of each."""

import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.readers.documents import Piece, Reading
from torchtitan.tokenizer.loading import MAX_PIECE, Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray  # where in `tokens` each document begins


def reading_for(tokenizer: Tokenizer, field: str) -> Reading:
    """Splits long texts at places where that changes no token."""
    return Reading(field, MAX_PIECE, between_words=not tokenizer.cuts_long_texts)


def encode(pieces: Sequence[Piece], tokenizer: Tokenizer) -> Encoded:
    bos, eos = ([] if token is None else [token] for token in (tokenizer.bos_id, tokenizer.eos_id))
    short = iter(tokenizer.encode_batch([piece.text for piece in pieces if len(piece.text) <= MAX_PIECE]))
    tokens, starts = array.array("I"), []
    for piece in pieces:
        if piece.opens:
            starts.append(len(tokens))
            tokens.fromlist(bos)
        for ids in [next(short)] if len(piece.text) <= MAX_PIECE else _in_parts(piece.text, tokenizer):
            tokens.fromlist(ids)
        if piece.closes:
            tokens.fromlist(eos)
    return Encoded(np.frombuffer(tokens, np.uint32), np.array(starts, np.int64))


def _in_parts(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """A tokenizer needs a hundred times a text's size in memory."""
    reading, start = reading_for(tokenizer, ""), 0
    while start < len(text):
        end = reading.cut(text, start)
        yield tokenizer.encode(text[start:end])
        start = end
