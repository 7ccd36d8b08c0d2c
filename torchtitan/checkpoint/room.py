"""Finds at start-up that a job's last save would not fit."""

import resource
from collections.abc import Mapping

import torch

from torchtitan.checkpoint.select import store_of
from torchtitan.checkpoint.tensors import EMA, OPTIMIZER, TensorShards
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import free_bytes, shown_size
from torchtitan.storage.folders import LocalFolder

_BYTES_PER_SHARD = 1200  # about what its frame and its entries in the two indexes take


def check_room(config: Config, shards: TensorShards, tokenizer: Mapping[str, str], world: World) -> None:
    """All ranks call it together, each with its parts of a whole save. An object store reports no free space."""
    settings, store = config.checkpoint, store_of(config)
    if not isinstance(store.folder, LocalFolder):
        return
    itemsize = getattr(torch, settings.export_dtype).itemsize
    if settings.last_save_model_only:
        sizes = [shard.values.numel() * itemsize for name, shard in shards.items() if not name.startswith(OPTIMIZER)]
    else:
        sizes = [shard.values.nbytes for shard in shards.values()]
    own, exported = sum(sizes) + _BYTES_PER_SHARD * len(sizes), 0
    if settings.last_save_in_hf:
        weights = [shard for name, shard in shards.items() if not name.startswith((OPTIMIZER, EMA))]
        exported = itemsize * sum(shard.values.numel() for shard in weights)
    needed = world.sum([own + exported])[0] + sum(map(len, tokenizer.values()))

    with world.raise_on_all_ranks(), reported_as(InputError, f"Cannot read checkpoint.folder, {store.folder}"):
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY and own > limit:
            raise InputError(
                f"Rank {world.rank} saves a file of {own:,} bytes, but files are limited to {limit:,}, so the trained "
                "weights would be lost. Raise `ulimit -f`."
            )
        if world.rank > 0:
            return
        free = free_bytes(store.folder.path)
        if needed > free and needed > free + sum(sum(folder.list().values()) for folder in store.scratch()):
            smaller = "" if settings.last_save_model_only else " checkpoint.last_save_model_only makes it smaller, and"
            raise InputError(
                f"The last save takes {shown_size(needed)}, but checkpoint.folder, {store.folder}, has "
                f"{shown_size(free)} free, so the trained weights would be lost. Free some space, or set "
                f"checkpoint.folder to a larger disk or a URL.{smaller} checkpoint.enable = false saves nothing."
            )
