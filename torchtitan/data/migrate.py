"""Opens the positions that earlier releases saved, and rewrites them in today's form.

A position counts in the tokens as its run read them, and stays valid only while they are read the same way. So this
also finds each source's `SourceOverrides`: the files that it lists, whether it divides long text files, and how it
hashes conversations for `validation.split`. They are marked in the run's listings for later resumes.
No file is changed.

    Version   What differed
    1         One fingerprint stood for all sources, which had no names. Streams had lanes (`stream/migrate.py`).
    1, 2      A folder's files were not told apart by split, .xz and .bz2 were not read, and loss masks were ignored.
              The files that a run missed so are its *late files*, which follow the others from its next epoch on.
    2         Conversations with tools, reasoning or weights had other tokens (`chat/migrate.py`).
    2         A long conversation was cut anywhere, and `validation.split` hashed another text of conversations.
    1 to 3    A long text file was divided into pieces when streamed or split, and each length had its own order.
    1 to 4    A stream had no `consumed` records to skip.
    1 to 5    No source had `omitted` data (`migrate_skips.py`), and every epoch had all of its source's files.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtitan.config.schema import Config, DataConfig
from torchtitan.data.chat.migrate import (
    first_encoder,
    first_form,
    in_first_form,
    same_records,
    sample_of_each,
    with_first_tokens,
)
from torchtitan.data.chat.packing import Packing, flags_to_text
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.listing import files_at
from torchtitan.data.files.migrate import FileChanges, changes_from_old_files
from torchtitan.data.files.selection import AllHeldOutError
from torchtitan.data.indexed.epochs import TokenOrder
from torchtitan.data.indexed.shuffle import source_seed
from torchtitan.data.migrate_skips import LegacySchedule, epochs_of, records_to_json, skipped_records, skipped_tokens
from torchtitan.data.opening import as_plain_files, has_text_files, is_streamed
from torchtitan.data.registry import REGISTERED
from torchtitan.data.remote.discovery import Listings
from torchtitan.data.remote.migrate import without_late_files
from torchtitan.data.saved_position import FORMAT_VERSION, SavedData, SavedMatch, joint_fingerprint, match_sources
from torchtitan.data.schedule import MixturePosition, SampleSchedule, SkippedSamples
from torchtitan.data.source import Source
from torchtitan.data.spec import SourceOverrides, SourceSpec
from torchtitan.data.stream.migrate import (
    CutAnywhereSchedule,
    Version1Shards,
    is_old_stream,
    migrate_stream,
    with_first_shards,
)
from torchtitan.data.stream.schedule import Shuffle
from torchtitan.data.stream.source import StreamSource, stream_fingerprint
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import InputError, count_of
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.log import logger
from torchtitan.redaction import public
from torchtitan.storage.locations import HubName, is_url, user_path
from torchtitan.tokenizer.base import Tokenizer

# The marks in a run's listings. The first is under a local source's address, and the others under their own keys.
OLD_FILES, IN_PIECES, _BY_V2_HASH = {"old_files": True}, {"in_pieces": True}, {"first_sides": True}
_PIECE_SIZE = 2**13
_LAST_WITH_OLD_FILES, _LAST_IN_PIECES = 2, 3
_MOST_GUESSES = 100_000  # at which of the job's sources a position of version 1 had

MigratedEntries = dict[int, dict[str, Any]]  # as JSON values, by the index of each source


def _version(state: Mapping[str, Any]) -> int:
    if state.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            "The checkpoint's position in the data is of another version. Upgrade torchtitan, or add "
            '"dataloader" to checkpoint.exclude_from_loading to start the data afresh.'
        )
    return state["format_version"]


# The position.


def migrate_position(state: dict[str, Any], sources: Sequence[Source], fingerprint: str) -> dict[str, Any]:
    """Returns the state in today's form, but for what `migrate_entries` does. `fingerprint` is the checkpoint's."""
    version, entries = _version(state), state["sources"]
    if version == 1:
        entries = _named_entries(entries, sources, fingerprint)
    if version <= 2:
        entries = [{"whole_turns": False} | entry if entry.get("conversations") else entry for entry in entries]
    other_data = {source.known_fingerprint for source in sources if source.inherited.earlier}
    entries = [  # the saved `contents` are those of the earlier data
        {name: value for name, value in entry.items() if name != "contents" or entry["fingerprint"] not in other_data}
        for entry in entries
    ]
    entries = [{"seed_index": place} | entry for place, entry in enumerate(entries)]
    return state | {"format_version": FORMAT_VERSION, "sources": entries}


def _named_entries(
    entries: Sequence[dict[str, Any]], sources: Sequence[Source], fingerprint: str
) -> list[dict[str, Any]]:
    """Names the entries after those of the sources that have the joint fingerprint. Returns none if none have."""
    for kept in itertools.islice(itertools.combinations(sources, len(entries)), _MOST_GUESSES):
        if joint_fingerprint([source.known_fingerprint for source in kept]) == fingerprint:
            pairs = zip(entries, kept, strict=True)
            return [entry | {"name": source.name, "fingerprint": source.known_fingerprint} for entry, source in pairs]
    return []


def has_lanes(state: Mapping[str, Any]) -> bool:
    """Whether the run that saved it read a stream in the order of version 1."""
    return any("lanes" in entry for entry in state["sources"])


def cut_conversations_anywhere(state: Mapping[str, Any], sources: Sequence[Source], position: MixturePosition) -> bool:
    """Whether the run that saved it had long conversations by `position`, and packed them otherwise than today."""
    figures = (source.metrics(position) for source in sources if source.holds_conversations)
    has_long_ones = any(each.cut_conversations or each.skipped_conversations for each in figures)
    return has_long_ones and _version(state) <= _LAST_WITH_OLD_FILES


def _all_entries(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*state.get("sources", []), *state.get("dropped", [])]


def orders_each_length(state: Mapping[str, Any]) -> bool:
    """Whether the run that saved it gave each length an order of its own."""
    return _version(state) <= _LAST_IN_PIECES or state.get("reshuffles", False)


# The entries whose migration reads data.


def needs_migration(
    state: Mapping[str, Any], match: SavedMatch, sources: Sequence[Source], schedule: SampleSchedule
) -> bool:
    """Whether `migrate_entries` may have work to do."""
    pairs = [(source, entry) for source, entry in zip(sources, match.entries, strict=True) if entry]
    has_old_skips = bool(schedule.skipped_steps) and orders_each_length(state)
    return has_old_skips or any(is_old_stream(entry) or _earlier_data(source, entry) for source, entry in pairs)


def _earlier_data(source: Source, entry: Mapping[str, Any]) -> Any:
    """Returns the corpus or text that the entry counts in, if the source now has another."""
    return source.inherited.earlier if entry["fingerprint"] != source.fingerprint else None


def migrate_entries(
    state: Mapping[str, Any],
    match: SavedMatch,
    step: int,
    sources: Sequence[Source],
    schedule: SampleSchedule,
    config: Config,
    tokenizer: Tokenizer,
    saved_tokenizer: Mapping[str, str] | None,
) -> MigratedEntries:
    """Returns today's entry for each source that `state`, the position as it was saved, knows. It logs what changes."""
    if not needs_migration(state, match, sources, schedule):
        return {}
    old_order = LegacySchedule.replacing(schedule, sources)
    if not orders_each_length(state) or isinstance(schedule, LegacySchedule):  # then the entries mean what they say
        old_order.skipped_steps = []
    old_order.start_from(match.unskipped_position(step))
    migration = _Migration(state, match.position(step), old_order, config, tokenizer, saved_tokenizer)
    pairs = zip(sources, match.entries, strict=True)
    return {source.index: migration.entry_of(source, entry) for source, entry in pairs if entry}


