"""Opens a source as the run that is resumed began it, since a saved position counts in that reading of the files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.selection import AllHeldOutError
from torchtitan.data.old_files import old_files_note
from torchtitan.data.opening import change_of_files, has_text_files, streams
from torchtitan.data.remote.discovery import Listings
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import OLD_FILES, SourceSpec
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.excluded import note_passed_over
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.redaction import public
from torchtitan.storage.locations import is_url, user_path

T = TypeVar("T")
IN_PIECES = {"in_pieces": True}  # in a run's listings, under `SourceSpec.pieces_key`
_LAST_VERSION_IN_PIECES = 3


def open_as_begun(
    spec: SourceSpec,
    data: DataConfig,
    saved: SavedData | None,
    listings: Listings,
    open_spec: Callable[[SourceSpec], T],
    identify: Callable[[T], tuple[str, Corpus | ShardedText | None]],
) -> T:
    """Tries each earlier reading, and adds the one that `saved` knows to `listings`, for the held-out side to follow.

    `identify` gives an opened source's fingerprint and data.
    """
    if saved and _has_first_sides(spec, saved):
        spec, listings[spec.sides_key] = replace(spec, first_sides=True), {"first_sides": True}
    for earlier, change in _earlier_readings(spec, data, saved) if saved else ():
        try:
            fingerprint, opened = identify(source := open_spec(earlier))
        except AllHeldOutError:
            raise
        except InputError:  # then these are not the files that the run began with
            continue
        assert saved
        if saved.may_know(fingerprint) or any(each["fingerprint"] == fingerprint for each in _dropped(saved)):
            if earlier.old_files:
                listings[spec.address] = OLD_FILES
            if has_text_files(opened) if isinstance(opened, ShardedText) else spec.split:
                listings[spec.pieces_key] = IN_PIECES
            if change:
                logger.warning(old_files_note(spec.label, change))
            break
    else:
        _, opened = identify(source := open_spec(spec))
    note_passed_over(spec.label, opened)
    return source


def as_trained(spec: SourceSpec, data: DataConfig, saved: SavedData | None, settings: Mapping[str, Any]) -> SourceSpec:
    """A training source or its held-out side as a checkpoint's run read it, for a command that restores no position.

    It tokenises nothing, so it knows the source by its path among the checkpoint's `settings`.
    """
    if not saved or spec.held_out:
        return spec
    version, listings = saved.state.get("format_version", 1), saved.state.get("listings", {})
    paths = [source.get("path") for source in settings.get("data.sources", [])]
    was_trained = _comparable(spec.path) in map(_comparable, paths or [settings.get("training.dataset_path")])
    has_old_files = version <= 2 and was_trained and change_of_files(spec, data) is not None
    if has_old_files or listings.get(spec.address) == OLD_FILES:
        spec = replace(spec, listing=OLD_FILES)
    had_split = version <= _LAST_VERSION_IN_PIECES and was_trained and bool(settings.get("validation.split"))
    return replace(spec, in_pieces=had_split or spec.pieces_key in listings, first_sides=_has_first_sides(spec, saved))


def _comparable(path: str | None) -> str | None:
    """The same for every spelling of a local path, and for a URL with any signature."""
    if not path:
        return None
    return public(path) if is_url(path) else str(user_path(path).resolve())


def _has_first_sides(spec: SourceSpec, saved: SavedData) -> bool:
    """Whether the run held out conversations of that source by the text that version 2 gave them."""
    if saved.state.get("format_version") != 2:
        return bool(spec.split) and spec.sides_key in saved.state.get("listings", {})
    return bool(spec.split) and not saved.is_plain_text(spec.label)


def _earlier_readings(spec: SourceSpec, data: DataConfig, saved: SavedData) -> Iterator[tuple[SourceSpec, str]]:
    """Each, and what a new run would use that it does not. Only a fingerprint tells which the run began with."""
    version, listings = saved.state.get("format_version", 1), saved.state.get("listings", {})
    may_return = any(each["name"] == spec.label for each in _dropped(saved))
    if (saved.may_have_old_files or may_return) and (change := change_of_files(spec, data)) is not None:
        yield replace(spec, listing=OLD_FILES), change
    # Version 1 has no fingerprint for a single source, and its streams are `version_1`.
    may_have_pieces = 1 < version <= _LAST_VERSION_IN_PIECES or IN_PIECES in listings.values() or may_return
    if may_have_pieces and (spec.split or streams(spec, data)):
        yield replace(spec, in_pieces=True), ""


def _dropped(saved: SavedData) -> list[dict[str, Any]]:
    return saved.state.get("dropped", [])
