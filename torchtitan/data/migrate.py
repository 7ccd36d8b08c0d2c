"""Opens the positions that earlier releases saved, and rewrites them in today's form.

A position counts in the tokens as its run read them, and stays valid only while they are read the same way. So this
also finds each source's *reading*: the files that it lists, whether it divides long text files, and how it hashes
conversations for `validation.split`. The reading is marked in the run's listings for later resumes, and reaches the
code that opens files through `SourceSpec`. No file is changed.

    Version   What differed
    1         One fingerprint stood for all sources, which had no names. Streams had lanes (`stream/migrate.py`).
    1, 2      A folder's files were not told apart by split, .xz and .bz2 were not read, and loss masks were ignored.
    2         A long conversation was cut anywhere, and `validation.split` hashed another text of conversations.
    1 to 3    A long text file was divided into pieces when streamed or split, and each length had its own order.
    1 to 4    A stream had no `consumed` records to skip.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.source import ConversationSource
from torchtitan.data.files.listing import files_at
from torchtitan.data.files.selection import AllHeldOutError, FileChanges, changes_from_old_files
from torchtitan.data.opening import as_plain_files, has_text_files, is_streamed
from torchtitan.data.registry import REGISTERED
from torchtitan.data.remote.discovery import Listings
from torchtitan.data.saved_position import FORMAT_VERSION, SavedData, SavedMatch, joint_fingerprint, match_sources
from torchtitan.data.schedule import MixturePosition, SampleSchedule, SkippedSamples
from torchtitan.data.source import Source
from torchtitan.data.spec import OLD_FILES, SourceSpec
from torchtitan.data.stream.migrate import Version1Shards, is_old_stream, migrate_stream
from torchtitan.data.stream.source import stream_fingerprint
from torchtitan.errors import InputError, count_of
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.layout.timeline import StepPlan
from torchtitan.log import logger
from torchtitan.redaction import public
from torchtitan.storage.locations import HubName, is_url, user_path
from torchtitan.tokenizer.base import Tokenizer

IN_PIECES = {"in_pieces": True}  # in a run's listings, under `SourceSpec.pieces_key`
_BY_V2_HASH = {"first_sides": True}  # likewise, under `SourceSpec.sides_key`
_LAST_WITH_OLD_FILES, _LAST_IN_PIECES = 2, 3
_MOST_GUESSES = 100_000  # at which of the job's sources a position of version 1 had

StreamPositions = dict[int, dict[str, Any]]  # as JSON values, by the index of each stream among the sources


def _version(state: Mapping[str, Any]) -> int:
    if state.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            "The checkpoint's position in the data is of another version. Upgrade torchtitan, or add "
            '"dataloader" to checkpoint.exclude_from_loading to start the data afresh.'
        )
    return state["format_version"]


# The position.


def migrate_position(state: dict[str, Any], sources: Sequence[Source], fingerprint: str) -> dict[str, Any]:
    """Returns the state in today's form, but for what `migrate_streams` does. `fingerprint` is the checkpoint's."""
    version, entries = _version(state), state["sources"]
    if version == 1:
        entries = _named_entries(entries, sources, fingerprint)
    if version <= 2:
        entries = [{"whole_turns": False} | entry if entry.get("conversations") else entry for entry in entries]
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


def has_old_streams(state: Mapping[str, Any]) -> bool:
    """Whether `migrate_streams` may have work to do."""
    return any(map(is_old_stream, _all_entries(state)))


def migrate_streams(match: SavedMatch, sources: Sequence[Source]) -> StreamPositions:
    """Returns today's position of each stream that has an old one. It reads files, and logs what comes again."""
    return {
        source.index: migrate_stream(
            source.name, {"order": match.state["order"]} | entry, source.text, source.inherited.version_1
        )
        for source, entry in zip(sources, match.entries, strict=True)
        if source.text and entry and is_old_stream(entry)
    }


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


