"""Hands this rank its part of each step's samples, reading the next step's meanwhile."""

import contextlib
import socket
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchtitan import progress
from torchtitan.config.schema import Config
from torchtitan.data.accounting import Accounts
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.contents import Contents, FirstHash, check_contents, contents_of
from torchtitan.data.mixture import MixtureDataset, OpenSource, StepData, open_mixture
from torchtitan.data.remote.discovery import Listings, listed_once, still_valid
from torchtitan.data.saved_position import SavedData, matches
from torchtitan.data.spec import training_sources, validation_sources
from torchtitan.data.stream.loader import alone, connect_peers
from torchtitan.data.stream.stream import Stream
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import InputError, RunError
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import BatchPlan
from torchtitan.models.layers.router import PADDING
from torchtitan.parallel.accumulation import LocalBatch, local_columns
from torchtitan.parallel.context import SequenceShard
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World, open_in_turn
from torchtitan.tokenizer.base import Tokenizer

_POLL_SECONDS = 0.1


class Batch(NamedTuple):
    local_batches: list[LocalBatch]
    tokens: int  # the labels that count, in the whole step
    own_tokens: int
    size: int | None = None  # with loss masks: all of the step's tokens, which its budget and speed count


class _Unwanted(Exception):
    """The job ends before the step that was being read."""


class _Share(NamedTuple):
    """What this rank has of each step of one phase."""

    plan: BatchPlan
    own: range  # of the samples
    columns: np.ndarray  # of each of those

    @classmethod
    def of(cls, phase: Recipe, meshes: Meshes) -> "_Share":
        config, rank, count = (
            phase.config,
            meshes.dp.get_local_rank(),
            phase.batch.accumulation_steps * phase.batch.local_batch_size,
        )
        columns = SequenceShard.of(meshes.cp, config.parallelism).positions(config.training.seq_len)
        return cls(phase.batch, range(count * rank, count * (rank + 1)), columns.numpy())


