"""The readers of one process. Each goes through its shards of epoch after epoch, and tokenises them in blocks."""

import itertools
import operator
import traceback
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import NEVER, Answers
from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream.assignment import ShardAssigner
from torchtitan.data.stream.blocks import BLOCK_CHARACTERS, OpenShards, TextBlock
from torchtitan.data.stream.token_messages import MASKED, STARTS_DOCUMENT
from torchtitan.data.tokens.encoding import Encoded, EncodingError, encode, encode_conversations, encode_rearranged
from torchtitan.errors import RunError
from torchtitan.storage.retry import ServerDownError
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder

# The open shards and the characters read ahead of closed ones. A rank divides each among its loader workers.
MOST_OPEN, MOST_SPILLED = 64, 2**32
_REPLY_TOKENS, _REPLY_BLOCKS = 2**17, 256

ReaderId = tuple[int, int]  # a stream, and a reader of it
Target = tuple[int, int]  # an epoch, and the reader's tokens in it


class ReaderCursor(NamedTuple):
    """A reader's place between two blocks."""

    epoch: int = 0
    shards_done: int = 0  # in this epoch
    file: FileCursor = FileCursor()
    tokens: int = 0  # in this epoch


class BlockReport(NamedTuple):
    """What every rank learns of a block. Its tokens stay on the rank that read it."""

    reader: ReaderId
    lengths: list[int]  # of each document in tokens; a negative number counts records with no text
    end: ReaderCursor
    answers: Sequence[list[tuple[int, int]]] = ()  # of each conversation: where each answer ends, and its tokens
    continues: bool = False  # whether its last document continues in the reader's next block
    excluded: Sequence[tuple[int, int]] = ()  # the ranges of its tokens that keep their place and are not trained on
    text_bytes: int = 0  # as in `Encoded`
    lost_bytes: int = 0


class ReadFailure(NamedTuple):
    """Stands in place of a reader's next block."""

    reader: ReaderId
    error: RunError


class TokenBlock(NamedTuple):
    block: BlockReport
    marked: bytes  # the tokens, as `token_messages.py` marks them
    shard: int
    records: list[int]


class PoolReply(NamedTuple):
    results: list[TokenBlock | ReadFailure]
    busy: bool  # some targets are not reached yet


class StreamInput(NamedTuple):
    text: ShardedText
    assigner: ShardAssigner
    chat: ChatEncoder | None = None
    omitted: Mapping[tuple[int, int], Container[int]] = {}  # by epoch and shard, the records that are not trained on


def as_run_error(error: Exception, what: str) -> RunError:
    """Returns an error that can be sent to other ranks, since an arbitrary exception may not pickle."""
    if isinstance(error, RunError):
        return error
    return RunError(f"Failed to read {what}:\n{''.join(traceback.format_exception(error))}")


