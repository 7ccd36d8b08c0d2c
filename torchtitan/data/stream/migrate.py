"""Turns the position of a stream that an earlier release saved into one of today's, from which nothing is missed.

Version 1 read a stream in lanes, one for each sample of the batch. It divided every shard into parts, by taking each
nth record. Each epoch put all parts in an order, and the lanes took them in rounds, one each. A lane's position is its
round, the start of its shuffle buffer in its part, and how many documents of that buffer it had begun. So arithmetic
alone tells which records came before the buffers. Today's stream skips those, and the buffers come again.

Version 2 gave conversations with tools other tokens than they get now, so its buffer cannot be packed as it was.
"""

import collections
import contextlib
import glob
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from torchtitan.data.chat.migrate import first_form
from torchtitan.data.chat.records import MESSAGES, Conversation
from torchtitan.data.documents.reader import ShardedText, trimmed
from torchtitan.data.documents.records import FileCursor, clean
from torchtitan.data.files.listing import ARROW, JSON, PARQUET, TABLE, TEXT, files_at, kind_of
from torchtitan.data.files.migrate import old_files
from torchtitan.data.indexed.shuffle import sequences_for, source_seed
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.data.stream.assignment import assign_shards
from torchtitan.data.stream.chat_schedule import ChatSchedule, _Packed, _Packing
from torchtitan.data.stream.consumed import BegunShard, ConsumedRecords, Segment
from torchtitan.data.stream.schedule import StreamPosition
from torchtitan.errors import RunError, count_of
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.redaction import public
from torchtitan.runtime.keyed_seeds import derive_seed
from torchtitan.storage.errors import error_for, short_message
from torchtitan.storage.locations import is_url
from torchtitan.storage.text import decoded
from torchtitan.tokenizer.chat.conversation import has_empty_turn

_UNEVEN_SHARE = 0.02  # of an epoch's parts, that could fall into a round with those of another epoch
_FEW_SHARDS = 256  # with fewer, Parquet files were divided into their row groups
# In a tiny corpus, one lane may be thousands of epochs ahead of another. The epochs after these are given whole.
_MOST_EPOCHS = 16
_ALL = 2**62  # the limit of a finished part
_HUB_PREFIX = re.compile(r"^(hf://datasets/[^/]+/[^/]+|\w+://.*?/datasets/[^/]+/[^/]+/resolve/[^/]+)/")


def is_old_stream(entry: Mapping[str, Any]) -> bool:
    """Whether a source's entry in a checkpoint has lanes, or a buffer of conversations that version 2 packed."""
    return "lanes" in entry or any(len(packing) == 2 for packing in entry.get("stream", {}).get("packings", ()))


def migrate_stream(
    name: str, entry: Mapping[str, Any], text: ShardedText, old: "Version1Shards | None"
) -> dict[str, Any]:
    """Returns what `StreamSource` resumes from, for an entry that `is_old_stream`.

    An entry with lanes needs `old`, and the keys "order" and "seed_index".
    """
    if "lanes" in entry:
        assert old is not None
        return _from_lanes(name, entry, text, old.locate())
    return _from_cut_conversations(name, entry["stream"], text)


class OldShard(NamedTuple):
    """Where a shard of version 1 lies in today's text."""

    shard: int | None  # None if its file is left out now
    first_record: int | None = 0  # None if today's reader may number the records otherwise
    is_one_document: bool = False


class Version1Shards(NamedTuple):
    identity: str  # the `ShardedText.identity` that the checkpoint knows
    locate: Callable[[], Sequence[OldShard]]  # may open every file, so only the rank that migrates calls it

    @classmethod
    def of(cls, spec: SourceSpec, text: ShardedText) -> "Version1Shards":
        """`text` is the source as it is opened today, with its plain text files in pieces."""
        is_copy = spec.hub_dataset and (
            spec.title_field or any(kind_of(Path(name)) not in (TEXT, TABLE) for name in text.names)
        )
        if not (spec.name in REGISTERED or spec.is_remote or is_copy):
            return cls(text.identity, lambda: [OldShard(shard) for shard in range(len(text.sizes))])
        with _reporting_errors(spec):
            found = _plugin_shards(spec, text) if spec.name in REGISTERED else _dataset_shards(spec, text)
        return cls(found.identity, _reporting_errors(spec)(found.locate))


@contextlib.contextmanager
def _reporting_errors(spec: SourceSpec) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # `datasets` raises nothing narrower
        message = f"Cannot tell how this run first divided {spec.label}: {short_message(error)}. Check {spec.path_key}."
        raise error_for(error, message) from None