class Feed:
    def __init__(self, mixture: MixtureDataset, recipe: Recipe, meshes: Meshes, world: World) -> None:
        self.mixture, self._timeline, self._world = mixture, recipe.timeline, world
        self._shares = [_Share.of(phase, meshes) for phase in recipe.phases]
        self._copies = world.size // meshes.dp_cp.size()  # ranks that see the same tokens
        timeout = timedelta(seconds=recipe.config.comm.init_timeout_seconds)
        self._peers = connect_peers(world, meshes.dp.get_local_rank(), timeout) if mixture.streams else alone()
        # The thread reads, and exchanges the tokens of streams. The position changes only on the caller's thread.
        self._reader = BackgroundThread("data")
        self._ahead: Future[StepData] | None = None
        self._agreed = False  # that every rank has read its part of the next step
        self._labels = 0  # that count in that step, summed over all ranks
        self._accounts = Accounts(mixture, recipe.config)
        self._hashes: dict[int, FirstHash] = {}
        may_resume = recipe.config.checkpoint.saves or recipe.config.fault_tolerance.enable
        for index, source in enumerate(mixture.sources if world.rank == 0 and may_resume else []):
            if source.contents and source.contents.groups and (data := _data_of(source)):
                self._hashes[index] = FirstHash(data, source.contents)
                weakref.finalize(self, self._hashes[index].stop)
        self.has_conversations = bool(mixture.conversations)
        self._is_sparse = recipe.cost.is_sparse
        self._is_masked = bool(mixture.masked)

    @property
    def corpora(self) -> list[Corpus | None]:
        """Of each source that has one."""
        return [source.corpus for source in self.mixture.sources]

    @property
    def _share(self) -> _Share:
        """Of the next step."""
        return self._shares[self._timeline.index_at(self.mixture.position.step + 1)]

    @property
    def description(self) -> str:
        return self.mixture.description

    @property
    def fingerprint(self) -> str:
        """Differs if a saved position would name other samples."""
        return self.mixture.fingerprint

    @property
    def source_fingerprints(self) -> set[str]:
        return {source.samples.fingerprint for source in self.mixture.sources}

    @property
    def listings(self) -> Listings:
        return self.mixture.listings

    def state(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank and layout. Only rank 0 has the digests that it is still making."""
        for index, first_hash in self._hashes.items():
            self.mixture.sources[index].contents = first_hash.contents()
        return self.mixture.state()

    def restore(self, state: dict[str, Any] | None, step: int | None = None, fingerprint: str | None = None) -> None:
        """As `Blend.restore`. All ranks call it together."""
        if self._ahead is not None:
            self._ahead.exception()  # waits, and drops what was read
            self._ahead, self._agreed = None, False
        self.mixture.restore(state, step, fingerprint)
        _pack_ahead(self.mixture)

    def metrics(self) -> dict[str, float]:
        """Each source's figures so far, in the whole job. Any rank may call it alone."""
        return self._accounts.metrics()

    def next(self) -> Batch:
        """All ranks call it together. After `accept`, it needs no collective."""
        agreed, self._agreed = self._agreed, False
        if self._ahead is None:  # the first step, by which a resume has restored the position
            self._accounts.note_sources()
        with contextlib.nullcontext() if agreed else self._world.raise_on_all_ranks():
            step = (self._ahead or self._read_ahead()).result()
        share, tokens, is_masked = self._share, step.windows.tokens, self._is_masked
        own, size = self._own_labels(step), share.plan.global_size * (tokens.shape[1] - 1)
        if is_masked and not agreed:
            self._labels = self._world.sum([own])[0]
        self.mixture.advance(step)
        self._accounts.note_streams()
        positions = step.windows.positions() if self.mixture.masking or self.has_conversations else None
        labels = np.where(step.windows.masked[:, 1:], IGNORE, tokens[:, 1:]) if is_masked else tokens[:, 1:]
        if self._is_sparse and self.has_conversations:
            alone = step.windows.opens & step.windows.masked & (tokens == 0)  # a conversation has a second token
            labels = np.where(alone[:, :-1] & alone[:, 1:], PADDING, labels)
        passes = self._passes(share, tokens[:, :-1], positions, labels)
        self._ahead = self._read_ahead()
        return Batch(passes, self._labels // self._copies, own, size) if is_masked else Batch(passes, size, own)

    def next_labels(self) -> int:
        """This rank's that count, for the vote, which so spares the step a collective. Call it after `error`."""
        assert self._ahead is not None
        return self._own_labels(self._ahead.result()) if self._is_masked and not self._ahead.exception() else 0

    def _own_labels(self, step: StepData) -> int:
        share = self._share
        masked = step.windows.masked[:, 1:][:, share.columns].sum() if self._is_masked else 0
        return len(share.own) * len(share.columns) - int(masked)

    def error(self) -> RunError | None:
        """This rank's, once its next step is read or given up. Another thread may call it."""
        assert self._ahead is not None
        error = self._ahead.exception()
        if error is None or isinstance(error, _Unwanted | RunError):
            return error if isinstance(error, RunError) else None
        cause = "".join(traceback.format_exception(error))  # a plugin's fault, or ours
        return RunError(f"rank {self._world.rank} failed to read its data:\n{cause}")

    def accept(self, error: RunError | None, labels: int) -> None:
        """`error` is that of any rank, and `labels` the sum of all ranks' `next_labels`."""
        self._agreed, self._labels = error is None, labels

    def await_next(self, timeout: float, unwanted: Callable[[], bool]) -> None:
        """Until this rank's next step is read, is not wanted, or has made no progress for `timeout` seconds."""
        assert self._ahead is not None
        idle, advanced, supply = 0.0, progress.last_advance(), self.mixture.supply
        # Counted in polls, so that the time for which the whole job is suspended does not count.
        while not (self._ahead.done() or unwanted()) and idle < timeout:
            wait([self._ahead], _POLL_SECONDS)
            moved = progress.is_pausing() or advanced != progress.last_advance()
            moved |= bool(supply and supply.waits_for_others)  # the rank that is stuck says so, or the watchdog does
            idle, advanced = 0.0 if moved else idle + _POLL_SECONDS, progress.last_advance()
        if not self._ahead.done():
            stuck = RunError(
                f"rank {self._world.rank} stopped responding on node {socket.gethostname()}, in phase data: it has "
                f"read nothing for comm.train_timeout_seconds = {timeout:.0f}."
            )
            reason = _Unwanted() if unwanted() else stuck
            if supply:
                supply.give_up(reason)
            with contextlib.suppress(InvalidStateError):
                self._ahead.set_exception(reason)

    def batch_of(self, tokens: Tensor, labels: Tensor, positions: Tensor | None = None) -> Batch:
        """From this data-parallel rank's whole sequences, on the host. With no positions, each is one document."""
        share = self._share
        passes = self._passes(share, tokens.numpy(), None if positions is None else positions.numpy(), labels.numpy())
        own = int((labels.numpy()[:, share.columns] != IGNORE).sum())
        return Batch(passes, self._world.sum([own])[0] // self._copies, own)

    def _passes(
        self, share: _Share, tokens: np.ndarray, positions: np.ndarray | None, labels: np.ndarray
    ) -> list[LocalBatch]:
        whole = tokens, np.arange(tokens.shape[1]) if positions is None else positions, labels
        own = local_columns(whole, share.columns, self._world.device)
        parts = own.split(share.plan.local_batch_size, dim=1) if len(tokens) > share.plan.local_batch_size else [own]
        return [LocalBatch(*part.unbind()) for part in parts]

    def _read_ahead(self) -> "Future[StepData]":
        self.mixture.start(self._peers)
        return self._reader.submit(lambda: self.mixture.read(self._share.own))


def listings_for(config: Config, saved: SavedData | None, world: World) -> Listings:
    """Of the job's remote files, made on one rank where the checkpoint lacks them."""
    specs = [*training_sources(config), *validation_sources(config).values()]
    return listed_once(specs, still_valid(config, saved.state.get("listings", {}) if saved else {}), world)


def open_feed(
    recipe: Recipe, tokenizer: Tokenizer, meshes: Meshes, world: World, saved: SavedData | None = None
) -> Feed:
    """`saved` is the position that it will be restored to."""
    config, listings = recipe.config, listings_for(recipe.config, saved, world)
    mixture = open_in_turn(
        world, lambda: open_mixture(config, tokenizer, recipe.shape.vocab_size, recipe.timeline, listings, saved)
    )
    with world.raise_on_all_ranks():
        mixture.check_losses(saved)
    if not world.agree(mixture.fingerprint):
        raise InputError(f"The ranks see different data in {mixture.description}. Give every node the same files.")
    with progress.task("checking the data"), world.raise_on_all_ranks():
        contents = _checked_contents(mixture, config, saved) if world.rank == 0 else []
    for index, each in enumerate(world.broadcast(contents)):
        mixture.sources[index].contents = each
    if saved is None:
        _pack_ahead(mixture)
    return Feed(mixture, recipe, meshes, world)


def _pack_ahead(mixture: MixtureDataset) -> None:
    """It reads all of a corpus of conversations, so it is done once the position is known, and before any step."""
    with progress.task("packing conversations"):
        mixture.pack_ahead()


def _checked_contents(mixture: MixtureDataset, config: Config, saved: SavedData | None) -> list[Contents | None]:
    """Of each source's local files. A change that its fingerprint missed is refused, unless the job accepts it."""
    named = [(source.name, source.samples.fingerprint) for source in mixture.sources]
    places = matches(saved.state, named, saved.fingerprint) if saved else [None] * len(named)
    found, accepted = [], "dataset" in config.checkpoint.accept_changes
    for source, place in zip(mixture.sources, places, strict=True):
        before = Contents.saved_in(saved.state["sources"][place]) if saved and place is not None else None
        data = _data_of(source)
        found.append(now := contents_of(data, before, accepted) if data else None)
        if data and before and now:
            check_contents(source.name, data, before, now, accepted)
    return found


def _data_of(source: OpenSource) -> Corpus | ShardedText | None:
    return source.samples.text if isinstance(source.samples, Stream) else source.corpus
