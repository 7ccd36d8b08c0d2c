"""Opens a job's sources as a `MixtureDataset`: in one process, or on all ranks, which then agree on the data."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchtitan import progress
from torchtitan.config.schema import Config
from torchtitan.data.chat.exclusion import FilteredConversationSource
from torchtitan.data.chat.source import ConversationSource
from torchtitan.data.files.contents import Contents, check_contents, contents_of
from torchtitan.data.indexed.exclusion import FilteredTokenSource
from torchtitan.data.indexed.source import CorpusSource, TokenSource
from torchtitan.data.indexed.synthetic import SyntheticSource
from torchtitan.data.migrate import MigratedEntries, needs_migration, open_resumed_sources
from torchtitan.data.mixture import MixtureDataset
from torchtitan.data.opening import open_chat, open_data, warn_of_exclusions
from torchtitan.data.remote.discovery import Listings, listed_once, still_valid
from torchtitan.data.saved_position import SavedData
from torchtitan.data.source import Source
from torchtitan.data.spec import SourceSpec, source_names, training_sources, validation_sources
from torchtitan.data.stream.source import StreamSource, stream_fingerprint
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import InputError
from torchtitan.layout.timeline import Timeline
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.rule import rule_in

if TYPE_CHECKING:
    from torchtitan.runtime.world import World


def open_mixture(
    config: Config,
    tokenizer: Tokenizer,
    vocab_size: int,
    timeline: Timeline,
    listings: Listings | None = None,
    saved: SavedData | None = None,
) -> MixtureDataset:
    """Opens the sources in this process. `saved` is the position that the caller will restore."""
    data, listings = config.data, dict(listings or {})
    specs, names = [spec.with_listings(listings) for spec in training_sources(config)], source_names(config)

    def open_source(index: int, spec: SourceSpec) -> Source:
        name = names[index]
        if spec.name == "synthetic":
            return SyntheticSource(name, index, vocab_size)
        opened = open_data(spec, data, tokenizer, vocab_size, probe=False)
        if isinstance(opened, Corpus):
            first = next((plan for plan in timeline.phases if plan.weights[index]), timeline.phases[0])
            return _source_type(opened)(name, index, opened, first.seq_len + 1, data.shuffle)
        chat = None if _is_known_plain_text(spec, name, saved) else open_chat(spec, opened, data, tokenizer)
        source = StreamSource(name, index, opened, chat, tokenizer, data)
        if saved and not chat and data.special_tokens is None:
            source.inherited.fingerprint = _fingerprint_before_template(source, tokenizer, saved)
        return source

    if saved:
        sources = open_resumed_sources(specs, names, data, tokenizer, saved, listings, open_source)
    else:
        sources = [open_source(index, spec) for index, spec in enumerate(specs)]
    for spec, source in zip(specs, sources, strict=True):
        warn_of_exclusions(spec.label, source.data)
    return MixtureDataset(sources, config, tokenizer, timeline, listings, saved.tokenizer_files if saved else None)


def _source_type(corpus: Corpus) -> type[CorpusSource]:
    if corpus.holds_conversations:
        return FilteredConversationSource if corpus.excluded else ConversationSource
    return FilteredTokenSource if corpus.excluded else TokenSource


def _is_known_plain_text(spec: SourceSpec, name: str, saved: SavedData | None) -> bool:
    """Whether a resume is spared fetching the start of a remote source's first file only to check it again."""
    if not (saved and spec.is_remote and spec.listing):
        return False
    return saved.state.get("listings", {}).get(spec.address) == spec.listing and saved.is_plain_text(name)


def _fingerprint_before_template(source: StreamSource, tokenizer: Tokenizer, saved: SavedData) -> str | None:
    """Returns a stream's saved fingerprint if a new chat template has since taken special tokens from plain text.

    The stream then keeps its position, since its documents and their order are the same.
    """
    if not saved.tokenizer_files or (rule := rule_in(saved.tokenizer_files)) == tokenizer.rule:
        return None
    before = stream_fingerprint(source.text, tokenizer.with_rule(rule))
    return before if any(entry.get("fingerprint") == before for entry in saved.state["sources"]) else None


def saved_listings(config: Config, saved: SavedData | None) -> Listings:
    """Returns the listings of remote sources that the checkpoint has, and that need not be made again."""
    return still_valid(config, saved.state.get("listings", {}) if saved else {})


def load_mixture(
    config: Config, tokenizer: Tokenizer, vocab_size: int, timeline: Timeline, world: "World", saved: SavedData | None
) -> MixtureDataset:
    """Opens and checks the sources on all ranks, which call it together. With `saved`, `restore_mixture` follows."""
    specs = [*training_sources(config), *validation_sources(config).values()]
    listings = listed_once(specs, saved_listings(config, saved), world)
    mixture = world.open_in_turn(lambda: open_mixture(config, tokenizer, vocab_size, timeline, listings, saved))
    with world.raise_on_all_ranks():
        mixture.check_lost_tokens(saved)
    if not world.agree(mixture.fingerprint):
        raise InputError(f"The ranks see different data in {mixture.description}. Give every node the same files.")
    with progress.task("checking the data"), world.raise_on_all_ranks():
        contents = _checked_contents(mixture, config, saved) if world.rank == 0 else []
    for index, each in enumerate(world.broadcast(contents)):
        mixture.sources[index].contents = each
    if saved is None:
        _pack_on_rank_0(mixture, world, mixture.prepare)
    return mixture


def restore_mixture(
    mixture: MixtureDataset, world: "World", state: dict | None, step: int | None, fingerprint: str | None
) -> None:
    """Calls `MixtureDataset.restore` on all ranks, which call this together, and prepares the steps ahead."""
    match = mixture.match_unchanged(state, fingerprint) if state else None
    migrated: MigratedEntries = {}
    if (
        state and match and needs_migration(state, match, mixture.sources, mixture.schedule)
    ):  # this reads files, so one rank does it for all
        with progress.task("migrating the position in the data"), world.raise_on_all_ranks():
            if world.rank == 0:
                migrated = mixture.migrate(state, match, step)
        migrated = world.broadcast(migrated)

    def restore() -> None:
        mixture.restore(state, step, fingerprint, migrated)
        mixture.prepare()

    _pack_on_rank_0(mixture, world, restore)


def _pack_on_rank_0(mixture: MixtureDataset, world: "World", work: Callable[[], None]) -> None:
    """Does `work` on every rank. Rank 0 goes first if it may read a whole corpus, and hands on what it has found."""
    with progress.task("packing conversations"):
        if not any(source.packing_indexes for source in mixture.sources):
            work()
            return
        with world.raise_on_all_ranks():
            if world.rank == 0:
                work()
        packing_indexes = world.broadcast([source.packing_indexes for source in mixture.sources])
        if world.rank != 0:
            for source, found in zip(mixture.sources, packing_indexes, strict=True):
                source.packing_indexes.update(found)
            work()


def _checked_contents(mixture: MixtureDataset, config: Config, saved: SavedData | None) -> list[Contents | None]:
    """Looks at each source's local files. A change that its fingerprint missed is refused, unless it is accepted."""
    entries = mixture.match(saved.state, saved.fingerprint).entries if saved else [None] * len(mixture.sources)
    found, accepted = list[Contents | None](), "dataset" in config.checkpoint.accept_changes
    for source, entry in zip(mixture.sources, entries, strict=True):
        before = Contents.saved_in(entry) if entry else None
        found.append(now := contents_of(source.data, before, accepted) if source.data else None)
        if source.data and before and now:
            check_contents(source.name, source.data, before, now, accepted)
    return found
