"""`torchtitan doctor`'s checks that a job has enough file descriptors, shared memory and disk space."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from torchtitan.checkpoint.select import store_of
from torchtitan.config.schema import Config
from torchtitan.data.probe import SourceProbe
from torchtitan.data.stream.readers import MOST_OPEN
from torchtitan.data.stream.source import READERS
from torchtitan.data.tokens.disk_array import KEPT_OPEN
from torchtitan.doctor.finding import Finding, Status
from torchtitan.errors import RunError
from torchtitan.models.families import describe
from torchtitan.optim.rules.specs import state_values
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime import machine
from torchtitan.runtime.exchange import lines_of
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import free_bytes, nearest_existing, shown_size
from torchtitan.storage.folders import LocalFolder

SHARED_MEMORY = Path("/dev/shm")
_DOCKERS_DEFAULT, _NCCL_ADVISES = 2**26, 2**30
_SPOOLS, _PER_GROUP = 2, 3  # descriptors


def stream_descriptors(recipe: Recipe, streams: int) -> int:
    """Counts a rank's open shards, its temporary files, and the sockets over which it exchanges tokens."""
    ranks = recipe.layout.ranks
    shards = min(MOST_OPEN, streams * math.ceil((recipe.config.data.stream_readers or READERS) / ranks))
    return shards + _SPOOLS + sum(len(line) - 1 + _PER_GROUP for line in lines_of(0, ranks)) if streams else 0


def descriptors(recipe: Recipe, on_gpu: bool, sources: Sequence[SourceProbe]) -> Finding:
    limit = machine.raise_descriptor_limit()
    streaming = stream_descriptors(recipe, sum(source.is_stream for source in sources))
    token_files = min(KEPT_OPEN, 2 * sum(source.token_files for source in sources))  # each with its documents' starts
    needed = machine.descriptors_needed(recipe.layout, on_gpu, streaming) + token_files
    detail = f"a process needs about {needed:,} open files and sockets, and may have {limit:,}"
    return (
        Finding("descriptors", "failed", detail, machine.HOW_TO_RAISE_LIMIT)
        if needed > limit
        else Finding("descriptors", "ok", detail)
    )


def shared_memory(recipe: Recipe, on_gpu: bool, sources: Sequence[SourceProbe]) -> Finding:
    """Checks the room for NCCL's buffers between the ranks of a node, and for the locks of loader workers."""
    check, fix = "shared memory", "Start the container with --ipc=host or --shm-size=1g, or free some of it."
    for_nccl = on_gpu and recipe.layout.ranks > 1
    for_workers = recipe.config.training.dataloader.num_workers and any(source.is_stream for source in sources)
    if not (for_nccl or for_workers):
        return Finding(check, "ok", "this job needs none")
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    detail = f"{SHARED_MEMORY} has {shown_size(free)} free"
    if for_nccl and free < _NCCL_ADVISES:
        status: Status = "failed" if free <= _DOCKERS_DEFAULT else "note"
        return Finding(check, status, f"{detail}, and NCCL should have {shown_size(_NCCL_ADVISES)}", fix)
    if free < 2**20:
        return Finding(check, "note", f"{detail}, so the ranks will read without loader workers", fix)
    return Finding(check, "ok", detail)


def disk(recipe: Recipe) -> Finding:
    """Checks the room for checkpoints, and leaves nothing behind. A new folder is judged by its nearest parent."""
    check, settings, store = "disk space", recipe.config.checkpoint, store_of(recipe.config)
    if not settings.saves:
        return Finding(check, "ok", "this job saves no checkpoint")
    averaged = recipe.description.trained_parameters if recipe.config.training.ema_decay else 0
    weights = sum(param.numel for param in recipe.description.adapters.values()) or recipe.cost.parameters
    each = 4 * (weights + averaged + state_values(recipe.config.optimizer, describe(recipe.shape)))
    if not isinstance(store.folder, LocalFolder):
        return Finding(
            check, "ok", f"a checkpoint takes {shown_size(each)}; {store.folder} does not report its free space"
        )
    try:
        with reported_as(RunError, f"Cannot write to {store.folder}"):
            folder = store.folder.path.absolute()
            tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
            free, stored = free_bytes(folder), store.steps()
    except RunError as error:
        return Finding(check, "failed", str(error), "Set checkpoint.folder to a folder that you can write to.")

    export = getattr(torch, settings.export_dtype).itemsize * recipe.cost.parameters
    count = more_checkpoints(recipe.config, stored) if settings.enable else 1
    needed = each * (count or 0) + (export if settings.last_save_in_hf else 0)
    if recipe.shape.lora and not stored:  # it may keep a copy of its base
        needed += 4 * recipe.cost.parameters
    if count is None:
        fix = "Set checkpoint.keep_latest_k, since saves by the clock have no known number."
        detail = f"{folder} has room for {free // each:,} checkpoints of {shown_size(each)}, and the job keeps them all"
        return Finding(check, "note" if free >= needed + each else "failed", detail, fix)
    if count and settings.last_save_model_only and (not settings.enable or count == _saves_left(recipe.config, stored)):
        needed -= each - export
    detail = f"the job adds up to {shown_size(needed)} in checkpoints of {shown_size(each)}"
    detail += f", and {folder} has {shown_size(free)} free"
    if needed > free:
        fix = "Free some space, or put checkpoint.folder elsewhere."
        if count > 1:
            fix = "Lower checkpoint.keep_latest_k (0 keeps all), free some space, or put checkpoint.folder elsewhere."
        return Finding(check, "failed", detail, fix)
    return Finding(check, "ok", detail)


def more_checkpoints(config: Config, stored: list[int]) -> int | None:
    """Returns the most checkpoints that the folder will hold beyond `stored`, or None if that cannot be known."""
    left, kept = _saves_left(config, stored), config.checkpoint.keep_latest_k
    if not kept:
        return left
    # An old checkpoint is removed only once the new one is complete. The seed checkpoint is never removed.
    peak = max(1, kept + 1 - len([step for step in stored if step]))
    return peak if left is None else min(left, peak)


def _saves_left(config: Config, stored: list[int]) -> int | None:
    settings, last = config.checkpoint, config.training.steps
    done = max(stored, default=0) if settings.load_step < 0 else settings.load_step
    if done >= last:
        return 0
    if settings.interval_type == "seconds":
        return None
    saves = math.ceil(last / settings.interval) - done // settings.interval
    if settings.enable_first_step_checkpoint and not done and min(settings.interval, last) > 1:
        saves += 1
    return saves
