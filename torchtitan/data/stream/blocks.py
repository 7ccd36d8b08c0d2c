"""Reads shards of text in blocks, with a bounded number of them open."""

import collections
import contextlib
import pickle
from collections.abc import Generator, Hashable
from typing import NamedTuple

from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream.spill_buffer import SpillBuffer
from torchtitan.progress import advance

# A saved position names a block by its start, so these two are part of the checkpoint's format.
BLOCK_CHARACTERS, BLOCK_ENTRIES = 2**15, 2**8
_LEAST_AHEAD, _GROWTH = 8, 3  # the blocks that are read ahead: at least so many, or so many times those before


class TextBlock(NamedTuple):
    entries: list[TextChunk | int]  # a document or a chunk of one, or a count of consecutive records with no text
    records: list[int]  # each document's number in its file
    end: FileCursor | None  # None at the end of the shard


def text_blocks(text: ShardedText, shard: int, start: FileCursor) -> Generator[TextBlock, None, None]:
    """Yields a shard's blocks from `start` on. A chunk that does not close its document ends its block."""
    opened = text.open(shard, start)
    chunks = iter(opened)
    block, size = TextBlock([], [], None), 0
    try:
        for chunk in chunks:
            if block.end is not None:  # only now is it known not to be the last
                yield block
                block, size = TextBlock([], [], None), 0
            entries = block.entries
            if chunk.text:
                entries.append(chunk)
                block.records.append(chunk.record)
                size += len(chunk.text)
                advance()  # not for a record with no text: a stream of only those would never end
                if size >= BLOCK_CHARACTERS or len(entries) >= BLOCK_ENTRIES or not chunk.closes:
                    block = block._replace(end=opened.tell())
            elif entries and isinstance(entries[-1], int):
                entries[-1] += 1
            else:
                entries.append(1)
    finally:
        if isinstance(chunks, Generator):
            chunks.close()
    yield block._replace(end=None)


class _OpenShard(NamedTuple):
    blocks: Generator[TextBlock, None, None]
    last: TextBlock


class OpenShards:
    """Keeps each reader's shard open, up to a bound.

    A shard that must make way for another is first read ahead into the spill buffer, unless it can be reopened with a
    seek. How far ahead grows with how far it has been read, so that decompressing it again stays a constant factor.
    """

    def __init__(self, most_open: int, most_ahead: int) -> None:
        """`most_ahead` is in blocks of the usual size, for each reader."""
        self._most_open, self._most_ahead, self._spill = most_open, most_ahead, SpillBuffer()
        self._open: dict[Hashable, _OpenShard] = {}  # the least recently used first
        self._ahead: dict[Hashable, collections.deque[int | Exception]] = {}

    def next_block(self, reader: Hashable, text: ShardedText, shard: int, start: FileCursor) -> TextBlock:
        """Returns the reader's next block, which must begin where its last one ended."""
        if reader in self._ahead:
            return self._from_spill(reader)
        if reader not in self._open and len(self._open) == self._most_open:
            self._close_oldest()
        blocks = self._open.pop(reader).blocks if reader in self._open else text_blocks(text, shard, start)
        block = next(blocks)
        if block.end is not None:
            self._open[reader] = _OpenShard(blocks, TextBlock([], block.records, block.end))
        return block

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].blocks.close()
        self._spill.close()

    def _from_spill(self, reader: Hashable) -> TextBlock:
        key = self._ahead[reader].popleft()
        if not self._ahead[reader]:
            del self._ahead[reader]
        if isinstance(key, Exception):
            raise key
        block = pickle.loads(self._spill.get(key))
        self._spill.drop(key)
        return block

    def _close_oldest(self) -> None:
        reader = next(iter(self._open))
        blocks, last = self._open.pop(reader)
        assert last.end is not None
        with contextlib.closing(blocks):
            if last.end.cookie is not None:
                return
            blocks_read = last.end.records // len(last.records)
            wanted, room = max(_LEAST_AHEAD, _GROWTH * blocks_read), self._most_ahead
            ahead = self._ahead[reader] = collections.deque()
            try:
                while len(ahead) < wanted and room > 0 and (block := next(blocks, None)):
                    ahead.append(self._spill.put(pickle.dumps(block)))
                    size = sum(len(entry.text) for entry in block.entries if isinstance(entry, TextChunk))
                    room -= max(1, size // BLOCK_CHARACTERS)
            except Exception as error:  # it belongs to that reader, once it gets there
                ahead.append(error)
