"""Writes the mean of several checkpoints' weights as a new checkpoint, a tensor at a time."""

import math
import os
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.conversion import new_folder
from torchtitan.checkpoint.interop.hf_config import portable_sizes
from torchtitan.checkpoint.interop.hints import hints_for
from torchtitan.checkpoint.open import OpenedCheckpoint, open_any, resolve_model
from torchtitan.checkpoint.saver import save_weights
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.checkpoint.tensors import EMA, read_whole, weight_shapes
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.models.resolve import FREE_OPTIONS, differences
from torchtitan.models.shape import key_of
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import open_folder
from torchtitan.tokenizer.loading import tokenizer_from


def average_checkpoints(
    world: World,
    config: Config,
    sources: Sequence[str],
    destination: str,
    shares: Sequence[float] | None,
    ema: bool,
    overwrite: bool = False,
) -> None:
    """Writes the weighted mean of `sources`, or with `ema`, of their EMAs. The last source supplies the rest."""
    shares = _checked(shares or [1.0] * len(sources), len(sources))
    _check_apart_from_a_run(destination)
    folder = new_folder(destination, overwrite)
    opened = [open_any(source, config, world) for source in sources]
    last = opened[-1]
    for other in opened[:-1]:
        _check_tensors(other, last)
    _, shape, tokenizer = resolve_model(config, last)
    for other in opened:
        if ema and not (other.state.progress and other.state.progress.ema_shares):
            raise InputError(f"{other.name} has no running average. training.ema_decay makes a run keep one.")
        for name, (own, size) in differences(shape, other.state.sizes).items():
            words = f"model.{key_of(name)} is {shown(size)} in {other.name}, but {shown(own)} in the average"
            if name not in FREE_OPTIONS:
                raise InputError(f"These are different models: {words}.")
            logger.warning(f"{words}.")
        if _tokenizers_differ(other.state, last.state):
            raise InputError(f"These are different models: {other.name} and {last.name} have different tokenizers.")

    sizes = portable_sizes(shape)
    settings = {
        key: last.state.settings[key] for key in ("debug.seed", "training.seq_len") if key in last.state.settings
    }
    files = tokenizer.files if tokenizer else last.state.tokenizer
    state = State(sizes, files, settings, hints=hints_for(last.state, tokenizer))
    save_weights(folder, state, _means(opened, shares, ema))


def _check_apart_from_a_run(destination: str) -> None:
    parent, name = os.path.split(destination.rstrip("/"))
    with reported_as(InputError, f"Cannot write to {destination}"):
        is_among_steps = (
            re.fullmatch(r"step-0*[1-9]\d*", name) and CheckpointStore(open_folder(parent or ".")).numbers()
        )
    if is_among_steps:
        raise InputError(
            f"An average has no step, and a job that found {name} in {parent or '.'} would start over from it. Write "
            "it to a folder of its own, such as averaged/step-0, and give that as checkpoint.initial_load_path."
        )


def _checked(shares: Sequence[float], count: int) -> Sequence[float]:
    if len(shares) != count:
        raise InputError(f"--weights needs one number for each of the {count} checkpoints, and has {len(shares)}.")
    if not (all(share >= 0 for share in shares) and 0 < sum(shares) < math.inf):
        raise InputError("--weights should be finite, none negative and not all 0.")
    return shares


def _check_tensors(first: OpenedCheckpoint, second: OpenedCheckpoint) -> None:
    ours, theirs = weight_shapes(first.tensors), weight_shapes(second.tensors)
    for name in sorted(ours | theirs):
        if ours.get(name) != theirs.get(name):
            here, there = (list(shapes[name]) if name in shapes else "absent" for shapes in (ours, theirs))
            raise InputError(
                f"These are different models: {name} is {here} in {first.name}, but {there} in {second.name}."
            )


def _tokenizers_differ(first: State, second: State) -> bool:
    if not (first.tokenizer and second.tokenizer) or first.tokenizer == second.tokenizer:
        return False
    return not tokenizer_from(first.tokenizer).gives_same_ids(tokenizer_from(second.tokenizer))


def _means(opened: Sequence[OpenedCheckpoint], shares: Sequence[float], ema: bool) -> Iterator[tuple[str, Tensor]]:
    last = opened[-1].tensors
    for name in weight_shapes(last):
        if not last.dtypes[name].is_floating_point:  # such as a count
            yield name, read_whole(last, name)
            continue
        mean, total = torch.zeros(last.shapes[name], dtype=torch.promote_types(last.dtypes[name], torch.float32)), 0.0
        for each, share in zip(opened, shares, strict=True):
            if share:
                stored = EMA + name if ema and EMA + name in each.tensors.shapes else name  # a buffer has no average
                total += share
                mean.lerp_(read_whole(each.tensors, stored, mean.dtype), share / total)
        yield name, mean
