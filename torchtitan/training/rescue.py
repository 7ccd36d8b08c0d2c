"""Saves the newest snapshot as a checkpoint, for a job that has too few nodes to go on. It builds no model."""

import functools

import torch

from torchtitan.checkpoint.format.index import ShardIndex, WrittenFiles, joined
from torchtitan.checkpoint.format.writer import write_shards
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank
from torchtitan.checkpoint.saver import Committer, SaveRequest
from torchtitan.checkpoint.select import run_id_of, step_of_last_save
from torchtitan.checkpoint.snapshots.reader import open_snapshot, share_key
from torchtitan.checkpoint.tensors import TensorShard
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
            save = SaveRequest(held.snapshot.step, "whole", opened.state, keep_earlier=True)
            commit(save, functools.partial(_copy_share, opened, index, world.size))


def _copy_share(opened: OpenedCheckpoint, index: ShardIndex, ranks: int, folder: Folder, rank: int) -> WrittenFiles:
    """Writes this rank's share of the checkpoint, holding one of the snapshot's files at a time."""
    source, written = opened.tensors, []
    files = [(contents, file) for contents, each in index.items() for file in each.values()]
    for number, (contents, file) in list(enumerate(files))[rank::ranks]:
        parts = {}
        for name, form in contents.tensors:
            box = tuple(map(range, file.records[form].starts, file.records[form].stops))
            parts[name] = TensorShard(
                source.shapes[name], box, torch.empty([*map(len, box)], dtype=source.dtypes[name])
            )
        source.read(parts)
        written.append(write_shards(folder, number, parts))
    return joined(written)
