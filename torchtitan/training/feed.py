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

from torchtitan import progress
from torchtitan.data.accounting import DataReport
from torchtitan.data.files.contents import BackgroundHasher
from torchtitan.data.loader import load_mixture, restore_mixture
from torchtitan.data.mixture import MixtureDataset, StepData
from torchtitan.data.remote.discovery import Listings
from torchtitan.data.saved_position import SavedData
from torchtitan.data.stream.loader import alone, connect_peers
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import RunError
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import BatchPlan
from torchtitan.models.layers.router import PADDING
from torchtitan.models.multi_token import shift_for_depths
from torchtitan.parallel.accumulation import LocalBatch, local_columns
from torchtitan.parallel.context import SequenceShard
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer

_POLL_SECONDS = 0.1


class Batch(NamedTuple):
    local_batches: list[LocalBatch]
    tokens: int  # the labels that count, in the whole step
    own_tokens: int
    # The indices in the step of this rank's sequences, which are the first rows of `local_batches`. Any more are blank.
    sequences: range
    size: int | None = None  # with loss masks: all of the step's tokens, which its budget and speed count

    def without_blanks(self) -> list[LocalBatch]:
        """Returns the local batches cut down to their real rows, and leaves out those that have none."""
        size, real = len(self.local_batches[0].tokens), len(self.sequences)
        return [
            batch if first + size <= real else LocalBatch.of(batch.stacked()[:, : real - first])
            for first, batch in zip(range(0, real, size), self.local_batches, strict=False)
        ]


class _Unwanted(Exception):
    """The job ends before the step that was being read."""


class _RankShare(NamedTuple):
    """What this rank has of each step of one phase."""

    plan: BatchPlan
    own: range  # of the samples
    columns: np.ndarray  # of each of those
    starts: list[int]  # the first sample of every data-parallel rank

    @classmethod
    def of(cls, phase: Recipe, meshes: Meshes) -> "_RankShare":
        config, plan = phase.config, phase.batch
        columns = SequenceShard.of(meshes.cp, config.parallelism).positions(config.training.seq_len)
        starts = [plan.share(replica).start for replica in range(plan.replicas)]
        return cls(plan, plan.share(meshes.dp.get_local_rank()), columns.numpy(), starts)


