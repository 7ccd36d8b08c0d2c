"""Opens a checkpoint of any format by its path or hub id, and resolves the model that it holds."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.foreign import check_tokenizer_fits
from torchtitan.checkpoint.interop.hf_config import CONFIG, read_sizes
from torchtitan.checkpoint.interop.huggingface import SafetensorsSource, open_huggingface
from torchtitan.checkpoint.interop.meta import open_meta
from torchtitan.checkpoint.interop.meta_params import PARAMS
from torchtitan.checkpoint.loading import Opened, from_first_rank, newest_in, open_checkpoint
from torchtitan.checkpoint.store import owner_of
from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.models.resolve import FREE_OPTIONS, differences, inherited_keys, resolve_shape
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, LocalFolder, open_folder
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import (
    as_learned,
    load_tokenizer,
    stored_tokenizer_for,
    tokenizer_from,
    with_special_tokens,
)
from torchtitan.tokenizer.settings import HF, HF_FILES, TEMPLATE_FOLDER
from torchtitan.tokenizer.tiktoken_file import TIKTOKEN

_HUB_FILES = (
    *("*config.json", *HF_FILES, f"{TEMPLATE_FOLDER}/*.jinja"),
    *("model*.safetensors", "model.safetensors.index.json"),
)


def open_any(location: str, config: Config, world: World, in_hf: bool = False, exact: bool = False) -> Opened:
    """Reads our format, PyTorch's torchtitan's, Hugging Face's or Meta's. With `in_hf`, only Hugging Face's.

    A run's folder stands for its newest checkpoint, unless `exact` is set.
    """
    with world.raise_on_all_ranks():
        import_plugins(config.job.plugins)  # one may add the checkpoint's family
    on_hub = world.broadcast(hub.is_hub_id(location))
    folder = LocalFolder(str(_fetch_on_each_node(location, world))) if on_hub else open_folder(location)
    description = from_first_rank(world, _foreign_description, folder, location, in_hf)
    if description is None:
        opened = open_checkpoint(folder if exact else from_first_rank(world, newest_in, folder), config.model, world)
    else:
        assert isinstance(folder, LocalFolder)
        with world.raise_on_all_ranks(), reported_as(InputError, f"Cannot read {location}"):
            opened = _open_foreign(folder, location, config.model, description)
    insists = config.checkpoint.initial_load_in_hf_quantized and location == config.checkpoint.initial_load_path
    if insists and not (isinstance(opened.tensors, SafetensorsSource) and opened.tensors.is_quantized):
        raise InputError(
            f"checkpoint.initial_load_in_hf_quantized is true, but {location} has no float8 weights in Hugging Face's "
            "format. Leave it out."
        )
    return opened


def _fetch_on_each_node(location: str, world: World) -> Path:
    """The hub limits requests, so a rank asks it only if none before it has filled the cache that it sees."""
    commit, files = from_first_rank(world, _fetch, location)
    pinned = hub.at_commit(location, commit)
    for turn in (world.place.local_rank == 0, world.place.local_rank > 0):
        with world.raise_on_all_ranks():
            if turn:
                folder = hub.cached(pinned, files) or hub.download(pinned, _HUB_FILES)
    return folder


def _fetch(location: str) -> tuple[str, list[str]]:
    """The commit, and the names of its files that are needed."""
    logger.info(f"Fetching the repository {location} from the Hugging Face hub.{hub.not_a_folder(location)}")
    with reported_as(InputError, f"Cannot read {location}"):
        config = hub.download(location, [CONFIG]) / CONFIG
        try:
            if not config.is_file():
                raise InputError(f"It has no {CONFIG}, so it is not a model that transformers wrote.")
            read_sizes(config)  # a model that we cannot use is refused before its gigabytes arrive
        except InputError as error:
            raise InputError(f"{location} on the Hugging Face hub: {error}{hub.not_a_folder(location)}") from None
        folder = hub.download(location, _HUB_FILES)
        return folder.name, sorted(
            {file.relative_to(folder).as_posix() for pattern in _HUB_FILES for file in folder.glob(pattern)}
        )


def _foreign_description(folder: Folder, name: str, in_hf: bool) -> str | None:
    """The name of the file that describes the model, in a folder of Hugging Face's or Meta's."""
    with reported_as(InputError, f"Cannot read {name}"):
        files = folder.names()
        if in_hf and CONFIG not in files:
            raise InputError(f"checkpoint.initial_load_in_hf is true, but {name} is not a folder with a {CONFIG}.")
        if not in_hf and (not (CONFIG in files or PARAMS in files) or owner_of(folder) != "other"):
            return None
    if not isinstance(folder, LocalFolder):
        raise InputError(f"{name} is a Hugging Face or Meta folder, which is read only from a disk. Copy it to one.")
    return CONFIG if CONFIG in files else PARAMS


def _open_foreign(folder: LocalFolder, name: str, model: ModelConfig, description: str) -> Opened:
    is_hf = description == CONFIG
    state, source = open_huggingface(folder.path) if is_hf else open_meta(folder.path)

    # Meta keeps one tokenizer for all sizes, sometimes a folder up.
    places = [folder.path / HF] if is_hf else [folder.path / TIKTOKEN, folder.path.parent / TIKTOKEN]
    if path := next((place for place in places if place.is_file()), None):
        try:
            with reported_as(InputError, f"Cannot read {path}"):
                tokenizer = load_tokenizer(path)
            check_tokenizer_fits(tokenizer.needed_rows, state.sizes["vocab_size"], path)
            state = dataclasses.replace(state, tokenizer=tokenizer.files)
        except InputError:
            if model.tokenizer_path is None:  # else the user has replaced it
                raise
    return Opened(name, state, source)


class ResolvedModel(NamedTuple):
    config: Config  # with the model's family and sizes filled in
    shape: ModelShape
    tokenizer: Tokenizer | None


def resolve_model(config: Config, opened: Opened) -> ResolvedModel:
    """The checkpoint's model as it is, for any use but training. Its tokenizer, unless `config` names another."""
    state = opened.state
    inherited = inherited_keys(config.model, state.sizes, family_wins=True)
    config = replace(config, {f"model.{name}": value for name, value in inherited.items()})
    shape = resolve_shape(config.model)
    for name, (asked, size) in differences(shape, state.sizes).items():
        if name not in (*FREE_OPTIONS, "family"):
            raise InputError(
                f"model.{key_of(name)} is {shown(asked)} here, but {shown(size)} in {opened.name}. Leave it out."
            )

    tokenizer = None
    if config.model.tokenizer_path:
        tokenizer = load_tokenizer(config.model.tokenizer_path)
        tokenizer = stored_tokenizer_for(state.tokenizer, tokenizer) or tokenizer
        check_tokenizer_fits(tokenizer.needed_rows, shape.vocab_size, config.model.tokenizer_path)
        if state.settings.get("data.chat_template"):
            tokenizer = tokenizer.with_templates(state.tokenizer)  # the one that the model has learned
        tokenizer = as_learned(tokenizer, state.tokenizer)
    elif state.tokenizer:
        tokenizer = tokenizer_from(state.tokenizer)
    # A run on token files stores the default tokenizer, which may have nothing to do with them.
    if tokenizer is None or tokenizer.needed_rows > shape.vocab_size:
        return ResolvedModel(config, shape, None)
    tokenizer = with_template(tokenizer.for_rope(getattr(shape, "rope_scaling", None)), config.data.chat_template)
    return ResolvedModel(config, shape, with_special_tokens(tokenizer, config.data.special_tokens, shape.vocab_size))
