"""Reads parts of tensors from our own files: only the blocks that hold them, each checked before it is used."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from torchtitan.checkpoint.format.index import FileContents, ShardFile, ShardIndex, ShardRecord, padded
from torchtitan.checkpoint.format.manifest import Damaged, bad_sectors_as_damage
from torchtitan.checkpoint.tensors import Box, TensorShard, TensorShards, as_array, overlapping
from torchtitan.errors import InputError, RunError
from torchtitan.progress import advance
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import ReadableFolder, ReadInto

READ_BYTES = 2**24  # about the most that one request asks for, and that a load holds besides the tensors
_DIGEST_BYTES = 8


class _RowRead(NamedTuple):
    """Names rows of one record, and the shard that wants some of them."""

    span: range  # the bytes of the file to check
    values: range  # those of them that are the rows
    box: Box
    dtype: torch.dtype
    shard: TensorShard


class _ShardFileReader:
    def __init__(self, name: str, entry: ShardFile, forms: np.ndarray) -> None:
        """`forms` has the form of each record in turn."""
        self.name, self.entry, self._forms = name, entry, forms
        self._table: np.ndarray | None = None

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """These are the offsets of the records, and then that of the checksum table."""
        lengths = padded(np.array([record.length for record in self.entry.records], dtype=np.int64))
        return np.concatenate([[0], lengths[self._forms].cumsum()])

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """These are the offsets of the blocks, and then that of the checksum table. Each record begins a block."""
        counts = -(-np.diff(self.offsets) // self.entry.block_bytes)
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.append(np.repeat(self.offsets[:-1], counts) + within * self.entry.block_bytes, self.offsets[-1])

    def read(self, folder: ReadableFolder, spans: Sequence[range]) -> Iterator[np.ndarray]:
        """Yields the bytes of each span. The spans come in the file's order. No block is read twice."""
        firsts = (np.searchsorted(self._edges, [span.start for span in spans], "right") - 1).tolist()
        stops = np.searchsorted(self._edges, [span.stop for span in spans], "left").tolist()
        edges, held, content = self._edges, range(0), np.empty(0, np.uint8)
        with folder.ranges(self.name) as read_into:
            for number, span in enumerate(spans):
                if stops[number] > held.stop:
                    first, stop = firsts[number], stops[number]
                    for later in range(number + 1, len(spans)):  # neighbours share a request
                        if firsts[later] > stop or edges[stops[later]] - edges[first] > READ_BYTES:
                            break
                        stop = stops[later]
                    kept = content[edges[first] - edges[held.start] :]
                    content = np.empty(edges[stop] - edges[first], np.uint8)
                    content[: len(kept)] = kept
                    self._fetch(folder, read_into, range(max(first, held.stop), stop), content[len(kept) :])
                    held = range(first, stop)
                yield content[span.start - edges[held.start] :][: len(span)]

    def _fetch(self, folder: ReadableFolder, read_into: ReadInto, blocks: range, content: np.ndarray) -> None:
        damage = Damaged(f"{folder / self.name} does not match its checksum")
        if self._table is None:
            table = np.empty((len(self._edges) - 1) * _DIGEST_BYTES, np.uint8)
            read_into(int(self._edges[-1]), table.data)
            if xxhash.xxh3_128_hexdigest(table.data) != self.entry.table_checksum:
                raise damage
            self._table = table.view(">u8")
        edges = self._edges[blocks.start : blocks.stop + 1].tolist()
        read_into(edges[0], content.data)
        for block, start, stop in zip(blocks, edges, edges[1:], strict=False):
            if xxhash.xxh3_64_intdigest(content[start - edges[0] : stop - edges[0]].data) != int(self._table[block]):
                raise damage
        advance()


