"""Loss and next-token accuracy over held-out windows, each exactly once, on any layout."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.config.schema import Parallelism
from torchtitan.data.held_out import HeldOut, open_held_out
from torchtitan.data.names import validation_source
from torchtitan.data.remote.listings import Listings
from torchtitan.errors import InputError, RunError
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import sequence_multiple
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.context import SequenceShare
from torchtitan.parallel.forward_only import Scorer
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.log import logger
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.progress import advance
from torchtitan.runtime.world import World
from torchtitan.tokenizer.loading import Tokenizer
from torchtitan.training.feed import open_in_turn, share_of


class Score(NamedTuple):
    loss: float
    accuracy: float
    tokens: int
    seconds: float


def scorer_for(model: ParallelModel, recipe: Recipe, meshes: Meshes, world: World, dtype: torch.dtype) -> Scorer:
    return Scorer(model, recipe.pipeline, meshes, world.device, dtype, recipe.shape.dim)


def score(held_out: HeldOut, scorer: Scorer, parallelism: Parallelism, local_batch_size: int) -> Score:
    """All ranks call it together. One that runs out of windows goes on with padding, which counts for nothing."""
    began, meshes = time.perf_counter(), scorer.meshes
    share = -(-held_out.count // meshes.dp.size())
    batches = -(-share // local_batch_size)
    rows = -(-share // batches)
    multiple = sequence_multiple(parallelism)
    length = -(-held_out.seq_len // multiple) * multiple
    columns = SequenceShare.of(meshes.cp, parallelism).positions(length).numpy()

    def read(index: int) -> LocalBatch:
        advance()
        first = (index * meshes.dp.size() + meshes.dp.get_local_rank()) * rows
        return LocalBatch(*share_of(held_out.read(range(first, first + rows), length), columns, scorer.device))

    def tally(totals: Tensor, index: int, batch: LocalBatch, scores: Tensor) -> None:
        totals += torch.stack([scores[0].sum(), scores[1].sum(), (batch.labels != IGNORE).sum()])

    loss, right, tokens = scorer(read, batches, tally, 3).tolist()
    return Score(loss / tokens, right / tokens, round(tokens), time.perf_counter() - began)


@dataclass(frozen=True)
class Validation:
    recipe: Recipe
    scorer: Scorer
    held_out: HeldOut | None  # none: validation is off

    def due(self, step: int) -> bool:
        config = self.recipe.config
        return self.held_out is not None and (step % config.validation.freq == 0 or step == config.training.steps)

    def changed_data(self, world: World) -> RunError | None:
        """All ranks call it together, before `run`, in which one rank's failure would leave the others waiting."""
        try:
            with world.raise_on_all_ranks():
                if self.held_out and self.held_out.corpus:
                    self.held_out.corpus.check_unchanged(self.recipe.config.data.document_masking)
        except RunError as error:
            return error
        return None

    def run(self) -> Score:
        """All ranks call it together, between two steps. It changes nothing that training reads."""
        assert self.held_out is not None
        config = self.recipe.config
        return score(self.held_out, self.scorer, config.parallelism, config.validation.local_batch_size)


def open_validation(
    recipe: Recipe, tokenizer: Tokenizer, world: World, trained_on: str, listings: Listings
) -> HeldOut | None:
    """`trained_on` is the fingerprint of the training data."""
    config, settings = recipe.config, recipe.config.validation
    if not settings.enable:
        return None
    spec, seq_len = validation_source(config).listed(listings), settings.seq_len or config.training.seq_len
    # By the global batch, so that the layout does not decide which windows are scored.
    most = max(0, settings.steps) * recipe.batch.global_size
    held_out = open_in_turn(
        world, lambda: open_held_out(spec, config.data, tokenizer, recipe.shape.vocab_size, seq_len, most)
    )
    # With unequal counts of windows, one rank would wait for a forward pass that another never runs.
    if not world.agree(held_out.fingerprint):
        raise InputError(f"The ranks see different held-out data in {held_out.name}. Give every node the same files.")
    if held_out.fingerprint == trained_on:
        logger.warning("Validation reads the training data. Set validation.dataset_path for a held-out score.")
    return held_out
