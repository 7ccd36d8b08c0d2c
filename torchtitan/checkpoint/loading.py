"""Opens a checkpoint. Rank 0 reads what describes it, and sends that to the other ranks."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.format.index import SHARDS, index_from_json
from torchtitan.checkpoint.format.manifest import (
    METADATA,
    Checksum,
    raise_damage,
    read_checked,
    read_manifest,
    share_of_files,
    wrong_contents,
    wrong_sizes,
)
from torchtitan.checkpoint.format.reader import ShardSource
from torchtitan.checkpoint.interop.upstream import open_upstream
from torchtitan.checkpoint.run_folder import checkpoints_under, newest_under
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import owner_of
from torchtitan.checkpoint.tensors import OPTIMIZER, TensorSource
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError, RunError, either
from torchtitan.log import logger
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder

T = TypeVar("T")
_skimming = ContextVar("skimming", default=False)


@dataclass(frozen=True)
class Opened:
    name: str
    state: State
    tensors: TensorSource
    is_version_1: bool = False  # of our own format

    @property
    def has_optimizer(self) -> bool:
        return any(name.startswith(OPTIMIZER) for name in self.tensors.shapes)


class _Description(NamedTuple):
    state: State
    tensors: bytes | DcpSource  # shards.json, or what stands for it in version 1
    unchecked: dict[str, Checksum]  # the files that no read of tensors will check


def from_first_rank(world: World, work: Callable[..., T], *arguments: object) -> T:
    """Only rank 0 calls it. All ranks get its result, or raise its error."""
    results = []
    with world.raise_on_all_ranks():
        if world.rank == 0:
            results.append(work(*arguments))
    return world.broadcast(results)[0]


@contextlib.contextmanager
def skimming() -> Iterator[None]:
    """For a caller that loads no tensor: large files are judged by their sizes, and not read for their checksums."""
    token = _skimming.set(True)
    try:
        yield
    finally:
        _skimming.reset(token)


def open_ours(folder: Folder, world: World) -> Opened:
    """All ranks raise `Damaged` for any fault, except that damage in a tensor's bytes shows only when it is read."""
    state, tensors, unchecked = from_first_rank(world, _describe, folder)
    with world.raise_on_all_ranks():
        with reported_as(RunError, f"Cannot read {folder}"):
            own = {} if _skimming.get() else share_of_files(unchecked, world.rank, world.size)
            raise_damage(wrong_contents(folder, own))
        with reported_as(InputError, f"Cannot read {folder / SHARDS}"):
            source = ShardSource(folder, index_from_json(tensors)) if isinstance(tensors, bytes) else tensors
    return Opened(str(folder), state, source, is_version_1=not isinstance(tensors, bytes))


def _describe(folder: Folder) -> _Description:
    with reported_as(RunError, f"Cannot read {folder}"):
        files = read_manifest(folder).files
        raise_damage(fault for _, fault in wrong_sizes(folder, files))
        indexed = SHARDS in files
        large = (".distcp", ".safetensors", METADATA) if indexed else (".distcp", ".safetensors")
        small = {name: read_checked(folder, name, files[name]) for name in files if not name.endswith(large)}
    unchecked = {
        name: files[name] for name in files if name not in small and not (indexed and name.endswith(".distcp"))
    }
    with reported_as(InputError, f"Cannot read {folder}"):
        tensors = small[SHARDS] if indexed else DcpSource(folder, metadata=small[METADATA])
        return _Description(State.from_files(small), tensors, unchecked)


def open_checkpoint(folder: Folder, model: ModelConfig, world: World) -> Opened:
    """Opens a checkpoint that the user has named. `model` supplies what a foreign checkpoint does not record."""
    if opened := from_first_rank(world, _open_unless_ours, folder, model):
        logger.info(f"{folder} is from PyTorch's torchtitan, which records no checksums.")
    return opened or open_ours(folder, world)


def newest_in(folder: Folder) -> Folder:
    """The newest checkpoint in a run's folder, and any other folder as it is."""
    with reported_as(InputError, f"Cannot read {folder}"):
        newest = newest_under(folder) if owner_of(folder) == "other" else None
    if newest:
        logger.info(f"Using {newest}, the newest checkpoint of that run.")
    return newest or folder


def _open_unless_ours(folder: Folder, model: ModelConfig) -> Opened | None:
    with reported_as(InputError, f"Cannot read {folder}"):
        owner = owner_of(folder)
        if owner == "other":
            raise not_a_checkpoint(folder)
        return None if owner == "ours" else Opened(str(folder), *open_upstream(folder, model))


def not_a_checkpoint(folder: Folder) -> InputError:
    if not folder.list():
        return InputError(f"{folder} is not a checkpoint: it is not a folder, or is empty.")
    if inside := checkpoints_under(folder).all:
        return InputError(f"{folder} is not a checkpoint, but holds some. Use {either(inside[-3:])}.")
    return InputError(
        f"{folder} is not a checkpoint: it has no {METADATA}, config.json or params.json, or was never finished."
    )