class _FileGroup:
    """Holds the files that list the same tensors."""

    def __init__(self, contents: FileContents, files: Mapping[str, ShardFile]) -> None:
        forms = np.array([form for _, form in contents.tensors])
        self.files = [_ShardFileReader(name, entry, forms) for name, entry in files.items()]
        self._boxes: dict[int, np.ndarray] = {}

    def boxes(self, form: int) -> np.ndarray:
        if form not in self._boxes:
            self._boxes[form] = as_array([file.entry.records[form][:2] for file in self.files])
        return self._boxes[form]


class ShardSource:
    """Raises `Damaged` from a read, before any of the damaged bytes reach a tensor."""

    def __init__(self, folder: ReadableFolder, index: ShardIndex) -> None:
        self._folder = folder
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._places: dict[str, list[tuple[_FileGroup, int, int]]] = defaultdict(list)  # with the position and the form
        for contents, files in index.items():
            group = _FileGroup(contents, files)
            types = [(getattr(torch, dtype), torch.Size(shape)) for dtype, shape in contents.types]
            for position, (name, form) in enumerate(contents.tensors):
                self.dtypes[name], self.shapes[name] = types[form]
                self._places[name].append((group, position, form))

    def read(self, shards: TensorShards) -> None:
        for file, wanted in self._plan(shards).items():
            wanted.sort(key=lambda rows: rows.span.start)
            path = self._folder / file.name
            # Not wrong input, whatever it is: the file was there, and of its full length, when the folder was opened.
            with reported_as(RunError, f"Cannot read {path}"), bad_sectors_as_damage(self._folder, file.name):
                contents = file.read(self._folder, [rows.span for rows in wanted])
                for rows, content in zip(wanted, contents, strict=True):
                    values = torch.from_numpy(content[rows.values.start - rows.span.start :][: len(rows.values)])
                    rows.shard.take(rows.box, values.view(rows.dtype).view([*map(len, rows.box)]))

    def _plan(self, shards: TensorShards) -> dict[_ShardFileReader, list[_RowRead]]:
        plan: dict[_ShardFileReader, list[_RowRead]] = defaultdict(list)
        search = functools.cache(lambda group, form, box: overlapping(group.boxes(form), box))
        for name, shard in shards.items():
            covered = 0
            for group, position, form in self._places[name]:
                numbers, elements = search(group, form, shard.box)
                covered += elements
                for file in map(group.files.__getitem__, numbers):
                    span = range(*file.offsets[position : position + 2].tolist())
                    plan[file] += _rows_of(file.entry.records[form], span, self.dtypes[name], shard)
            if covered != shard.values.numel():
                raise InputError(f"{self._folder} holds only some of {name}.")
        return plan


def _rows_of(record: ShardRecord, span: range, dtype: torch.dtype, shard: TensorShard) -> Iterator[_RowRead]:
    """`span` is the record's bytes. Its first and last rows take what surrounds them, so that all are checked."""
    box, begin = record.box, span.start + record.header
    if not box:
        yield _RowRead(span, range(begin, begin + dtype.itemsize), box, dtype, shard)
        return
    stored, row_bytes = box[0], math.prod(map(len, box[1:])) * dtype.itemsize
    wanted = _overlap(stored, shard.box[0])
    if len(box) > 2 and (inner := _overlap(box[1], shard.box[1])) != box[1]:
        # Of stacked experts, FSDP and TP often want only some rows of each.
        for index in wanted:
            first = begin + (index - stored.start) * row_bytes + (inner.start - box[1].start) * row_bytes // len(box[1])
            values = range(first, first + len(inner) * row_bytes // len(box[1]))
            yield _RowRead(values, values, (range(index, index + 1), inner, *box[2:]), dtype, shard)
        return
    height = max(1, READ_BYTES // row_bytes)
    for rows in (wanted[first : first + height] for first in range(0, len(wanted), height)):
        values = range(begin + (rows.start - stored.start) * row_bytes, begin + (rows.stop - stored.start) * row_bytes)
        start = span.start if rows.start == stored.start else values.start
        stop = span.stop if rows.stop == stored.stop else values.stop
        yield _RowRead(range(start, stop), values, (rows, *box[1:]), dtype, shard)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
