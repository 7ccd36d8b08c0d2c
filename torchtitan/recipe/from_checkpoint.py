"""Reads what a job will take from its checkpoint, without tensors or torch, for the checks before any rank starts."""

import contextlib
from typing import Any

from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.hf_config import CONFIG, read_sizes
from torchtitan.checkpoint.interop.meta_params import PARAMS, read_params
from torchtitan.checkpoint.select import CheckpointSummary, NoGoodCheckpoint, read_summary, select_checkpoint, store_of
from torchtitan.checkpoint.state import STATE, State
from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import InputError
from torchtitan.models.resolve import FLAVOR_SIZES, given_keys, inherited_keys
from torchtitan.recipe.schedule import keys_in_tokens
from torchtitan.runtime.attempt_record import restart_count
from torchtitan.runtime.environment import RankInfo
from torchtitan.storage.errors import ignore_missing, reported_as
from torchtitan.storage.folders import Folder, LocalFolder, open_folder
from torchtitan.storage.locations import is_url, user_path


def with_expected_model(config: Config) -> Config:
    """Fills in the family and sizes that the job's initial weights will supply, as far as they can be read."""
    location, model = config.checkpoint.initial_load_path, config.model
    given = given_keys(model)
    if "name" in given and (model.flavor.lower() != ModelConfig().flavor or given.keys() >= {*FLAVOR_SIZES}):
        return config
    # A job that resumes no longer needs the checkpoint that it began from.
    own = _selected_state(config)
    if not (location or (own and own.hints)):
        return config
    import_plugins(config.job.plugins)  # one may add the checkpoint's family
    sizes = own.sizes if own else checkpoint_sizes(str(location), merged=not config.lora.rank)
    with contextlib.suppress(ValueError):  # loading will name the damage
        return replace(config, {f"model.{name}": size for name, size in inherited_keys(model, sizes).items()})
    return config


def with_expected_batch(config: Config) -> Config:
    """Fills in the global batch that a resumed job will take from its checkpoint, if its timeline depends on it."""
    if config.training.global_batch_size != -1 or not (config.phases or keys_in_tokens(config)):
        return config
    return replace(config, {"training.global_batch_size": saved_batch(config) or -1})


def saved_batch(config: Config) -> int | None:
    """Returns the global batch of the checkpoint that the job will resume, if any."""
    state, settings = _selected_state(config), config.checkpoint
    if not state and settings.initial_load_path and not settings.initial_load_model_only:
        state = _state(open_folder(settings.initial_load_path))
    return state.settings.get("training.global_batch_size") if state and state.progress else None


def saved_row(config: Config) -> dict[str, Any]:
    """Returns the metrics of the step that the job would resume from, which are empty if there is none."""
    state = _selected_state(config)
    return dict(state.progress.row or {}) if state and state.progress else {}


def _selected_state(config: Config) -> State | None:
    """Returns the state of the job's own checkpoint, or None if it can load none, which loading will explain."""
    if not config.checkpoint.enable or config.checkpoint.create_seed_checkpoint:
        return None
    store = store_of(config)

    def read(step: int) -> CheckpointSummary:
        # Every rank may come here, and a checkpoint has a file for every rank.
        return read_summary(store[step], list_files=RankInfo.from_environment().rank == 0)

    with contextlib.suppress(InputError, NoGoodCheckpoint), reported_as(InputError, f"Cannot read {store.folder}"):
        selected = select_checkpoint(config, store.numbers(), read, restart_count() > 0)
        return selected.checkpoint.state if selected else None
    return None


def _state(folder: Folder) -> State | None:
    with contextlib.suppress(InputError, Damaged):
        return read_summary(folder, list_files=False).state
    return None


def _sizes_in(folder: Folder, merged: bool) -> dict[str, Any]:
    state = _state(folder)
    return dict(state.merged_sizes if merged else state.sizes) if state else {}


def checkpoint_sizes(location: str, merged: bool = True) -> dict[str, Any]:
    """Returns the sizes of the checkpoint's model. They are empty if unreadable, and opening it will say why.

    With `merged`, they are those that it has once any adapters are merged.
    """
    if is_url(location) and not hub.is_hub_id(location):
        return _sizes_in(open_folder(location), merged)
    folder = user_path(location)
    with contextlib.suppress(InputError):
        if hub.is_hub_id(location):
            # Hundreds of ranks would exhaust the hub's rate limit. Their launcher has fetched it for them.
            fetched = RankInfo.from_environment().rank and hub.cached(location, [CONFIG])
            folder = fetched or hub.download(location, [CONFIG])
    # A transient fault ends the job. If it went on with the default sizes, it could be refused as wrong input.
    with ignore_missing(location):
        if (folder / STATE).is_file():
            return _sizes_in(LocalFolder(str(folder)), merged)
        if (folder / CONFIG).is_file():
            return read_sizes(folder / CONFIG)
        if (folder / PARAMS).is_file():
            return {name: size for name, size in read_params(folder / PARAMS).items() if size != 0}
    return {}