@dataclass
class _Migration:
    state: Mapping[str, Any]
    position: MixturePosition
    old_order: LegacySchedule
    config: Config
    tokenizer: Tokenizer
    saved_tokenizer: Mapping[str, str] | None

    def entry_of(self, source: Source, entry: dict[str, Any]) -> dict[str, Any]:
        if isinstance(source, StreamSource):
            return self._stream(source, entry)
        if not source.corpus:
            return entry
        migrate = self._conversations if source.holds_conversations else self._tokens
        return migrate(source, entry, source.corpus, _earlier_data(source, entry) or source.corpus)

    def _seed(self, entry: Mapping[str, Any]) -> int | None:
        order = self.state["order"]
        return source_seed(order["debug.seed"], entry["seed_index"]) if order["data.shuffle"] else None

    def _reordered_skips(self, source: Source, first: int | None) -> list[SkippedSamples]:
        """Returns the skips that lie past a change of length, or that reach the sample `first` of this length."""
        changes = self.old_order.length_changes(self.position)
        if source.corpus and source.corpus.excluded and _version(self.state) <= _LAST_WITH_OLD_FILES:
            first = self.position.next_sample[source.index]
        return [
            skip
            for skip in self.old_order.skipped
            if (own := skip.indices[source.index])
            and ((changes and skip.steps[-1] >= changes[0].first_step) or (first is not None and own.stop > first))
        ]

    def _tokens(self, source: Source, entry: dict[str, Any], corpus: Corpus, earlier: Corpus) -> dict[str, Any]:
        sample_len, offset, next_epoch = self.position.sample_len, self.position.offset(source.index), None
        if earlier is not corpus:
            order = TokenOrder.of_one_length(earlier.size, sample_len)
            next_epoch = order.epoch_at(offset - 1).end // sample_len if offset else 0
            entry = {"epoch": order.state(offset)} | entry if offset else entry
        if skips := self._reordered_skips(source, next_epoch):
            omitted = skipped_tokens(skips, source.index, earlier.size, self._seed(entry))
            count = sum(high - low for ranges in omitted.values() for low, high in ranges)
            entry = entry | {"omitted": omitted} | _resolved(source, skips, count_of(count, "token"))
        return entry

    def _conversations(self, source: Source, entry: dict[str, Any], corpus: Corpus, earlier: Corpus) -> dict[str, Any]:
        has_other_tokens = earlier is not corpus and not (
            source.inherited.late_files and corpus.only([range(earlier.size)]).fingerprint == earlier.fingerprint
        )
        if earlier is not corpus and not has_other_tokens:
            entry = {"size": earlier.size} | entry
        if not (has_other_tokens or any(skip.indices[source.index] for skip in self.old_order.skipped)):
            return entry
        next_sample, seed, packings = self.position.next_sample[source.index], self._seed(entry), dict[int, Packing]()

        def packing_at(sample_len: int) -> Packing:
            if sample_len not in packings:
                packings[sample_len] = Packing(earlier, sample_len, whole_turns=entry.get("whole_turns", True))
            return packings[sample_len]

        def held_by(samples: range, sample_len: int, epoch: int) -> np.ndarray:
            found = sample_of_each(packing_at(sample_len), epoch, seed)
            return same_records((samples.start <= found) & (found < samples.stop), earlier, corpus)

        present = packing_at(self.position.sample_len)
        epoch, first = next_sample // present.count, None
        if has_other_tokens:
            first = next_sample
        elif earlier is not corpus or (not present.whole_turns and _has_long_ones(earlier, present.sample_len)):
            first = -(-next_sample // present.count) * present.count
        omitted: dict[int, np.ndarray] = {}
        for skip in (skips := self._reordered_skips(source, first)):
            for number, samples in epochs_of(skip.indices[source.index], max(1, packing_at(skip.sample_len).count)):
                omitted[number] = held_by(samples, skip.sample_len, number) | omitted.get(number, False)
        if skips:
            count = sum(int(flags.sum()) for flags in omitted.values())
            entry = entry | _resolved(source, skips, count_of(count, "conversation"))
        if has_other_tokens or epoch in omitted:  # the rest of the epoch is packed anew
            trained = held_by(range(next_sample), present.sample_len, epoch)
            omitted[epoch] = trained | omitted.get(epoch, False)
            anew = {"number": epoch, "packings": [[present.sample_len, 0]]}
            entry = entry | {"epoch": anew, "whole_turns": True, "size": None, "unfiltered": 0}
            if has_other_tokens:
                logger.warning(
                    f"Conversations of {source.name}, such as those with tools, now get other tokens than in this "
                    f"run's release. Its epoch has had {int(trained.sum()):,} of {len(trained):,}, and goes on with "
                    "the others in a new order. None is missed, and none comes again."
                )
        return entry | {"omitted": {str(number): flags_to_text(flags) for number, flags in omitted.items()}}

    def _stream(self, source: StreamSource, entry: dict[str, Any]) -> dict[str, Any]:
        skips = [
            skip
            for skip in self.old_order.skipped
            if skip.indices[source.index].stop > self.position.next_sample[source.index]
        ]
        saved, earlier = entry, _earlier_data(source, entry)
        if earlier and "stream" in entry:
            entry = entry | {"stream": with_first_shards(entry["stream"], len(earlier.sizes))}
        if is_old_stream(entry):
            old = {"order": self.state["order"]} | entry
            entry = entry | {"stream": migrate_stream(source.name, old, source.text, source.inherited.version_1)}
        if not skips:
            return entry
        if "lanes" in saved:
            logger.warning(
                f"data.skip_steps has {_entries(skips)}, whose samples of {source.name} were those of the order of "
                "version 1, which this release cannot repeat. The run skips what those steps have in today's order, "
                "and the documents that were meant may come at another step. To be sure, remove them from the files."
            )
            return entry
        is_reordered = _version(self.state) <= _LAST_WITH_OLD_FILES and bool(source.chat or source.text.excluded)
        if not (is_reordered or earlier):
            return entry
        stream = self._old_stream(source, saved, earlier or source.text)
        skips, omitted = [], collections.defaultdict[tuple[int, int], set[int]](set)
        for skip, records in skipped_records(stream, self.tokenizer, self.old_order, self.position):
            if is_reordered or any(epoch > saved["stream"]["epoch"] for epoch, _ in records):
                skips.append(skip)
                for place, own in records.items():
                    omitted[place] |= own
        if skips:
            entry = entry | _resolved(source, skips, count_of(sum(map(len, omitted.values())), "document"))
            entry["stream"] = entry["stream"] | {"omitted": records_to_json(omitted)}
        return entry

    def _old_stream(self, source: StreamSource, entry: Mapping[str, Any], text: ShardedText) -> StreamSource:
        """Returns the stream at its saved position, as its release would have gone on with it."""
        data, chat = self.config.data.model_copy(update={"max_lost_fraction": 1.0}), source.chat
        if is_first := bool(chat) and _version(self.state) <= _LAST_WITH_OLD_FILES:
            text, chat = in_first_form(text), first_encoder(self.tokenizer, self.saved_tokenizer, data)
        stream = StreamSource(
            source.name, source.index, text._replace(excluded=frozenset()), chat, self.tokenizer, data
        )
        stream.start_from(entry["stream"], self._seed(entry) or 0)
        if is_first:
            shuffle = Shuffle(self._seed(entry), data.shuffle_buffer)
            stream.schedule = CutAnywhereSchedule(stream.name, stream.schedule.assigner, shuffle, stream.position, 1.0)
        return stream


def _has_long_ones(corpus: Corpus, sample_len: int) -> bool:
    """Whether today's packing cuts or skips a conversation, and so differs from that of version 2."""
    tally = Packing(corpus, sample_len).tally
    return bool(tally.cut or tally.skipped)


def _entries(skips: Sequence[SkippedSamples]) -> str:
    return ", ".join(map(as_entry, skipped_steps(step for skip in skips for step in skip.steps)))


def _resolved(source: Source, skips: Sequence[SkippedSamples], what: str) -> dict[str, Any]:
    """Says that the source omits `what` in place of those skips, and returns the part of its entry that records it."""
    logger.warning(
        f"data.skip_steps has {_entries(skips)}, and {source.name} now has another order than this run's release gave "
        f"it. The run leaves out the {what} that those steps had in that order, wherever the epoch now has them."
    )
    return {"resolved_steps": sorted({step for skip in skips for step in skip.steps})}


# The overrides of each source.


class _Candidate(NamedTuple):
    """One way in which a run may have opened a source."""

    spec: SourceSpec  # with the late files
    first: SourceSpec | None = None  # without them, if there are any
    late: Sequence[str] = ()
    changes: FileChanges | None = None


def pieces_key(spec: SourceSpec) -> str:
    return f"in pieces: {spec.public_address}"


def _sides_key(spec: SourceSpec) -> str:
    return f"first sides: {spec.public_address}"


def _overridden(spec: SourceSpec, **changes: Any) -> SourceSpec:
    return replace(spec, overrides=spec.overrides._replace(**changes))


def _with_old_files(spec: SourceSpec, changes: FileChanges, late: Sequence[Path] = ()) -> SourceSpec:
    files = [*changes.old, *late]
    return _overridden(spec, files=files, excluded=changes.excluded, piece_size=_PIECE_SIZE, masks_in_fingerprint=False)


def spec_in_run(spec: SourceSpec, data: DataConfig, listings: Listings) -> SourceSpec:
    """Returns a held-out set as a run's listings record it. It gains no late files, so its scores stay comparable."""
    spec = spec.with_listings(listings)
    return _marked(replace(spec, listing=without_late_files(spec.listing)[0]), data, listings)


def _marked(spec: SourceSpec, data: DataConfig, listings: Listings) -> SourceSpec:
    overrides = SourceOverrides(
        piece_size=_PIECE_SIZE if pieces_key(spec) in listings else 0,
        hashed_text=first_form if _sides_key(spec) in listings else None,
    )
    spec = replace(spec, overrides=overrides)
    if listings.get(spec.address) == OLD_FILES and (changes := _changes_from_old_listing(spec, data)):
        return _with_old_files(spec, changes)
    return spec


def open_resumed_sources(
    specs: Sequence[SourceSpec],
    names: Sequence[str],
    data: DataConfig,
    tokenizer: Tokenizer,
    saved: SavedData,
    listings: Listings,
    open_source: Callable[[int, SourceSpec], Source],
) -> list[Source]:
    """Opens each source with the overrides that `saved` needs, and marks those in `listings`.

    `open_source` takes a source's index, and its spec with the overrides to try.
    """
    entries = _all_entries(saved.state)
    known = {entry.get("fingerprint") for entry in entries}
    # Version 2 saved nothing but its counts for cached conversations. A dropped entry may still be such a one.
    may_have_first_tokens = any(each.get("conversations") and not {"stream", "epoch"} & each.keys() for each in entries)

    def open_one(index: int, with_lanes: bool) -> Source:
        def open_as_saved(spec: SourceSpec) -> Source:
            """Opens the source, and finds the fingerprint that an earlier release gave the same files."""
            source = open_source(index, spec)
            inherited, corpus = source.inherited, source.corpus
            if with_lanes and source.text and not spec.fim:
                old = inherited.version_1 = Version1Shards.of(spec, source.text)
                inherited.fingerprint = stream_fingerprint(source.text._replace(identity=old.identity), tokenizer)
            elif may_have_first_tokens and corpus and corpus.holds_conversations and corpus.fingerprint not in known:
                first = with_first_tokens(corpus, tokenizer, saved.tokenizer_files, data)
                if first and first.fingerprint in known:
                    inherited.earlier, inherited.fingerprint = first, first.fingerprint
            return source

        def open_known(candidate: _Candidate) -> Source | None:
            if candidate.first and _version(saved.state) > _LAST_WITH_OLD_FILES:  # it may have the late files already
                source = open_source(index, candidate.spec)
                if source.known_fingerprint in known:
                    source.inherited.late_files = candidate.late
                    return source
            try:
                first = open_as_saved(candidate.first or candidate.spec)
            except InputError as error:  # then these are not the files that the run began with
                if isinstance(error, AllHeldOutError):
                    raise
                return None
            if first.known_fingerprint not in known and _version(saved.state) > 1:  # version 1 has only a joint one
                return None
            if not (candidate.first and saved.takes_late_files):
                return first
            source, earlier = open_source(index, candidate.spec), first.inherited.earlier or first.data
            source.inherited = replace(
                first.inherited, fingerprint=first.known_fingerprint, earlier=earlier, late_files=candidate.late
            )
            return source

        spec = _overridden(specs[index], piece_size=_PIECE_SIZE) if with_lanes else specs[index]
        if _splits_by_v2_hash(spec, saved):
            listings[_sides_key(spec)] = _BY_V2_HASH
            spec = _overridden(spec, hashed_text=first_form)
        for candidate in _candidates(spec, data, saved, [other for other in specs if other is not specs[index]]):
            if source := open_known(candidate):
                _mark(source, candidate, listings, is_first_resume=_version(saved.state) <= _LAST_WITH_OLD_FILES)
                return source
        return open_as_saved(spec)

    sources = [open_one(index, _may_have_lanes(saved, name)) for index, name in enumerate(names)]
    if any(source.inherited.version_1 for source in sources):  # only the fingerprint tells which of them had lanes
        matched = match_sources(migrate_position(saved.state, sources, saved.fingerprint), sources).entries
        for source, entry in zip(list(sources), matched, strict=True):
            if source.inherited.version_1 and not (entry and "lanes" in entry):
                sources[source.index] = open_one(source.index, with_lanes=False)
            elif source.inherited.version_1 and source.text and has_text_files(source.text):
                listings[pieces_key(specs[source.index])] = IN_PIECES
    return sources


def _may_have_lanes(saved: SavedData, name: str) -> bool:
    """Whether that source may be a stream that was begun in version 1, which kept no names."""
    entries = _all_entries(saved.state)
    named = [entry for entry in entries if entry.get("name") == name]
    return any("lanes" in entry for entry in named or entries)


def _mark(source: Source, candidate: _Candidate, listings: Listings, is_first_resume: bool) -> None:
    """Records in the run's listings how the source was opened, and says what that means for the user."""
    spec, changes = candidate.spec, candidate.changes
    if spec.overrides.piece_size and (has_text_files(source.text) if source.text else spec.split):
        listings[pieces_key(spec)] = IN_PIECES
    if not changes:
        return
    listings[spec.address] = OLD_FILES
    if changes.masked and is_first_resume:
        logger.warning(
            f"From here on, the loss follows the loss masks of {count_of(len(changes.masked), 'file')} of "
            f"{source.name}, such as {changes.masked[0]}. The release that began this run ignored them, so the loss "
            "may change its level. The order of samples stays."
        )
    if changes.refusal:
        logger.warning(
            f"{source.name} goes on with the files that this run began with, since the saved position counts in them. "
            f"A new run would be refused ({changes.refusal})."
        )


def _candidates(
    spec: SourceSpec, data: DataConfig, saved: SavedData, others: Sequence[SourceSpec] = ()
) -> Iterator[_Candidate]:
    """Yields each way in which the run may have opened the source, other than that of a new run."""
    version, marks = _version(saved.state), saved.state.get("listings", {}).values()
    may_return = any(entry["name"] == spec.label for entry in saved.state.get("dropped", []))
    may_have_old_files = version <= _LAST_WITH_OLD_FILES or OLD_FILES in marks or may_return
    if may_have_old_files and (changes := _changes_from_old_listing(spec, data)):
        # A late file that another source names stays with that one, unless this one had it first.
        paths = (other.path for other in others if changes.late and other.path and not other.is_remote)
        elsewhere = {file.resolve() for path in paths for file in files_at(path)}
        own = tuple(file for file in changes.late if file.resolve() not in elsewhere)
        for late in dict.fromkeys([own, tuple(changes.late)]):
            first = _with_old_files(spec, changes) if late else None
            yield _Candidate(_with_old_files(spec, changes, late), first, [*map(str, late)], changes)
    listing, late_urls = without_late_files(spec.listing)
    may_have_pieces = 1 < version <= _LAST_IN_PIECES or IN_PIECES in marks or may_return
    specs = [spec] if late_urls else []
    if may_have_pieces and (spec.split or is_streamed(spec, data)):
        specs.insert(0, _overridden(spec, piece_size=_PIECE_SIZE))
    for each in specs:
        yield _Candidate(each, replace(each, listing=listing) if late_urls else None, [*map(public, late_urls)])


def spec_from_checkpoint(
    spec: SourceSpec, data: DataConfig, saved: SavedData | None, settings: Mapping[str, Any]
) -> SourceSpec:
    """Returns a training source or its held-out side as a checkpoint's run read it, for `eval` and `doctor`.

    They tokenise no training data and so have no fingerprint. The source's path among the checkpoint's `settings`
    chooses between the candidates instead.
    """
    if not saved or spec.held_out:
        return spec
    version, listings = _version(saved.state), saved.state.get("listings", {})
    spec = _marked(replace(spec, listing=without_late_files(spec.listing)[0]), data, listings)
    spec = _overridden(spec, hashed_text=first_form if _splits_by_v2_hash(spec, saved) else None)
    if spec.overrides.files:
        return spec
    paths = [source.get("path") for source in settings.get("data.sources", [])]
    was_trained = _comparable(spec.path) in map(_comparable, paths or [settings.get("training.dataset_path")])
    if was_trained and version <= _LAST_IN_PIECES:
        for each in _candidates(spec, data, saved):
            if version <= _LAST_WITH_OLD_FILES if each.changes else settings.get("validation.split"):
                return each.first or each.spec
    return spec


def _comparable(path: str | None) -> str | None:
    """Returns the same text for every spelling of a local path, and for a URL with any signature."""
    if not path:
        return None
    return public(path) if is_url(path) else str(user_path(path).resolve())


def _splits_by_v2_hash(spec: SourceSpec, saved: SavedData) -> bool:
    """Whether the run held out conversations of that source by the text that version 2 gave them."""
    if not spec.split:
        return False
    if _version(saved.state) == 2:
        return not saved.is_plain_text(spec.label)
    return _sides_key(spec) in saved.state.get("listings", {})


def _changes_from_old_listing(spec: SourceSpec, data: DataConfig) -> FileChanges | None:
    """Returns how a local source differs from what it was in a run that began with `old_files`, if it does."""
    if not spec.path or spec.is_remote or spec.name in REGISTERED:
        return None
    return changes_from_old_files(spec, as_plain_files(spec).hub_dataset or HubName.parse(spec.dataset or ""), data)