def _plugin_shards(spec: SourceSpec, text: ShardedText) -> Version1Shards:
    from torchtitan.data.remote import iterables

    files = files_at(spec.path, None) if spec.path and not is_url(spec.path) else []
    loaded = iterables.load_registered(spec)
    if not hasattr(loaded, "num_shards"):
        identity = iterables.identity_by_excerpt(spec, iterables.first_texts(text), 1, files)
        return Version1Shards(identity, lambda: [OldShard(0)])
    identity, counts = _identity_and_row_groups(spec, loaded, files, reshards=True)
    return Version1Shards(identity, lambda: _within_iterable(counts()))


def _dataset_shards(spec: SourceSpec, text: ShardedText) -> Version1Shards:
    """Version 1 read the hub, URLs and local copies of datasets through `datasets`, whose shards it took."""
    import datasets
    import fsspec

    from torchtitan.data.remote import hub, iterables, urls

    iterables.configure_datasets()
    local: list[Path] = []
    if name := spec.hub_name:
        builder, split = hub.dataset_builder(spec, name), name.split
    else:
        assert spec.path
        if not is_url(spec.path):
            local = old_files(spec, spec.hub_dataset, duplicates=True)
        patterns = [glob.escape(str(file)) for file in local] or urls.numbered(spec.path)
        first = local[0] if local else PurePosixPath(urlsplit(patterns[0]).path)
        if kind_of(first) == TEXT and not local:
            with fsspec.open(patterns[0], "rb", compression="infer") as file:
                document = clean(trimmed(decoded(io.BytesIO(file.read())).read()), "the text")
            shards = [OldShard(shard, None, is_one_document=True) for shard in _indices_in(text, patterns)]
            return Version1Shards(iterables.identity_by_excerpt(spec, [document], len(patterns), []), lambda: shards)
        options = _builder_options(first, spec.text_field)
        with iterables.listed_files_exist():
            builder, split = datasets.load_dataset_builder(kind_of(first), data_files=patterns, **options), "train"

    with iterables.listed_files_exist():
        dataset = builder.as_streaming_dataset(split)
    identity, counts = _identity_and_row_groups(spec, dataset, local, reshards=not local)
    if not text.has_sizes:  # `datasets` reads it today as well
        return Version1Shards(identity, lambda: _within_iterable(counts()))
    files, is_by_line = (
        [*map(str, builder.config.data_files[split])],
        getattr(builder.config, "sample_by", "") == "line",
    )
    return Version1Shards(identity, lambda: _within_files(text, files, counts(), is_by_line))


def _within_files(text: ShardedText, files: Sequence[str], counts: Sequence[int], is_by_line: bool) -> list[OldShard]:
    """Returns where the old shards lie in today's text. `counts` has how many of them each file made."""
    shards = []
    for url, shard, count in zip(files, _indices_in(text, files), counts, strict=True):
        kind = kind_of(PurePosixPath(urlsplit(url).path if is_url(url) else url))
        if count != 1:
            shards += [OldShard(shard, row) for row in _first_rows(url)]
        elif kind in (JSON, PARQUET, ARROW) or is_by_line:
            shards.append(OldShard(shard))
        else:  # pandas and our reader disagree on a table's blank rows
            shards.append(OldShard(shard, None, is_one_document=kind == TEXT))
    return shards


def _builder_options(first: PurePosixPath | Path, text_field: str) -> dict[str, Any]:
    if kind_of(first) == TABLE:
        separator = "," if ".csv" in first.name.lower() else "\t"
        return {"sep": separator, "converters": {text_field: str}, "keep_default_na": False}
    return {"sample_by": "document"} if kind_of(first) == TEXT else {}


def _identity_and_row_groups(
    spec: SourceSpec, dataset: Any, files: Sequence[Path], reshards: bool
) -> tuple[str, Callable[[], list[int]]]:
    """Returns the old identity, and a function that counts the shards that version 1 made of each of the dataset's."""
    from torchtitan.data.remote import iterables

    count, divided = dataset.num_shards, dataset
    if reshards and count < _FEW_SHARDS and hasattr(dataset, "reshard"):
        divided = dataset.reshard()

    def counts() -> list[int]:
        if divided.num_shards == count:
            return [1] * count
        return [dataset.shard(count, shard).reshard().num_shards for shard in range(count)]

    excerpt = iterables.first_texts(iterables.iterable_text(spec, divided))
    return iterables.identity_by_excerpt(spec, excerpt, divided.num_shards, files), counts


def _within_iterable(counts: Sequence[int]) -> list[OldShard]:
    """Returns where the old shards lie in an iterable dataset, which does not tell the first row of a row group."""
    return [OldShard(shard, 0 if count == 1 else None) for shard, count in enumerate(counts) for _ in range(count)]


def _first_rows(url: str) -> list[int]:
    """Returns the row at which each row group of a Parquet file begins."""
    import fsspec
    import pyarrow.parquet as pq

    with fsspec.open(url, "rb") as file:
        metadata = pq.read_metadata(file)
    advance()
    rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return [*itertools.accumulate(rows, initial=0)][:-1]


