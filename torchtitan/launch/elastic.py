"""Finds how many of the nodes that are present an elastic job can train on, and with which data-parallel degrees."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchtitan.config.loading import Device, assumed_device, load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.recipe.from_checkpoint import saved_batch
from torchtitan.recipe.resolve import Recipe, runnable_recipe

_REPLICATE, _SHARD = (f"--parallelism.data_parallel_{kind}_degree" for kind in ("replicate", "shard"))


class ElasticFit(NamedTuple):
    nodes: int
    flags: list[str]  # the job's, and after them those that fit it to that many nodes
    recipe: Recipe


class ElasticLayouts:
    """A job's layout on each number of nodes. Only the data-parallel degrees and the accumulation steps differ."""

    def __init__(
        self, flags: Sequence[str], ranks_per_node: int, max_nodes: int, device: Device = assumed_device
    ) -> None:
        """Raises `InputError` if no number of nodes up to `max_nodes` fits."""
        self._flags, self._ranks_each, self._device = list(flags), ranks_per_node, device
        self._fit_exactly = functools.cache(self._first_that_fits)
        config = load_config(flags, max_nodes * ranks_per_node, device)
        if config.training.global_batch_size == -1 and (size := saved_batch(config)):
            self._flags.append(f"--training.global_batch_size={size}")
        largest = self._largest_fit(max_nodes)
        if largest is None:  # the layout as it is written says what is wrong
            largest = ElasticFit(max_nodes, self._flags, runnable_recipe(config, max_nodes * ranks_per_node))
        self.largest = largest
        # If it stayed -1, the batch would change with the nodes.
        self._flags = [*self.largest.flags, f"--training.global_batch_size={self.largest.recipe.batch.global_size}"]
        self._fit_exactly.cache_clear()

    def fit(self, nodes: int) -> ElasticFit | None:
        """Returns the layout that uses the most of that many nodes, or None if none fits. The rest are spares."""
        return self._largest_fit(min(nodes, self.largest.nodes))

    def _largest_fit(self, nodes: int) -> ElasticFit | None:
        for count in range(nodes, 0, -1):
            if fit := self._fit_exactly(count):
                return fit
        return None

    def _first_that_fits(self, nodes: int) -> ElasticFit | None:
        ranks = nodes * self._ranks_each
        for degrees in _degrees_to_try(load_config(self._flags, ranks, self._device), ranks):
            flags = [*self._flags, *degrees]
            with contextlib.suppress(InputError):
                return ElasticFit(nodes, flags, runnable_recipe(load_config(flags, ranks, self._device), ranks))
        return None


def _degrees_to_try(config: Config, ranks: int) -> Iterator[list[str]]:
    """Yields the flags of each candidate. Replicas are given up before shards, since fewer shards need more memory."""
    given, batch = config.parallelism, config.training.global_batch_size
    others = given.pipeline_parallel_degree * given.context_parallel_degree * given.tensor_parallel_degree
    dp, rest = divmod(ranks, others)
    if rest or 0 < batch < dp:
        return
    yield []
    replicas, shards = given.data_parallel_replicate_degree, given.data_parallel_shard_degree
    are_written_out = -1 not in (replicas, shards)
    if are_written_out and replicas * shards <= dp:  # they are the most that the user wants
        return
    for fewer in range(min(replicas, dp), 0, -1):
        if dp % fewer == 0 and dp // fewer >= min(shards, dp):
            yield [f"{_REPLICATE}={fewer}", f"{_SHARD}={dp // fewer}"]
