"""Tokens on their way from the rank that read them to the ranks that train on them."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.tokens.corpus import SampleBatch

# A marked token is an int32: twice its id, plus these bits.
STARTS_DOCUMENT = 1
MASKED = 1 << 30  # the loss leaves it out


class Spans(NamedTuple):
    """Documents or parts of them, in the stream's order."""

    readers: np.ndarray
    offsets: np.ndarray  # among all tokens that the reader has reported to this schedule
    lengths: np.ndarray


class SampleParts(NamedTuple):
    """Spans that are cut so that each lies within one sample."""

    readers: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray  # the number of each one's sample in the step
    columns: np.ndarray  # where each begins in its sample
    joins: np.ndarray  # whether each follows unrelated text in its sample


def cut_at_samples(spans: Spans, chosen: np.ndarray, slots: np.ndarray, sample_len: int) -> SampleParts:
    """Returns the parts of the `chosen` spans. All the spans together fill the samples at `slots`."""
    starts = spans.lengths.cumsum() - spans.lengths
    chosen = chosen & (spans.lengths > 0)
    jumps = np.append(True, (np.diff(spans.readers) != 0) | (np.diff(spans.offsets) != spans.lengths[:-1]))
    readers, offsets, lengths, starts, jumps = (column[chosen] for column in (*spans, starts, jumps))
    counts = (starts + lengths - 1) // sample_len - starts // sample_len + 1
    span = np.repeat(np.arange(len(counts)), counts)
    samples = starts[span] // sample_len + np.arange(len(span)) - (counts.cumsum() - counts)[span]
    low = np.maximum(starts[span], samples * sample_len)
    high = np.minimum((starts + lengths)[span], (samples + 1) * sample_len)
    columns = low % sample_len
    joins = jumps[span] & (columns > 0)
    return SampleParts(readers[span], offsets[span] + low - starts[span], high - low, slots[samples], columns, joins)


class MessageBuilder:
    """Makes a message for each data-parallel rank: as int32, a count, that many starts and lengths, and the tokens."""

    def __init__(self, starts: Sequence[int], sample_len: int) -> None:
        """`starts` has the first slot of each one's share of the step."""
        self._starts, self._sample_len = starts, sample_len
        self._parts: dict[int, list[tuple[int, int, bytes]]] = collections.defaultdict(list)

    def add(self, slot: int, column: int, marked: bytes) -> None:
        rank = bisect.bisect_right(self._starts, slot) - 1
        row = slot - self._starts[rank]
        self._parts[rank].append((row * self._sample_len + column, len(marked) // 4, marked))

    def messages(self) -> dict[int, bytes]:
        messages = {}
        while self._parts:
            rank, parts = self._parts.popitem()
            starts, lengths, tokens = zip(*parts, strict=True)
            messages[rank] = b"".join([np.array([len(parts), *starts, *lengths], np.int32).tobytes(), *tokens])
        return messages


def unpack_message(message: bytes, batch: SampleBatch, documents: bool) -> None:
    """Writes a message's tokens into this rank's samples. With `documents`, it marks where each document begins."""
    values = np.frombuffer(message, np.int32)
    count = int(values[0])
    starts, lengths, marked = values[1 : 1 + count], values[1 + count : 1 + 2 * count], values[1 + 2 * count :]
    tokens, ids, begins = batch.tokens.reshape(-1), (marked & ~MASKED) >> 1, lengths.cumsum() - lengths
    for start, begin, length in zip(starts.tolist(), begins.tolist(), lengths.tolist(), strict=True):
        tokens[start : start + length] = ids[begin : begin + length]
    if has_chat := batch.masked.any():  # the samples of conversations begin as padding
        for start, begin, length in zip(starts.tolist(), begins.tolist(), lengths.tolist(), strict=True):
            batch.masked.reshape(-1)[start : start + length] = marked[begin : begin + length] & MASKED
            batch.opens.reshape(-1)[start : start + length] = False
    if documents or has_chat:
        # A conversation's first token is always masked, and it opens whatever `documents` is.
        bits = STARTS_DOCUMENT if documents else STARTS_DOCUMENT | MASKED
        opening = np.flatnonzero((marked & bits) == bits)
        part = begins.searchsorted(opening, "right") - 1
        batch.opens.reshape(-1)[starts[part] + opening - begins[part]] = True