class ReaderPool:
    """Reads and tokenises blocks for the readers of one process, up to the targets that it is given."""

    def __init__(
        self,
        streams: Mapping[int, StreamInput],
        tokenizer: Tokenizer,
        cursors: Mapping[ReaderId, ReaderCursor],
        processes: int = 1,
    ) -> None:
        """It runs the readers of `cursors`. The rank has that many `processes` of readers, which share its bounds."""
        self._streams, self._tokenizer, self._cursors = streams, tokenizer, dict(cursors)
        most_ahead = MOST_SPILLED // (processes * max(1, len(cursors)) * BLOCK_CHARACTERS)
        self._shards = OpenShards(max(1, MOST_OPEN // processes), max(1, most_ahead))
        self._targets: dict[ReaderId, Target] = {}
        self._outage: ServerDownError | None = None

    def serve(self, targets: Mapping[ReaderId, Target]) -> PoolReply:
        """Does a fraction of a second's work towards these targets and the earlier ones."""
        for reader, target in targets.items():
            self._targets[reader] = max(target, self._targets.get(reader, target))
        results: list[TokenBlock | ReadFailure] = []
        tokens = 0
        while self._targets and tokens < _REPLY_TOKENS and len(results) < _REPLY_BLOCKS:
            reader = next(iter(self._targets))
            cursor = self._cursors.get(reader)
            if cursor is None or (cursor.epoch, cursor.tokens) >= self._targets[reader]:
                del self._targets[reader]
                continue
            try:
                result = self._read(reader, cursor)
            except Exception as error:
                results.append(ReadFailure(reader, as_run_error(error, "a stream")))
                del self._cursors[reader]
                self._outage = error if isinstance(error, ServerDownError) else self._outage
                break
            results.append(result)
            self._cursors[reader] = result.block.end
            tokens += len(result.marked) // 4
        return PoolReply(results, bool(self._targets))

    def close(self) -> None:
        self._shards.close()

    def _read(self, reader: ReaderId, at: ReaderCursor) -> TokenBlock:
        if self._outage:  # the job will end, and each reader would first wait for the server all over again
            raise self._outage
        text, assigner, chat, omitted = self._streams[reader[0]]
        if consumed := assigner.consumed.get(at.epoch):
            text = consumed.remainder_of(text)
        shards = assigner.assignment(at.epoch).shards[reader[1]]
        shard = shards[at.shards_done] if shards else -1
        read = self._shards.next_block(reader, text, shard, at.file) if shards else TextBlock([], [], None)

        chunks = [entry for entry in read.entries if isinstance(entry, TextChunk)]
        try:
            if text.fim:
                encoded = encode_rearranged(chunks, self._tokenizer, text.fim)
            else:
                encoded = encode_conversations(chunks, chat) if chat else encode(chunks, self._tokenizer)
        except EncodingError as error:
            raise error.named(text, [(shard, record) for record in read.records]) from None
        marked, starts = encoded.tokens.astype(np.int32), encoded.starts
        marked <<= 1
        if encoded.masked is not None:
            marked[encoded.masked] |= MASKED
        marked[starts[starts < len(marked)]] |= STARTS_DOCUMENT
        edges = [*starts.tolist(), len(marked)]
        if chunks and not chunks[0].opens:
            edges.insert(0, 0)
        sizes = map(operator.sub, edges[1:], edges)
        lengths = [next(sizes) if isinstance(entry, TextChunk) else -entry for entry in read.entries]
        excluded = [(0, len(marked))] if shard in text.excluded else []
        if not excluded and (records := omitted.get((at.epoch, shard))):
            spans = zip(read.records, itertools.pairwise(edges), strict=True)
            excluded = [span for record, span in spans if record in records]

        if read.end is not None:
            end = ReaderCursor(at.epoch, at.shards_done, read.end, at.tokens + len(marked))
        elif at.shards_done + 1 < len(shards):
            end = ReaderCursor(at.epoch, at.shards_done + 1, FileCursor(), at.tokens + len(marked))
        else:
            end = ReaderCursor(at.epoch + 1)
        report = BlockReport(
            reader,
            lengths,
            end,
            answers=_answers(encoded),
            continues=bool(chunks) and not chunks[-1].closes,
            excluded=excluded,
            text_bytes=encoded.text_bytes,
            lost_bytes=encoded.lost_bytes,
        )
        return TokenBlock(report, marked.tobytes(), shard, read.records)


def _answers(encoded: Encoded) -> list[list[tuple[int, int]]]:
    """Returns `BlockReport.answers`, which is empty for plain text."""
    if encoded.masked is None:
        return []
    found: list[list[tuple[int, int]]] = [[] for _ in encoded.starts]
    for owner, end, size in zip(*(each.tolist() for each in Answers.of(encoded.masked, encoded.starts)), strict=True):
        found[owner].append((end, size))
    for owner, size in encoded.lost.items():
        found[owner].append((NEVER, size))
    return found