def _indices_in(text: ShardedText, files: Sequence[str]) -> list[int | None]:
    """Returns the shard of each file in today's text, or None for one that it lacks."""

    def by_name(names: Sequence[str]) -> dict[str, list[int]]:
        found = collections.defaultdict(list)
        for index, name in enumerate(names):
            name = public(name).removeprefix("file://")
            found[unquote(_HUB_PREFIX.sub("", name)) if is_url(name) else os.path.abspath(name)].append(index)
        return found

    today, shards = by_name(text.names), dict[int, int]()
    for name, indices in by_name(files).items():
        if len(indices) == len(today[name]):  # several URLs may differ only in their queries
            shards.update(zip(indices, today[name], strict=True))
    return [shards.get(index) for index in range(len(files))]


class _Lane(NamedTuple):
    round: int
    buffer: FileCursor  # where its shuffle buffer begins
    begun: int  # documents of that buffer
    skipped: int  # records with no text


class _PartProgress(NamedTuple):
    cursor: FileCursor = FileCursor()  # the part's records before it were given
    repeats: int = 0  # documents after it that were given too, wholly or in part


def _from_lanes(name: str, entry: Mapping[str, Any], text: ShardedText, old: Sequence[OldShard]) -> dict[str, Any]:
    lanes = [
        _Lane(round_number, FileCursor(*buffer), document + 1 if token else document, skipped)
        for round_number, buffer, document, token, skipped in entry["lanes"]
    ]
    order = entry["order"]
    seed = source_seed(order["debug.seed"], entry["seed_index"]) if order["data.shuffle"] else None
    epochs = _progress_by_epoch(lanes, len(old), seed)

    old_indices = collections.defaultdict(list)
    for index, each in enumerate(old):
        if each.shard is not None and each.shard not in text.excluded:
            old_indices[each.shard].append(index)
    consumed, repeats, restarted = {}, 0, list[int]()
    for epoch, progress in epochs.items():
        finished, begun = set(text.excluded), {}
        for shard, indices in old_indices.items():
            shards, parts = [old[index] for index in indices], [progress[index] for index in indices]
            if shards[0].is_one_document:
                parts = [parts[0][:1]]  # the other parts were empty
            flat = [part for each in parts for part in each]
            if all(part.cursor.records >= (1 if shards[0].is_one_document else _ALL) for part in flat):
                finished.add(shard)
                continue
            repeats += sum(part.repeats for part in flat)
            if not any(part.cursor.records for part in flat):
                continue
            if shards[0].first_record is None:
                restarted.append(sum(map(_least_records_given, parts)))
            else:
                begun[shard] = _begun_shard(shards, parts)
        consumed[str(epoch)] = ConsumedRecords(frozenset(finished), begun).to_json()

    message = (
        f"{name} was begun in version 1, and goes on in today's order. No document of its epoch is missed. "
        f"{repeats:,} documents from its shuffle buffers come again"
    )
    if restarted:
        message += (
            f", and so do at least {count_of(sum(restarted), 'earlier document')} of "
            f"{count_of(len(restarted), 'shard')} whose rows cannot be matched"
        )
    if left_out := sum(each.shard is None for each in old):
        message += (
            f". {left_out:,} of its shards are held out or are no part of its training split, and are left out from "
            "here on. The model may have seen them, so scores on them may be too good"
        )
    logger.warning(f"{message}.")
    return {"epoch": min(epochs), "skipped": sum(lane.skipped for lane in lanes), "consumed": consumed}


def _least_records_given(parts: Sequence[_PartProgress]) -> int:
    """Counts an old shard's records that came before the shuffle buffers. Part i of n has records i, i + n, and so on.

    The position does not say how long a finished part was, so that counts only as far as any other is known to go.
    """
    limits = [part.cursor.records for part in parts]
    furthest = max((limit for limit in limits if limit < _ALL), default=0)
    return sum(len(range(index, min(limit, furthest), len(parts))) for index, limit in enumerate(limits))


