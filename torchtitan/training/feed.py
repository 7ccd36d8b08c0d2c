"""Hands this rank its part of each step's samples, reading the next step's meanwhile."""

import contextlib
import json
import socket
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchtitan.data.blend import Blend, StepSamples, open_blend
from torchtitan.data.samples import Packed
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.errors import InputError, RunError
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import BatchPlan
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.context import SequenceShare
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime import progress
from torchtitan.runtime.background import Background
from torchtitan.runtime.log import logger
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.loading import Tokenizer
from torchtitan.training.stream_exchange import Delivery

T = TypeVar("T")
_POLL_SECONDS = 0.1


class Batch(NamedTuple):
    passes: list[LocalBatch]
    tokens: int  # the labels that count, in the whole step
    own_tokens: int


class FeedStatus(NamedTuple):
    """Of one rank, or of all."""

    error: RunError | None  # of reading the next step
    tallies: list[int]  # for each stream, its finished rounds and its skipped records

    @classmethod
    def combine(cls, parts: Sequence["FeedStatus"]) -> "FeedStatus":
        errors, tallies = zip(*parts, strict=True)
        return cls(next(filter(None, errors), None), [*map(sum, zip(*tallies, strict=True))])


class _Unwanted(Exception):
    """The job ends before the step that was being read."""


def share_of(whole: Sequence[np.ndarray], columns: np.ndarray, device: torch.device) -> Tensor:
    """[3, batch, columns] on the device, from the tokens, positions and labels of whole sequences."""
    stacked = np.empty((3, *whole[0].shape), np.int64)
    stacked[0], stacked[1], stacked[2] = whole
    share = torch.from_numpy(stacked if len(columns) == stacked.shape[2] else stacked.take(columns, axis=2))
    return share.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else share


class _Share(NamedTuple):
    """What this rank has of each step of one phase."""

    plan: BatchPlan
    own: range  # of the samples
    columns: np.ndarray  # of each of those

    @classmethod
    def of(cls, phase: Recipe, meshes: Meshes) -> "_Share":
        config, rank, count = phase.config, meshes.dp.get_local_rank(), phase.batch.passes * phase.batch.pass_size
        columns = SequenceShare.of(meshes.cp, config.parallelism).positions(config.training.seq_len)
        return cls(phase.batch, range(count * rank, count * (rank + 1)), columns.numpy())