class Feed:
    """Gives the training loop its batches.

    Each step calls `next`, which starts reading the step after it, and then `await_next`, `error` and `next_labels`.
    The all-reduce that ends the step combines those results from all ranks, and `accept` takes its outcome.
    """

    def __init__(self, mixture: MixtureDataset, recipe: Recipe, meshes: Meshes, world: World) -> None:
        self.mixture, self._timeline, self._world = mixture, recipe.timeline, world
        self._shares = [_RankShare.of(phase, meshes) for phase in recipe.phases]
        self._copies = world.size // meshes.dp_cp.size()  # ranks that see the same tokens
        timeout = timedelta(seconds=recipe.config.comm.init_timeout_seconds)
        self._peers = connect_peers(world, meshes.dp.get_local_rank(), timeout) if mixture.streams else alone()
        # The thread reads, and exchanges the tokens of streams. The position changes only on the caller's thread.
        self._reader = BackgroundThread("data")
        self._ahead: Future[StepData] | None = None
        self._agreed = False  # whether the ranks have agreed that all have read its part of the next step
        self._labels = 0  # the labels that count in that step, summed over all ranks
        self._report = DataReport(mixture, recipe.config)
        self._hashes: dict[int, BackgroundHasher] = {}
        may_resume = recipe.config.checkpoint.saves or recipe.config.fault_tolerance.enable
        if world.rank == 0 and may_resume:
            for index, source in enumerate(mixture.sources):
                if source.contents and source.contents.groups and source.data:
                    self._hashes[index] = BackgroundHasher(source.data, source.contents)
                    weakref.finalize(self, self._hashes[index].stop)
        self.has_conversations = any(source.holds_conversations for source in mixture.sources)
        self._is_sparse, self._mtp_depth = recipe.cost.is_sparse, recipe.cost.mtp_depth
        self._padding = PADDING if self._is_sparse else IGNORE
        self._is_masked = any(source.is_masked for source in mixture.sources)

    @property
    def corpora(self) -> list[Corpus | None]:
        """Each source's corpus, or None if it has none."""
        return [source.corpus for source in self.mixture.sources]

    @property
    def _share(self) -> _RankShare:
        """This rank's share of the next step."""
        return self._shares[self._timeline.index_at(self.mixture.position.step + 1)]

    @property
    def description(self) -> str:
        return self.mixture.description

    @property
    def fingerprint(self) -> str:
        """A digest of the sources' data. A saved position is valid only while it is the same."""
        return self.mixture.fingerprint

    @property
    def source_fingerprints(self) -> set[str]:
        return {source.fingerprint for source in self.mixture.sources}

    @property
    def listings(self) -> Listings:
        return self.mixture.listings

    def state(self) -> dict[str, Any]:
        """Returns the position as JSON values, the same on any layout. Only rank 0 has the digests being made."""
        for index, hasher in self._hashes.items():
            self.mixture.sources[index].contents = hasher.contents()
        return self.mixture.state()

    def restore(self, state: dict[str, Any] | None, step: int | None = None, fingerprint: str | None = None) -> None:
        """Goes on as `MixtureDataset.restore` does. All ranks call it together."""
        if self._ahead is not None:
            self._ahead.exception()  # waits, and drops what was read
            self._ahead, self._agreed = None, False
        restore_mixture(self.mixture, self._world, state, step, fingerprint)

    def metrics(self) -> dict[str, float]:
        """Returns each source's figures so far, in the whole job. Any rank may call it alone."""
        return self._report.metrics()

    def next(self) -> Batch:
        """Returns the next step's batch. All ranks call it together, and after `accept` it needs no collective."""
        agreed, self._agreed = self._agreed, False
        if self._ahead is None:  # the first step, by which a resume has restored the position
            self._report.log_sources()
        with contextlib.nullcontext() if agreed else self._world.raise_on_all_ranks():
            step = (self._ahead or self._read_ahead()).result()
        share, tokens, is_masked = self._share, step.batch.tokens, self._is_masked
        own, size = self._own_labels(step), share.plan.global_size * (tokens.shape[1] - 1)
        if is_masked and not agreed:
            self._labels = self._world.sum([own])[0]
        self.mixture.advance(step)
        self._report.log_streams()
        has_documents = self.mixture.marks_documents or self.has_conversations
        positions, opens = (step.batch.positions(), step.batch.opens) if has_documents else (None, None)
        labels = np.where(step.batch.masked[:, 1:], IGNORE, tokens[:, 1:]) if is_masked else tokens[:, 1:]
        if self._is_sparse and self.has_conversations:
            is_padding = step.batch.opens & step.batch.masked & (tokens == 0)
            # A conversation's first token may look like padding too, but its second does not.
            labels = np.where(is_padding[:, :-1] & is_padding[:, 1:], PADDING, labels)
        local_batches = self._local_batches(share, tokens[:, :-1], positions, labels, opens)
        self._ahead = self._read_ahead()
        if is_masked:
            return Batch(local_batches, self._labels // self._copies, own, share.own, size)
        return Batch(local_batches, size, own, share.own)

    def next_labels(self) -> int:
        """Returns this rank's labels that count in the next step, for the ranks to sum. Call it after `error`."""
        assert self._ahead is not None
        return self._own_labels(self._ahead.result()) if self._is_masked and not self._ahead.exception() else 0

    def _own_labels(self, step: StepData) -> int:
        share = self._share
        masked = step.batch.masked[:, 1:][:, share.columns].sum() if self._is_masked else 0
        return len(share.own) * len(share.columns) - int(masked)

    def error(self) -> RunError | None:
        """Waits until this rank's next step is read or given up, and returns its error. Any thread may call it."""
        assert self._ahead is not None
        error = self._ahead.exception()
        if error is None or isinstance(error, _Unwanted | RunError):
            return error if isinstance(error, RunError) else None
        cause = "".join(traceback.format_exception(error))  # a plugin's fault, or ours
        return RunError(f"rank {self._world.rank} failed to read its data:\n{cause}")

    def accept(self, error: RunError | None, labels: int) -> None:
        """Takes what the ranks have combined: the error of any rank, and the sum of all ranks' `next_labels`."""
        self._agreed, self._labels = error is None, labels

    def await_next(self, timeout: float, unwanted: Callable[[], bool]) -> None:
        """Waits until this rank's next step is read, is not wanted, or has made no progress for `timeout` seconds."""
        assert self._ahead is not None
        idle, advanced, streams = 0.0, progress.last_advance(), self.mixture.stream_loader
        # Counted in polls, so that the time for which the whole job is suspended does not count.
        while not (self._ahead.done() or unwanted()) and idle < timeout:
            wait([self._ahead], _POLL_SECONDS)
            moved = progress.is_pausing() or advanced != progress.last_advance()
            moved |= bool(streams and streams.waits_for_others)  # the rank that is stuck says so, or the watchdog does
            idle, advanced = 0.0 if moved else idle + _POLL_SECONDS, progress.last_advance()
        if not self._ahead.done():
            stuck = RunError(
                f"rank {self._world.rank} stopped responding on node {socket.gethostname()}, in phase data: it has "
                f"read nothing for comm.train_timeout_seconds = {timeout:.0f}."
            )
            reason = _Unwanted() if unwanted() else stuck
            if streams:
                streams.give_up(reason)
            with contextlib.suppress(InvalidStateError):
                self._ahead.set_exception(reason)

    def _local_batches(
        self,
        share: _RankShare,
        tokens: np.ndarray,
        positions: np.ndarray | None,
        labels: np.ndarray,
        opens: np.ndarray | None = None,
    ) -> list[LocalBatch]:
        if len(tokens) < share.plan.rows:
            # Blank rows repeat real tokens. Rows of one token would all go to the same experts, and fill their ranks.
            rows = np.arange(share.plan.rows) % len(tokens)
            tokens, labels = tokens[rows], labels[rows]
            positions, opens = (None if each is None else each[rows] for each in (positions, opens))
            labels[len(share.own) :] = self._padding
        whole = [tokens, np.arange(tokens.shape[1]) if positions is None else positions, labels]
        if self._mtp_depth:  # whole sequences are shifted, so context parallelism needs no message for it
            whole += shift_for_depths(tokens, labels, opens, self._mtp_depth, self._padding)
        own = local_columns(whole, share.columns, self._world.device)
        parts = own.split(share.plan.local_batch_size, dim=1) if len(tokens) > share.plan.local_batch_size else [own]
        return [LocalBatch.of(part) for part in parts]

    def _read_ahead(self) -> "Future[StepData]":
        self.mixture.start(self._peers)
        return self._reader.submit(lambda: self.mixture.read(self._share.own, self._share.starts))


def open_feed(
    recipe: Recipe, tokenizer: Tokenizer, meshes: Meshes, world: World, saved: SavedData | None = None
) -> Feed:
    """Opens the job's data on all ranks. `saved` is the position that the caller will restore."""
    mixture = load_mixture(recipe.config, tokenizer, recipe.shared_vocab_size, recipe.timeline, world, saved)
    return Feed(mixture, recipe, meshes, world)
