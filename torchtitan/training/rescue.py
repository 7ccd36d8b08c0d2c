"""Saves the newest snapshot as a checkpoint, for a job that has too few nodes to go on. It builds no model."""

import functools
from collections.abc import Callable, Iterator

import torch

from torchtitan.checkpoint.digest import is_digested, shard_digests, weights_digest
from torchtitan.checkpoint.format.index import ShardIndex, WrittenFiles, joined
from torchtitan.checkpoint.format.writer import write_shards
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank
from torchtitan.checkpoint.saver import Committer, SaveRequest
from torchtitan.checkpoint.select import run_id_of, step_of_last_save
from torchtitan.checkpoint.snapshots.reader import open_snapshot, share_key
from torchtitan.checkpoint.tensors import TensorShard, TensorShards
from torchtitan.config.schema import Config
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.runtime.world import World
from torchtitan.storage.folders import Folder
from torchtitan.storage.locations import user_path
from torchtitan.training.start import claim_checkpoints, destination, own_steps
from torchtitan.watchdog.monitor import Watchdog


def save_snapshot(world: World, config: Config, attempt: SnapshotAttempt) -> None:
    watchdog = Watchdog(world, config, user_path(config.job.dump_folder), lambda: "saves")
    with watchdog.watching(), claim_checkpoints(config, world) as claim:
        share_key(attempt.folder, world)
        held = world.broadcast(attempt.complete_snapshots)[0]
        if held.snapshot.step <= max(own_steps(config, world), default=0):
            return
        opened, index = open_snapshot(attempt.folder, held, world)
        if held.snapshot.step > from_first_rank(world, step_of_last_save, config, run_id_of(opened.state)):
            commit = Committer(destination(config, world), config.checkpoint.keep_latest_k, world.new_channel(), claim)
            with world.raise_on_all_ranks():
                parts = [shard_digests(each) for _, each in _read_share(opened, index, world, is_digested)]
            digest = weights_digest(parts, world)
            save = SaveRequest(held.snapshot.step, "whole", opened.state, keep_earlier=True, weights_digest=digest)
            commit(save, functools.partial(_copy_share, opened, index, world))


def _copy_share(opened: OpenedCheckpoint, index: ShardIndex, world: World, folder: Folder, rank: int) -> WrittenFiles:
    return joined([write_shards(folder, *each) for each in _read_share(opened, index, world, lambda name: True)])


def _read_share(
    opened: OpenedCheckpoint, index: ShardIndex, world: World, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[int, TensorShards]]:
    """Yields this rank's share of the snapshot's files, each with its number, holding one at a time."""
    source = opened.tensors
    files = [(contents, file) for contents, each in index.items() for file in each.values()]
    for number, (contents, file) in list(enumerate(files))[world.rank :: world.size]:
        parts = {}
        for name, form in contents.tensors:
            if not is_wanted(name):
                continue
            box = tuple(map(range, file.records[form].starts, file.records[form].stops))
            parts[name] = TensorShard(
                source.shapes[name], box, torch.empty([*map(len, box)], dtype=source.dtypes[name])
            )
        source.read(parts)
        yield number, parts