def check_skips(
    state: Mapping[str, Any],
    match: SavedMatch,
    schedule: SampleSchedule,
    position: MixturePosition,
    sources: Sequence[Source],
) -> None:
    """Refuses entries of `data.skip_steps` that lie ahead where the order is no longer that of the run's release.

    `state` is the position as it was saved, and the sources have been restored to `position`.
    """
    if not schedule.skipped:
        return
    steps = set[int]()
    changes = schedule.length_changes(position) if orders_each_length(state) else []
    for source, entry in zip(sources, match.entries, strict=True):
        if entry is None:
            continue
        first = _first_reordered_sample(source, entry, _version(state), position)
        for skipped in schedule.skipped:
            if own := skipped.indices[source.index]:
                is_past_change = bool(source.corpus and changes) and skipped.steps[-1] >= changes[0].first_step
                if is_past_change or (first is not None and own.stop > first):
                    steps.update(skipped.steps)
    if steps:
        raise InputError(
            f"data.skip_steps has {', '.join(map(as_entry, skipped_steps(steps)))}, but from this checkpoint the run "
            "has another order than its earlier release gave it, so the samples that were meant would be trained on. "
            "Remove those entries, and resume until the run has saved a checkpoint. Then find the samples again with "
            "`torchtitan data show`, and add the steps that it names."
        )


def _first_reordered_sample(
    source: Source, entry: Mapping[str, Any], version: int, position: MixturePosition
) -> int | None:
    """Returns the first sample ahead that the run's release may have filled otherwise at this length, if any."""
    taken = position.taken[source.index]
    if "lanes" in entry:
        return taken
    if version > _LAST_WITH_OLD_FILES:
        return None
    if (source.data and source.data.excluded) or (source.text and source.holds_conversations):
        return taken
    if isinstance(source, ConversationSource) and (source.packing.tally.cut or source.packing.tally.skipped):
        return source.next_epoch_start(position)
    return None


