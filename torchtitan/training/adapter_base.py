"""Ties a job with adapters to its base: what it takes from a checkpoint, and how its own saves name the base."""

import contextlib
import functools
from pathlib import Path

from torchtitan.checkpoint.adapters import stored_digest
from torchtitan.checkpoint.buffers import SavedBuffers
from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.format.writer import write_shards
from torchtitan.checkpoint.interop.replacing import mark_as_base
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank, merged, open_native, with_base
from torchtitan.checkpoint.saver import Committer, SaveRequest
from torchtitan.checkpoint.select import store_of
from torchtitan.checkpoint.state import Adapters, Base, State, base_folder_name, is_copy_of_base
from torchtitan.checkpoint.store import CheckpointStore, owner_of
from torchtitan.checkpoint.tensors import TensorShard, TensorShards
from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, shown
from torchtitan.log import logger
from torchtitan.models.resolve import shape_from
from torchtitan.progress import task
from torchtitan.recipe.lora import with_adapters
from torchtitan.redaction import public_values
from torchtitan.runtime.shards import is_first_replica
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, open_folder
from torchtitan.training.job import Job
from torchtitan.training.start import StartingPoint

_INITIAL = "checkpoint.initial_load_path"


def with_base_for_job(start: StartingPoint, config: Config, world: World) -> OpenedCheckpoint:
    """Returns the checkpoint with its base's weights beside any adapters. All ranks call it together.

    A job that takes only the weights, and does not go on with the same adapters, gets them merged.
    """
    opened, state = start.checkpoint, start.checkpoint.state
    takes_weights = state.progress is None or (start.step is None and config.checkpoint.initial_load_model_only)
    if state.adapters is None:
        if config.lora.rank and start.step is not None and not takes_weights:
            raise InputError(
                f"lora.rank is {config.lora.rank}, but {opened.name} has no adapters. To train some on its weights, "
                f"give it as {_INITIAL}, with another job.dump_folder."
            )
        return opened
    with world.raise_on_all_ranks():
        import_plugins(config.job.plugins)  # one may add the checkpoint's family
        change = _other_adapters(config, state.adapters, opened)
    if change and not takes_weights:
        raise InputError(
            f"{opened.name} has other adapters than this job: {change}. Restore that, or start from its merged "
            f"weights: give it as {_INITIAL}, with initial_load_model_only = true and another job.dump_folder."
        )
    opened = with_base(opened, _with_named_base(config, start, world), world)
    if not change:
        return opened
    logger.info(f"The adapters of {opened.name} are merged into its weights, since {change}.")
    return merged(opened)


def _other_adapters(config: Config, saved: Adapters, opened: OpenedCheckpoint) -> str | None:
    """Says how the job's adapters differ from the checkpoint's, if they do."""
    if config.lora.rank != saved.rank:
        return f"lora.rank is {config.lora.rank}, not {saved.rank}"
    if (alpha := config.lora.alpha or config.lora.rank) != saved.alpha:
        return f"lora.alpha is {alpha:g}, not {saved.alpha:g}"
    lora = with_adapters(shape_from(opened.state.sizes), config).lora
    if lora and set(lora.weights) != set(saved.weights):
        return f"lora.targets is {shown(config.lora.targets)}, not {shown(opened.state.settings.get('lora.targets'))}"
    return None


def _with_named_base(config: Config, start: StartingPoint, world: World) -> Config:
    """If a run took its base from `initial_load_path`, that key must still name it, unless what it named is gone."""
    state, path = start.checkpoint.state, config.checkpoint.initial_load_path
    base = state.adapters and state.adapters.base
    if start.step is None or config.lora.base_path or not (base and base.is_initial and path):
        return config
    has_changed = public_values(path) != state.settings.get(_INITIAL)
    is_copied = is_copy_of_base(base.location, base.digest)
    if has_changed or (is_copied and from_first_rank(world, _is_checkpoint, open_folder(path))):
        return replace(config, {"lora.base_path": path})
    return config


def check_base_path(config: Config, start: StartingPoint | None) -> None:
    """Refuses to train adapters on the seed's weights if the job has named a base."""
    if not config.lora.base_path or (start and start.checkpoint.state.adapters):
        return
    if config.lora.rank and start is None:
        raise InputError(
            "lora.base_path only finds the base of a checkpoint with adapters, and this job has none. To train "
            f"adapters on those weights, give them as {_INITIAL}."
        )
    if config.lora.rank or not config.distillation.teacher:
        logger.warning("note: lora.base_path: no effect, since the job starts from no checkpoint with adapters.")