class Feed:
    def __init__(self, blend: Blend, recipe: Recipe, meshes: Meshes, world: World) -> None:
        self._blend, self._timeline, self._world = blend, recipe.timeline, world
        self._shares = [_Share.of(phase, meshes) for phase in recipe.phases]
        self._copies = world.size // meshes.dp_cp.size()  # ranks that see the same tokens
        self._delivery = Delivery(self._share.own, world) if blend.streams else None
        # The thread only reads. Every collective, and every change of the position, stays on the caller's thread.
        self._reader = Background("data")
        self._ahead: Future[StepSamples] | None = None
        self._agreed = False  # that every rank has read its part of the next step
        self._rounds, self._skipped = dict.fromkeys(blend.streams, 0), dict.fromkeys(blend.streams, 0)

    @property
    def corpora(self) -> list[Corpus | None]:
        """Of each source that has one."""
        return [source.samples.corpus if isinstance(source.samples, Packed) else None for source in self._blend.sources]

    @property
    def _share(self) -> _Share:
        """Of the next step."""
        return self._shares[self._timeline.index_at(self._blend.position.step + 1)]

    @property
    def description(self) -> str:
        return self._blend.description

    @property
    def fingerprint(self) -> str:
        """Differs if a saved position would name other samples."""
        return self._blend.fingerprint

    def state(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank and layout. All ranks call it together."""
        lanes = {}
        for name, stream in self._blend.streams.items():
            positions = sorted(item for part in self._world.gather(stream.positions) for item in part.items())
            lanes[name] = json.loads(json.dumps([position for _, position in positions]))
        return self._blend.state(lanes)

    def restore(self, state: dict[str, Any] | None, step: int | None = None, fingerprint: str | None = None) -> None:
        """As `Blend.restore`. All ranks call it together."""
        if self._ahead is not None:
            self._ahead.exception()  # waits, and drops what was read
            self._ahead, self._agreed = None, False
        self._blend.restore(state, step, fingerprint)
        self._tally_streams()

    def metrics(self) -> dict[str, float]:
        """Each source's tokens and epochs so far, in the whole job. Any rank may call it alone."""
        figures: dict[str, float] = {}
        for index, source in enumerate(self._blend.sources):
            name, samples = source.name, source.samples
            figures[f"data/{name}/tokens"] = self._blend.position.tokens[index]
            if isinstance(samples, Stream):
                figures[f"data/{name}/epochs"] = self._rounds[name] / samples.parts
                figures[f"data/{name}/skipped_records"] = self._skipped[name]
            elif (epochs := self._blend.epochs(index)) is not None:
                figures[f"data/{name}/epochs"] = epochs
        return figures

    def next(self) -> Batch:
        """All ranks call it together. After `accept`, only a stream needs a collective for it."""
        agreed, self._agreed = self._agreed, False
        with contextlib.nullcontext() if agreed else self._world.raise_on_all_ranks():
            step = (self._ahead or self._read_ahead()).result()
        share = self._share
        self._blend.advance(step)
        if self._delivery:
            self._delivery.fill(step)
            if not agreed:
                self._tally_streams()
        tokens = step.windows.tokens
        positions = step.windows.positions() if self._blend.masking else None
        passes = self._passes(share, tokens[:, :-1], positions, tokens[:, 1:])
        self._ahead = self._read_ahead()
        return Batch(passes, share.plan.global_size * (tokens.shape[1] - 1), len(share.own) * len(share.columns))

    def status(self) -> FeedStatus:
        """This rank's status, once its next step is read or given up. Another thread may call it."""
        assert self._ahead is not None
        error = self._ahead.exception()
        if error is None or isinstance(error, _Unwanted | RunError):
            return FeedStatus(error if isinstance(error, RunError) else None, self._own_tallies())
        cause = "".join(traceback.format_exception(error))  # a plugin's fault, or ours
        return FeedStatus(RunError(f"rank {self._world.rank} failed to read its data:\n{cause}"), self._own_tallies())

    def accept(self, status: FeedStatus) -> None:
        """`status` is that of all ranks."""
        self._agreed = status.error is None
        self._note_tallies(status.tallies)

    def await_next(self, timeout: float, unwanted: Callable[[], bool]) -> None:
        """Until this rank's next step is read, is not wanted, or has made no progress for `timeout` seconds."""
        assert self._ahead is not None
        idle, advanced = 0.0, progress.last_advance()
        # Counted in polls, so that the time for which the whole job is suspended does not count.
        while not (self._ahead.done() or unwanted()) and idle < timeout:
            wait([self._ahead], _POLL_SECONDS)
            moved = progress.is_pausing() or advanced != progress.last_advance()
            idle, advanced = 0.0 if moved else idle + _POLL_SECONDS, progress.last_advance()
        if not self._ahead.done():
            stuck = RunError(
                f"rank {self._world.rank} stopped responding on node {socket.gethostname()}, in phase data: it has "
                f"read nothing for comm.train_timeout_seconds = {timeout:.0f}."
            )
            with contextlib.suppress(InvalidStateError):
                self._ahead.set_exception(_Unwanted() if unwanted() else stuck)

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
        own = share_of(whole, share.columns, self._world.device)
        parts = own.split(share.plan.pass_size, dim=1) if len(tokens) > share.plan.pass_size else [own]
        return [LocalBatch(*part.unbind()) for part in parts]

    def _read_ahead(self) -> "Future[StepSamples]":
        for stream in self._blend.streams.values():
            stream.start()
        return self._reader.submit(lambda: self._blend.read(self._share.own))

    def _own_tallies(self) -> list[int]:
        streams = (stream.positions.values() for stream in self._blend.streams.values())
        return [n for lanes in streams for n in (sum(x.round for x in lanes), sum(x.skipped for x in lanes))]

    def _tally_streams(self) -> None:
        self._note_tallies(self._world.sum(self._own_tallies()))

    def _note_tallies(self, tallies: list[int]) -> None:
        for name, rounds, skipped in zip(self._blend.streams, tallies[::2], tallies[1::2], strict=True):
            if skipped.bit_length() > self._skipped[name].bit_length():  # each time that the count doubles
                logger.warning(f"Skipped {skipped:,} records with no text in {name} so far.")
            self._rounds[name], self._skipped[name] = rounds, skipped


def open_in_turn(world: World, open_data: Callable[[], T]) -> T:
    """One rank of each node goes first, so that the one which tokenises is the one which logs.

    The others wait on the control channel, for as long as the watchdog sees that one advance.
    """
    for turn in (True, False):
        with progress.task("opening the data"), world.raise_on_all_ranks():
            if (world.place.local_rank == 0) == turn:
                opened = open_data()
    return opened


def open_feed(recipe: Recipe, tokenizer: Tokenizer, meshes: Meshes, world: World) -> Feed:
    config = recipe.config
    blend = open_in_turn(
        world, lambda: open_blend(config, tokenizer, recipe.shape.vocab_size, recipe.timeline, world.place)
    )
    if not world.agree(blend.fingerprint):
        raise InputError(f"The ranks see different data in {blend.description}. Give every node the same files.")
    return Feed(blend, recipe, meshes, world)