class LegacySchedule(SampleSchedule):
    """Gives each length an order of its own, as versions 1 to 3 did. Only `data show` uses it, for their past steps."""

    @classmethod
    def replacing(cls, schedule: SampleSchedule, sources: Sequence[Source]) -> "LegacySchedule":
        return cls(schedule.timeline, schedule.skipped_steps, [source.corpus is not None for source in sources])

    def _enter(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        return self._in_phase(position, plan)

    def _in_phase(self, position: MixturePosition, plan: StepPlan) -> MixturePosition:
        return replace(super()._in_phase(position, plan), shifts=self.beginning.shifts)

    def _count_realignment(self, before: MixturePosition, after: MixturePosition) -> MixturePosition:
        return after

    def _indices_of(self, skipped: SkippedSamples, source: int, position: MixturePosition) -> range:
        is_other_order = self._counts_in_tokens[source] and skipped.window != position.window
        return range(0) if is_other_order else super()._indices_of(skipped, source, position)

    def offset_phases(self, source: int) -> None:
        return None

    def index_phases(self, source: int, position: MixturePosition) -> None:
        return None

    def steps_with(self, source: int, offsets: range, window: int) -> list[int]:
        step = self.unskipped_step(source, offsets.start // window, window)
        return [step] if step else []


# The reading of each source.


def open_resumed_sources(
    specs: Sequence[SourceSpec],
    names: Sequence[str],
    data: DataConfig,
    tokenizer: Tokenizer,
    saved: SavedData,
    listings: Listings,
    open_source: Callable[[int, SourceSpec], Source],
) -> list[Source]:
    """Opens each source with the reading that `saved` counts in, and marks that in `listings`.

    `open_source` takes a source's index, and its spec with the reading to try.
    """

    def open_one(index: int, with_lanes: bool) -> Source:
        def open_reading(spec: SourceSpec) -> Source:
            source = open_source(index, spec)
            if with_lanes and source.text:
                old = source.inherited.version_1 = Version1Shards.of(spec, source.text)
                source.inherited.fingerprint = stream_fingerprint(
                    source.text._replace(identity=old.identity), tokenizer
                )
            return source

        spec = replace(specs[index], in_pieces=True) if with_lanes else specs[index]
        return _open_known_reading(spec, data, saved, listings, open_reading)

    sources = [open_one(index, _may_have_lanes(saved, name)) for index, name in enumerate(names)]
    if any(source.inherited.version_1 for source in sources):  # only the fingerprint tells which of them had lanes
        entries = match_sources(migrate_position(saved.state, sources, saved.fingerprint), sources).entries
        for source, entry in zip(list(sources), entries, strict=True):
            if source.inherited.version_1 and not (entry and "lanes" in entry):
                sources[source.index] = open_one(source.index, with_lanes=False)
            elif source.inherited.version_1 and source.text and has_text_files(source.text):
                listings[specs[source.index].pieces_key] = IN_PIECES
    for source in sources:
        if unread := source.inherited.unread_files:
            others = (spec.path for spec in specs if spec is not specs[source.index] and not spec.is_remote)
            read_elsewhere = {file.resolve() for path in others if path for file in files_at(path)}
            source.inherited.unread_files = [file for file in unread if file.resolve() not in read_elsewhere]
    return sources


def _may_have_lanes(saved: SavedData, name: str) -> bool:
    """Whether that source may be a stream that was begun in version 1, which kept no names."""
    entries = _all_entries(saved.state)
    named = [entry for entry in entries if entry.get("name") == name]
    return any("lanes" in entry for entry in named or entries)


def _open_known_reading(
    spec: SourceSpec,
    data: DataConfig,
    saved: SavedData,
    listings: Listings,
    open_reading: Callable[[SourceSpec], Source],
) -> Source:
    """Opens the first of the earlier readings whose fingerprint `saved` knows, or else today's."""
    if _splits_by_v2_hash(spec, saved):
        listings[spec.sides_key] = _BY_V2_HASH
        spec = replace(spec, split_by_v2_hash=True)
    known = {entry.get("fingerprint") for entry in _all_entries(saved.state)}
    for earlier, changes in _earlier_readings(spec, data, saved):
        try:
            source = open_reading(earlier)
        except AllHeldOutError:
            raise
        except InputError:  # then these are not the files that the run began with
            continue
        if source.known_fingerprint in known or _version(saved.state) == 1:  # which has only a joint fingerprint
            has_pieces = has_text_files(source.text) if source.text else bool(spec.split)
            if has_pieces:
                listings[spec.pieces_key] = IN_PIECES
            if changes:
                listings[spec.address] = OLD_FILES
                _inherit_old_files(source, changes, is_first_resume=_version(saved.state) <= _LAST_WITH_OLD_FILES)
            break
    else:
        source = open_reading(spec)
    return source


def _inherit_old_files(source: Source, changes: FileChanges, is_first_resume: bool) -> None:
    source.inherited.unread_files, source.inherited.read_bytes = changes.unread, changes.old_bytes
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


def _earlier_readings(
    spec: SourceSpec, data: DataConfig, saved: SavedData
) -> Iterator[tuple[SourceSpec, FileChanges | None]]:
    """Yields each reading that the run may have begun with, and how its files differ from today's if they do."""
    version, marks = _version(saved.state), saved.state.get("listings", {}).values()
    may_return = any(entry["name"] == spec.label for entry in saved.state.get("dropped", []))
    may_have_old_files = version <= _LAST_WITH_OLD_FILES or OLD_FILES in marks or may_return
    if may_have_old_files and (changes := _changes_from_old_listing(spec, data)):
        yield replace(spec, listing=OLD_FILES), changes
    may_have_pieces = 1 < version <= _LAST_IN_PIECES or IN_PIECES in marks or may_return
    if may_have_pieces and (spec.split or is_streamed(spec, data)):
        yield replace(spec, in_pieces=True), None


def spec_from_checkpoint(
    spec: SourceSpec, data: DataConfig, saved: SavedData | None, settings: Mapping[str, Any]
) -> SourceSpec:
    """Returns a training source or its held-out side as a checkpoint's run read it, for `eval` and `doctor`.

    They tokenise no training data and so have no fingerprint. The source's path among the checkpoint's `settings`
    chooses between the earlier readings instead.
    """
    if not saved or spec.held_out:
        return spec
    version, listings = _version(saved.state), saved.state.get("listings", {})
    spec = replace(spec, in_pieces=spec.pieces_key in listings, split_by_v2_hash=_splits_by_v2_hash(spec, saved))
    if listings.get(spec.address) == OLD_FILES:
        return replace(spec, listing=OLD_FILES)
    paths = [source.get("path") for source in settings.get("data.sources", [])]
    was_trained = _comparable(spec.path) in map(_comparable, paths or [settings.get("training.dataset_path")])
    if was_trained and version <= _LAST_IN_PIECES:
        for earlier, _ in _earlier_readings(spec, data, saved):
            applies = version <= _LAST_WITH_OLD_FILES if earlier.old_files else bool(settings.get("validation.split"))
            if applies:
                return earlier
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
    return spec.sides_key in saved.state.get("listings", {})


def _changes_from_old_listing(spec: SourceSpec, data: DataConfig) -> FileChanges | None:
    """Returns how a local source differs from what it was in a run that began with `old_files`, if it does."""
    if not spec.path or spec.is_remote or spec.name in REGISTERED:
        return None
    return changes_from_old_files(spec, as_plain_files(spec).hub_dataset or HubName.parse(spec.dataset or ""), data)
