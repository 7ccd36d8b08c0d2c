"""Turns documents into tokens: each one's text between its BOS and EOS, or what the chat template makes of it."""

import array
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.chat.records import MESSAGES, Conversation
from torchtitan.data.documents.reader import ReadOptions, ShardedText, TextChunk
from torchtitan.data.fim.rearranger import Rearranger
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.conversation import answer_texts, has_empty_turn
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.sandbox import Refused
from torchtitan.tokenizer.lost_text import loses_text, lost_bytes, what_is_lost
from torchtitan.tokenizer.rule import FIRST_RULE
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE


class Encoded(NamedTuple):
    tokens: np.ndarray
    starts: np.ndarray  # where in `tokens` each document begins
    masked: np.ndarray | None = None  # of conversations: whether each token is left out of the loss
    # By its number, each conversation that has no tokens because a turn is empty: the tokens of its answers' text.
    lost: Mapping[int, int] = {}
    # With a tokenizer that loses text: the bytes of the documents or of the answers, and those with no token.
    text_bytes: int = 0
    lost_bytes: int = 0


class EncodingError(InputError):
    """A document cannot be encoded. Whoever knows its file and record adds them."""

    def __init__(self, document: int, reason: str) -> None:
        super().__init__(document, reason)

    def named(self, text: ShardedText, places: Sequence[tuple[int, int]]) -> InputError:
        """Returns the error with its file and record. `places` has those of each document that was encoded."""
        (shard, record), reason = places[self.args[0]], self.args[1]
        return InputError(f"{text.names[shard] if text.names else f'Shard {shard}'}, record {record}: {reason}.")


def read_options_for(tokenizer: Tokenizer, field: str, messages: str = MESSAGES) -> ReadOptions:
    """Returns the options that split long texts only at places where that changes no token."""
    between_words, whole_names = not tokenizer.cuts_long_texts, bool(tokenizer.spelled)
    return ReadOptions(field, MAX_PIECE, between_words, messages=messages, whole_names=whole_names)


def check_for_text(tokenizer: Tokenizer, conversations: bool) -> None:
    """Checks the tokenizer as a source opens. A run that began with no separator between documents goes on."""
    if not (conversations or tokenizer.framing_ids or tokenizer.rule == FIRST_RULE):
        likely = (name for name in tokenizer.special_ids if re.search(r"end.?of.?(text|sen)|eos|^</s>$", name))
        raise InputError(
            "The tokenizer names no BOS or EOS, so nothing would separate the documents of plain text. Put the "
            "model's tokenizer_config.json beside its tokenizer.json, and see that it has an eos_token, as in "
            f'{{"eos_token": {shown(next(likely, "<|endoftext|>"))}}}.'
        )
    if kinds := what_is_lost(tokenizer):
        logger.warning(f"The tokenizer loses {' and '.join(kinds)}: a model can neither read nor write what is lost.")


def _check_kind(chunks: Sequence[TextChunk], conversations: bool) -> None:
    for document, chunk in enumerate(chunk for chunk in chunks if chunk.opens):
        if isinstance(chunk.text, Conversation) != conversations:
            this, first = ("plain text", "a conversation") if conversations else ("a conversation", "plain text")
            reason = f"it is {this}, but its source began with {first}. Give each kind an entry of data.sources"
            raise EncodingError(document, reason)


def encode_conversations(chunks: Sequence[TextChunk], chat: ChatEncoder, threads: int = 1) -> Encoded:
    """`threads` says how many call this at once."""
    _check_kind(chunks, conversations=True)
    tokens, starts, masks, lost = array.array("I"), [], [np.zeros(0, bool)], {}
    answers: list[str] = []  # only if the tokenizer loses text
    for document, chunk in enumerate(chunks):
        assert isinstance(chunk.text, Conversation)
        starts.append(len(tokens))
        variables = chunk.text.variables()
        if has_empty_turn(variables[MESSAGES]):
            lost[document] = sum(map(len, chat.tokenizer.encode_batch(answer_texts(variables[MESSAGES]))))
            continue
        try:
            ids, masked = chat.encode(variables, threads)
        except Refused as error:
            raise EncodingError(document, str(error)) from None
        tokens.fromlist(ids)
        masks.append(masked)
        if loses_text(chat.tokenizer):
            answers += answer_texts(variables[MESSAGES])
    counts = _bytes_of(zip(answers, chat.tokenizer.encode_batch(answers), strict=True), chat.tokenizer)
    return Encoded(np.frombuffer(tokens, np.uint32), np.array(starts, np.int64), np.concatenate(masks), lost, *counts)


def encode(chunks: Sequence[TextChunk], tokenizer: Tokenizer) -> Encoded:
    _check_kind(chunks, conversations=False)
    (before, after), is_lossy = tokenizer.document_ends, loses_text(tokenizer)
    short = iter(tokenizer.encode_batch([chunk.text for chunk in chunks if len(chunk.text) <= MAX_PIECE]))
    tokens, starts, parts = array.array("I"), [], []
    for chunk in chunks:
        if chunk.opens:
            starts.append(len(tokens))
            tokens.fromlist(before)
        is_short = len(chunk.text) <= MAX_PIECE
        for text, ids in [(chunk.text, next(short))] if is_short else _in_parts(chunk.text, tokenizer):
            tokens.fromlist(ids)
            if is_lossy:
                parts.append((text, array.array("I", ids)))
        if chunk.closes:
            tokens.fromlist(after)
    size, lost = _bytes_of(parts, tokenizer)
    return Encoded(np.frombuffer(tokens, np.uint32), np.array(starts, np.int64), text_bytes=size, lost_bytes=lost)


def encode_rearranged(chunks: Sequence[TextChunk], tokenizer: Tokenizer, fim: Rearranger) -> Encoded:
    """Each chunk gets a document's ends, since a reader may resume at it with no knowledge of the one before."""
    _check_kind(chunks, conversations=False)
    short = iter(fim.encode([chunk.text for chunk in chunks if len(chunk.text) <= MAX_PIECE]))
    tokens, starts, parts, is_lossy = array.array("I"), [], [], loses_text(tokenizer)
    for chunk in chunks:
        if chunk.opens:
            starts.append(len(tokens))
        pieces = (fim.encode([piece])[0] for piece in _pieces(chunk.text, tokenizer))
        for part, ids in next(short) if len(chunk.text) <= MAX_PIECE else itertools.chain.from_iterable(pieces):
            tokens.extend(part.before)
            tokens.fromlist(ids)
            if is_lossy:
                parts.append((part.text, array.array("I", ids)))
    size, lost = _bytes_of(parts, tokenizer)
    return Encoded(np.frombuffer(tokens, np.uint32), np.array(starts, np.int64), text_bytes=size, lost_bytes=lost)


def _bytes_of(parts: Iterable[tuple[str, Sequence[int]]], tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns the bytes of those texts, and how many of them their ids do not stand for."""
    size = lost = 0
    for text, ids in parts:
        size += len(text.encode())
        lost += lost_bytes(text, ids, tokenizer)
    return size, lost


def _in_parts(text: str, tokenizer: Tokenizer) -> Iterator[tuple[str, list[int]]]:
    """Encodes a long text in parts, since a tokenizer needs a hundred times a text's size in memory."""
    return ((piece, tokenizer.encode(piece)) for piece in _pieces(text, tokenizer))


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Cuts a long record where the reader of a text file would."""
    options, start = read_options_for(tokenizer, ""), 0
    while start < len(text):
        end = options.cut(text, start)
        yield text[start:end]
        start = end