def narrow_base(job: Job) -> None:
    """Holds a loaded base in the compute dtype wherever that changes no value, as for one published in bfloat16.

    That spares its float32 weights and each step's casts. FSDP and a compiled graph need the dtype that they have seen.
    """
    recipe, config = job.recipe, job.recipe.config
    if not recipe.shape.lora or recipe.needs_fsdp or config.compile.is_on or config.training.bitwise:
        return
    for name, weight in job.model.weights.items():
        if name not in recipe.description.adapters and (narrow := weight.data.to(job.dtype)).float().equal(weight.data):
            weight.data = narrow


def keep_base(job: Job, start: StartingPoint | None, plain: State) -> tuple[Adapters | None, OpenedCheckpoint | None]:
    """Returns what the job's checkpoints say of their adapters, and the base if it lies anywhere.

    All ranks call it together, before the first step. A base that could be lost is copied to the checkpoint folder:
    one that was drawn from the seed or changed in loading, or that lies in another run, which may remove it.
    `plain` is the state of such a copy.
    """
    if (lora := job.recipe.shape.lora) is None:
        return None, None
    config, own = job.recipe.config, job.recipe.description.adapters
    weights = {name: weight for name, weight in job.model.weights.items() if name not in own}
    shards = {name: TensorShard.of(weight) for name, weight in weights.items() if is_first_replica(weight)}
    digest = weights_digest((shard_digests(_in_float32({name: shards[name]})) for name in shards), job.world)
    source = _source_of(job, start, digest)
    is_initial = bool(source and start and _is_initial(start))
    is_of_a_run = source and (source.state.progress or is_copy_of_base(source.address, digest))
    is_own_seed = start and start.step == 0 and not start.checkpoint.state.adapters
    if config.checkpoint.saves and (source is None or is_of_a_run or is_own_seed):
        source = _copy(job, shards, plain, digest, source)
    if source is None:
        return Adapters(lora.rank, lora.alpha, lora.weights, None), None
    if config.checkpoint.saves:
        from_first_rank(job.world, mark_as_base, Path(source.address))
    logger.info(f"The adapters' base has the digest {digest}, and is in {source.name}. Their checkpoints need it.")
    base = Base(digest, public_values(source.address), is_initial)
    return Adapters(lora.rank, lora.alpha, lora.weights, base), source


def _in_float32(shards: TensorShards) -> TensorShards:
    return {name: shard._replace(values=shard.values.float()) for name, shard in shards.items()}


def _source_of(job: Job, start: StartingPoint | None, digest: str) -> OpenedCheckpoint | None:
    """Returns the stored model from which the job has its base, if that has come through loading unchanged."""
    if start is None:
        return None
    opened, description = start.checkpoint, job.recipe.description
    if opened.state.adapters:
        saved = opened.state.adapters.base
        return opened.base if saved and saved.digest == digest else None
    shapes = {name: each.shape for name, each in description.unique_params.items() if name not in description.adapters}
    if not opened.address or any(opened.tensors.shapes.get(name) != shape for name, shape in shapes.items()):
        return None
    return opened if stored_digest(opened.tensors, shapes, job.world) == digest else None


def _is_initial(start: StartingPoint) -> bool:
    """Whether `checkpoint.initial_load_path` has named the base itself."""
    adapters = start.checkpoint.state.adapters
    if start.step is None:
        return adapters is None
    return bool(adapters and adapters.base and adapters.base.is_initial)


def _copy(
    job: Job, shards: TensorShards, state: State, digest: str, source: OpenedCheckpoint | None
) -> OpenedCheckpoint:
    """Saves the base as a checkpoint of weights alone, unless an earlier launch has. `source` is checked already."""
    world, store = job.world, CheckpointStore(store_of(job.recipe.config).folder / base_folder_name(digest))
    description = job.recipe.description
    names = description.unique_params.keys() - description.adapters
    if from_first_rank(world, _is_checkpoint, store[0]):
        with contextlib.suppress(Damaged):
            found = open_native(store[0], world)
            if (source and source.address == found.address) or stored_digest(found.tensors, names, world) == digest:
                return found
    with task("saving the adapters' base"):
        everything = {**_in_float32(shards), **SavedBuffers(job.model.buffers(), world).parts()}
        request = SaveRequest(0, "weights", state, weights_digest=weights_digest([shard_digests(everything)], world))
        Committer(store, 0, world.new_channel())(request, functools.partial(write_shards, shards=everything))
    return open_native(store[0], world)


def _is_checkpoint(folder: Folder) -> bool:
    with reported_as(RunError, f"Cannot read {folder}"):
        return owner_of(folder) != "other"