def _progress_by_epoch(lanes: Sequence[_Lane], shards: int, seed: int | None) -> dict[int, list[list[_PartProgress]]]:
    """Returns the progress in each part of each shard, from the slowest lane's epoch to that of the fastest."""
    count = len(lanes)
    per_shard = next(
        parts
        for parts in itertools.count(1)
        if min(shards * parts % count, -shards * parts % count) <= _UNEVEN_SHARE * shards * parts
    )
    per_epoch = shards * per_shard

    def rotation(round_number: int) -> int:
        return derive_seed("seat", round_number) % count if round_number else 0

    present = [
        (lane.round * count + (index + rotation(lane.round)) % count) // per_epoch for index, lane in enumerate(lanes)
    ]
    epochs = {}
    for epoch in range(min(present), max(present) + 1)[:_MOST_EPOCHS]:
        progress = epochs[epoch] = [[_PartProgress()] * per_shard for _ in range(shards)]
        turns = range(epoch * per_epoch, (epoch + 1) * per_epoch)
        for turn, part in zip(turns, sequences_for(turns, per_epoch, seed).tolist(), strict=True):
            round_number, seat = divmod(turn, count)
            lane = lanes[(seat - rotation(round_number)) % count]
            if lane.round > round_number:
                progress[part // per_shard][part % per_shard] = _PartProgress(FileCursor(_ALL))
            elif lane.round == round_number:
                progress[part // per_shard][part % per_shard] = _PartProgress(lane.buffer, lane.begun)
    return epochs


def _begun_shard(shards: Sequence[OldShard], parts: Sequence[Sequence[_PartProgress]]) -> BegunShard:
    """`parts` has those of each of the old `shards` that one of today's is made of."""
    segments, start = list[Segment](), None
    for shard, own in zip(shards, parts, strict=True):
        assert shard.first_record is not None
        limits = [part.cursor.records for part in own]
        is_uniform = set(limits) in ({0}, {_ALL})
        if not (is_uniform and segments and segments[-1].limits == limits[:1]):
            segments.append(Segment(shard.first_record, limits[:1] if is_uniform else limits))
        if start is None and min(limits) < _ALL:
            earliest = own[limits.index(min(limits))].cursor
            start = earliest._replace(records=shard.first_record + earliest.records)
    assert start is not None
    return BegunShard(start, segments)


def _from_cut_conversations(name: str, saved: dict[str, Any], text: ShardedText) -> dict[str, Any]:
    """Migrates a position whose buffer was packed before a long conversation kept its whole turns."""
    position = StreamPosition.from_json(saved)
    if all(map(_has_same_tokens, _documents_near(position, text))):
        # The third number is `whole_turns`, which version 2 did not have.
        return saved | {"packings": [each if len(each) == 3 else [*each, 0] for each in position.packings]}
    # Even a block may end elsewhere now, so each reader goes back to the start of its own.
    earlier = sum(entries for _, entries in position.readers)
    samples = sum(packing[1] for packing in position.packings)
    logger.warning(
        f"Conversations of {name}, such as those with tools, now get other tokens than in this run's release. So that "
        f"none is missed, those of its last {samples:,} samples ({position.token:,} tokens) come again, and "
        f"{earlier:,} earlier ones. Any of those that are left out are counted again."
    )
    readers = [(cursor, 0) for cursor, _ in position.readers]
    position = position._replace(token=0, packings=(), readers=readers, epoch_tokens=0)
    return position.to_json() | {"consumed": {str(position.epoch): ConsumedRecords().to_json()}}


class CutAnywhereSchedule(ChatSchedule):
    """Packs as version 2 did, with as much of a long conversation as fits. No job trains in it."""

    def _pack(self, packings: Sequence[_Packing]) -> _Packed:
        packed = super()._pack([each._replace(whole_turns=0) for each in packings])
        return packed._replace(lengths=packed.fit.whole.clip(max=packed.sample_len))


def with_first_shards(saved: Mapping[str, Any], shards: int) -> dict[str, Any]:
    """Returns a position whose epoch keeps to so many shards, in a stream that has since gained others."""
    return {**saved, "deal": [*saved["deal"][:2], shards], "epoch_tokens": 0}


def _documents_near(position: StreamPosition, text: ShardedText) -> Iterator[str]:
    """Yields every document that can be in the position's buffer, or before that in a reader's block."""
    assignment = assign_shards(text.sizes, position.assignment_key, position.epoch, len(position.readers))
    for (cursor, entries), shards in zip(position.readers, assignment.shards, strict=True):
        if cursor.epoch == position.epoch:
            starts = itertools.chain([cursor.file], itertools.repeat(FileCursor()))
            chunks = itertools.chain.from_iterable(map(text.open, shards[cursor.shards_done :], starts))
            yield from itertools.islice((chunk.text for chunk in chunks if chunk.text), entries + position.shuffle.size)
            advance()


def _has_same_tokens(document: str) -> bool:
    """Whether version 2 surely encoded it as we do, which holds for a conversation of plain turns."""
    if not isinstance(document, Conversation):
        return True
    variables = document.variables()
    messages = variables.pop(MESSAGES)
    is_plain = all(
        message.keys() == {"role", "content"} and message["role"] in ("system", "user", "assistant")
        for message in messages
    )
    if variables or not is_plain or has_empty_turn(messages):
        return False
    return json.loads(first_form(document)) == {MESSAGES: messages}
