"""Computes the log-likelihoods of continuations with the sharded model, on any layout."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchtitan.evaluation.tasks.packing import BatchGroup, Continuation, ScoringBatch, as_trees, one_per_row
from torchtitan.layout.degrees import sequence_multiple
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.context import SequenceShard
from torchtitan.parallel.forward_only import Scorer
from torchtitan.parallel.prefix_trees import reading_trees
from torchtitan.progress import advance
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World

# Tokens in a batch. A GPU needs large matmuls to stay busy; a CPU gains from staying in its cache.
_USUAL_TOKENS = {"cpu": 2048, "cuda": 16384}


@dataclass(frozen=True)
class Likelihoods:
    """Holds this rank's share of some continuations, which can be scored any number of times."""

    groups: list[BatchGroup]
    count: int  # of the continuations of all ranks
    trees: bool
    share: SequenceShard
    compiled: bool

    @classmethod
    def distribute(
        cls, items: Sequence[Continuation], recipe: Recipe, seq_len: int, meshes: Meshes, world: World
    ) -> "Likelihoods":
        """Sends each rank its own batches of rank 0's `items`. All ranks call this together."""
        config, replicas = recipe.config, meshes.dp.size()
        trees = recipe.description.supports_prefix_trees and not config.debug.reference_kernels
        groups: list[BatchGroup] = []
        if world.rank == 0 and items:
            most, multiple = config.validation.local_batch_size * seq_len, sequence_multiple(config.parallelism)
            usual = min(most, _USUAL_TOKENS[world.device.type])
            if trees:
                groups = as_trees(items, usual, most, replicas, multiple)
            else:
                groups = one_per_row(items, usual, replicas, multiple)
        shares = [([group[replica::replicas] for group in groups], len(items)) for replica in range(replicas)]
        own, count = world.control.scatter([shares[each] for each in world.control.gather(meshes.dp.get_local_rank())])
        return cls(own, count, trees, SequenceShard.of(meshes.cp, config.parallelism), config.compile.is_on)

    def score(self, scorer: Scorer) -> np.ndarray:
        """Returns [2, continuations]: each one's log-likelihood, and how many of its tokens were not the likeliest.

        All ranks call it together, and all get the whole result.
        """
        totals = np.zeros(2 * self.count)
        with contextlib.ExitStack() as stack:
            if self.trees:
                stack.enter_context(reading_trees(scorer.model, self.share, scorer.meshes.cp))
            if self.compiled:  # the blocks are compiled for training's shapes, and each other one would add a graph
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for group in self.groups:
                totals += self._score_group(group, scorer)
        return totals.reshape(2, self.count)

    def _score_group(self, batches: list[ScoringBatch], scorer: Scorer) -> np.ndarray:
        length = batches[0].arrays.shape[2]
        columns, local = self.share.positions(length).numpy(), np.full(length, -1)
        local[columns] = np.arange(len(columns))

        def read(index: int) -> LocalBatch:
            advance()
            own = batches[index].arrays.take(columns, axis=2)
            return LocalBatch(*torch.from_numpy(own).to(scorer.device, torch.int64))

        def tally(totals: Tensor, index: int, _: LocalBatch, scores: Tensor) -> None:
            items, rows, at = batches[index].scored
            here = np.stack([items, rows, local[at]])[:, local[at] >= 0]
            item, row, column = torch.from_numpy(here).to(scorer.device)
            loss, likeliest = scores[:, row, column]
            totals.view(2, -1).index_add_(1, item, torch.stack([-loss, 1 - likeliest]))

        return scorer(read, len(batches), tally, 2 * self.count).cpu().numpy()
