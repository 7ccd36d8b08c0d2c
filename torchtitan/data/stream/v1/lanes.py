"""A stream cannot be indexed, so it is split among lanes: independent, endless readers, each with its own position.

Every shard is divided into parts, by taking each nth record. Each epoch puts all the parts in an order, and the lanes
take them in rounds, one each. A lane fills a buffer with documents of its part, shuffles it and tokenises it. Its
position names the place where that buffer begins, so that it can be filled again in place of being saved.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.indexed.shuffle import windows_for
from torchtitan.data.tokens.encoding import encode
from torchtitan.progress import advance
from torchtitan.runtime.seeds import derive_seed, keyed_generator
from torchtitan.tokenizer.base import Tokenizer

MAX_BUFFER_CHARACTERS = 2**24
_UNEVEN_SHARE = 0.02  # of an epoch's parts, that may fall into a round with those of another epoch


class LanePosition(NamedTuple):
    round: int = 0
    buffer: FileCursor = FileCursor()
    document: int = 0  # in the shuffled buffer
    token: int = 0  # in that document
    skipped: int = 0  # records with no text, to the end of that buffer


class LaneSample(NamedTuple):
    marked: np.ndarray  # int32: twice each id, plus one where a document begins
    after: LanePosition


class _Buffer(NamedTuple):
    round: int
    start: FileCursor
    texts: list[str]
    skipped: int


@dataclass(frozen=True)
class Lanes:
    text: ShardedText
    tokenizer: Tokenizer
    count: int
    window: int
    seed: int | None  # none: no shuffling
    buffer_size: int

    @functools.cached_property
    def parts_per_shard(self) -> int:
        """Each part rereads its whole shard, so this is the fewest that give the lanes nearly equal shares."""
        shards = len(self.text.sizes)
        return next(
            parts
            for parts in itertools.count(1)
            if min(shards * parts % self.count, -shards * parts % self.count) <= _UNEVEN_SHARE * shards * parts
        )

    @property
    def parts(self) -> int:
        return len(self.text.sizes) * self.parts_per_shard

    def read(self, lane: int, position: LanePosition) -> Iterator[LaneSample]:
        sample, filled = np.empty(self.window, np.int32), 0
        for marked, place in self._documents(lane, position):
            at = place.token
            while at < len(marked):
                part = marked[at : at + self.window - filled]
                sample[filled : filled + len(part)] = part
                at, filled = at + len(part), filled + len(part)
                if filled == self.window:
                    yield LaneSample(sample.copy(), place._replace(token=at))
                    filled = 0

    def _documents(self, lane: int, position: LanePosition) -> Iterator[tuple[np.ndarray, LanePosition]]:
        first, token, skipped = position.document, position.token, position.skipped
        counted = token > 0  # a lane that has begun has counted its present buffer
        for buffer in self._buffers(lane, position.round, position.buffer):
            skipped += 0 if counted else buffer.skipped
            for index in range(first, len(buffer.texts)):
                marked = encode([TextChunk(buffer.texts[index])], self.tokenizer).tokens.astype(np.int32) * 2
                marked[:1] += 1
                yield marked, LanePosition(buffer.round, buffer.start, index, token, skipped)
                token = 0
            first, token, counted = 0, 0, False

    def _buffers(self, lane: int, first_round: int, start: FileCursor) -> Iterator[_Buffer]:
        for round_number in itertools.count(first_round):
            index, part = divmod(self._part(lane, round_number), self.parts_per_shard)
            if index in self.text.excluded:
                start = FileCursor()
                yield _Buffer(round_number, start, [], 0)
                continue
            shard = self.text.open(index, start)
            own = itertools.islice(shard, (part - start.records) % self.parts_per_shard, None, self.parts_per_shard)
            while True:
                texts, skipped, full = self._fill(own)
                if self.seed is not None and len(texts) > 1:
                    keyed_generator(self.seed, "buffer", lane, round_number, start.records).shuffle(texts)
                yield _Buffer(round_number, start, texts, skipped)
                start = shard.tell() if full else FileCursor()
                if not full:
                    break

    def _fill(self, pieces: Iterator[TextChunk]) -> tuple[list[str], int, bool]:
        texts, size, skipped = [], 0, 0
        for piece in pieces:
            if not piece.text:
                skipped += 1
                continue
            texts.append(piece.text)
            size += len(piece.text)
            advance()  # not for a record with no text: a stream of only those would never end
            if len(texts) == self.buffer_size or size >= MAX_BUFFER_CHARACTERS:
                return texts, skipped, True
        return texts, skipped, False

    def _part(self, lane: int, round_number: int) -> int:
        # Even unshuffled, lanes change places: one that always had the shortest file would repeat it most often.
        seat = (lane + derive_seed("seat", round_number)) % self.count if round_number else lane
        turn = round_number * self.count + seat
        return int(windows_for(range(turn, turn + 1), self.parts, self.seed)[0])
