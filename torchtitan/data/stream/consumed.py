"""The records of an epoch that a run had trained on before its stream got the present order. Readers skip them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchtitan.data.documents.reader import ReaderFilter, ShardedText, ShardReader, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.progress import advance


class Segment(NamedTuple):
    """A shard's records from `first` up to the next segment.

    Counted from `first`, record i is consumed if `i < limits[i % len(limits)]`.
    """

    first: int
    limits: Sequence[int]


class BegunShard(NamedTuple):
    start: FileCursor  # every record before it is consumed
    segments: Sequence[Segment]


class ConsumedRecords(NamedTuple):
    """The records of one epoch that were trained on before a migration. Shards are named by their indices."""

    finished: frozenset[int] = frozenset()
    begun: Mapping[int, BegunShard] = {}

    def to_json(self) -> dict[str, Any]:
        begun = [[shard, list(start), [*map(list, segments)]] for shard, (start, segments) in self.begun.items()]
        return {"finished": sorted(self.finished), "begun": begun}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "ConsumedRecords":
        begun = {
            shard: BegunShard(FileCursor(*start), [Segment(*each) for each in segments])
            for shard, start, segments in saved["begun"]
        }
        return cls(frozenset(saved["finished"]), begun)

    def remainder_of(self, text: ShardedText) -> ShardedText:
        """Returns the text without the consumed records of begun shards. Finished shards go to no reader."""

        def open_shard(shard: int, start: FileCursor) -> ShardReader:
            if (begun := self.begun.get(shard)) is None:
                return text.open(shard, start)
            start = start if start.records else begun.start
            return _SkippingReader(text.open(shard, start), start.records, begun.segments)

        return text._replace(open=open_shard)


class _SkippingReader(ReaderFilter):
    def __init__(self, whole: ShardReader, first_record: int, segments: Sequence[Segment]) -> None:
        super().__init__(whole)
        self._first_record, self._segments = first_record, segments

    def __iter__(self) -> Iterator[TextChunk]:
        segments = list(reversed(self._segments))  # the present one is last
        for record, chunk in enumerate(self._whole, self._first_record):
            while len(segments) > 1 and segments[-2].first <= record:
                segments.pop()
            first, limits = segments[-1]
            if record - first < limits[(record - first) % len(limits)]:
                advance()
            else:
                yield chunk
