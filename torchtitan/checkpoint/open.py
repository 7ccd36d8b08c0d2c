"""Opens a checkpoint of any format by its path or hub id, and resolves the model that it holds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from torchtitan.checkpoint.adapters import Merged, WithBase, stored_digest
from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.format.index import index_from_json
from torchtitan.checkpoint.format.manifest import (
    METADATA,
    SHARDS,
    Checksum,
    Damaged,
    raise_damage,
    read_checked,
    read_manifest,
    share_of_files,
    wrong_contents,
    wrong_sizes,
)
from torchtitan.checkpoint.format.reader import ShardSource
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.foreign import check_tokenizer_fits, tensor_shapes
from torchtitan.checkpoint.interop.hf_config import CONFIG, read_sizes
from torchtitan.checkpoint.interop.huggingface import SafetensorsSource, open_huggingface
from torchtitan.checkpoint.interop.meta import open_meta
from torchtitan.checkpoint.interop.meta_params import PARAMS
from torchtitan.checkpoint.interop.peft_adapter import ADAPTER_CONFIG
from torchtitan.checkpoint.interop.upstream import open_upstream
from torchtitan.checkpoint.migrate import TokenCheck, metadata_of_unindexed, migrate_state, token_check_of
from torchtitan.checkpoint.select import checkpoints_under, newest_under
from torchtitan.checkpoint.state import Base, State, base_folder_name, is_copy_of_base
from torchtitan.checkpoint.store import owner_of
from torchtitan.checkpoint.tensors import OPTIMIZER, TensorSource
from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import InputError, RunError, either, shown
from torchtitan.log import logger
from torchtitan.models.resolve import FREE_OPTIONS, differences, inherited_keys, resolve_shape, shape_from
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.runtime.device import has_bfloat16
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

T = TypeVar("T")
_skips_checksums = ContextVar("skimming", default=False)
_SET_BASE_PATH = "Set lora.base_path to where that base is now."
_HUB_FILES = (
    *("*config.json", *HF_FILES, f"{TEMPLATE_FOLDER}/*.jinja"),
    *("model*.safetensors", "model.safetensors.index.json"),
)


@dataclass(frozen=True)
class OpenedCheckpoint:
    name: str
    state: State
    tensors: TensorSource
    token_check: TokenCheck = "always"
    address: str = ""  # finds it again from any folder: an absolute path, a URL, or a hub id with its commit
    base: "OpenedCheckpoint | None" = None  # that of its adapters, once `with_base` has found it

    @property
    def has_optimizer(self) -> bool:
        return any(name.startswith(OPTIMIZER) for name in self.tensors.shapes)


class _StoredDescription(NamedTuple):
    """Rank 0 reads this, and sends it to the other ranks."""

    state: State
    tensors: bytes | TensorSource  # the index, which each rank parses, or the tensors of an earlier format
    unchecked: dict[str, Checksum]  # the files that no read of tensors will check
    token_check: TokenCheck


def from_first_rank(world: World, work: Callable[..., T], *arguments: object) -> T:
    """Runs `work` on rank 0 alone. All ranks get its result, or raise its error."""
    results = []
    with world.raise_on_all_ranks():
        if world.rank == 0:
            results.append(work(*arguments))
    return world.broadcast(results)[0]


@contextlib.contextmanager
def skipping_checksums() -> Iterator[None]:
    """Judges large files by their sizes and not their checksums during the block, for a caller that loads no tensor."""
    token = _skips_checksums.set(True)
    try:
        yield
    finally:
        _skips_checksums.reset(token)


def open_native(folder: Folder, world: World) -> OpenedCheckpoint:
    """All ranks raise `Damaged` for any fault, except that damage in a tensor's bytes shows only when it is read."""
    found = from_first_rank(world, _describe, folder, world.device)
    with world.raise_on_all_ranks():
        with reported_as(RunError, f"Cannot read {folder}"):
            own = {} if _skips_checksums.get() else share_of_files(found.unchecked, world.rank, world.size)
            raise_damage(wrong_contents(folder, own))
        with reported_as(InputError, f"Cannot read {folder / SHARDS}"):
            tensors = found.tensors
            source = ShardSource(folder, index_from_json(tensors)) if isinstance(tensors, bytes) else tensors
    return OpenedCheckpoint(str(folder), found.state, source, found.token_check, _address(folder))


def _address(folder: Folder) -> str:
    return str(folder.path.absolute()) if isinstance(folder, LocalFolder) else str(folder)


def _describe(folder: Folder, device: torch.device) -> _StoredDescription:
    with reported_as(RunError, f"Cannot read {folder}"):
        files = read_manifest(folder).files
        raise_damage(fault for _, fault in wrong_sizes(folder, files))
        large = {name: files[name] for name in files if name.endswith((".distcp", ".safetensors", METADATA))}
        small = {name: read_checked(folder, name, files[name]) for name in files if name not in large}
        metadata = metadata_of_unindexed(folder, files)
    with reported_as(InputError, f"Cannot read {folder}"):
        state = migrate_state(State.from_files(small), lambda: has_bfloat16(device))
    token_check = token_check_of(state, files)
    if metadata is not None:
        del large[METADATA]  # it has just been checked
        return _StoredDescription(state, DcpSource(folder, metadata=metadata), large, token_check)
    unchecked = {name: checksum for name, checksum in large.items() if not name.endswith(".distcp")}
    return _StoredDescription(state, small[SHARDS], unchecked, token_check)


def open_checkpoint(folder: Folder, model: ModelConfig, world: World) -> OpenedCheckpoint:
    """Opens a checkpoint that the user has named. `model` supplies what a foreign checkpoint does not record."""
    if opened := from_first_rank(world, _open_unless_ours, folder, model):
        logger.info(f"{folder} is from PyTorch's torchtitan, which records no checksums.")
    return opened or open_native(folder, world)


def newest_in(folder: Folder) -> Folder:
    """Returns the newest checkpoint in a run's folder, and any other folder as it is."""
    with reported_as(InputError, f"Cannot read {folder}"):
        newest = newest_under(folder) if owner_of(folder) == "other" else None
    if newest:
        logger.info(f"Using {newest}, the newest checkpoint of that run.")
    return newest or folder


def _open_unless_ours(folder: Folder, model: ModelConfig) -> OpenedCheckpoint | None:
    with reported_as(InputError, f"Cannot read {folder}"):
        owner = owner_of(folder)
        if owner == "other":
            raise not_a_checkpoint(folder)
        if owner == "ours":
            return None
        return OpenedCheckpoint(str(folder), *open_upstream(folder, model), address=_address(folder))


def not_a_checkpoint(folder: Folder) -> InputError:
    if not folder.list():
        return InputError(f"{folder} is not a checkpoint: it is not a folder, or is empty.")
    if ADAPTER_CONFIG in folder.names():
        return InputError(
            f"{folder} holds an adapter for peft, which is not a whole model. Use the checkpoint that it was exported "
            "from, or merge it into its base with peft's merge_and_unload."
        )
    if inside := checkpoints_under(folder).all:
        return InputError(f"{folder} is not a checkpoint, but holds some. Use {either(inside[-3:])}.")
    return InputError(
        f"{folder} is not a checkpoint: it has no {METADATA}, config.json or params.json, or was never finished."
    )


def open_any(location: str, config: Config, world: World, in_hf: bool = False, exact: bool = False) -> OpenedCheckpoint:
    """Reads our format, PyTorch's torchtitan's, Hugging Face's or Meta's. With `in_hf`, only Hugging Face's.

    A run's folder stands for its newest checkpoint, unless `exact` is set. Any adapters come merged into their base.
    """
    return merged(with_base(open_stored(location, config, world, in_hf, exact), config, world))


def open_stored(
    location: str, config: Config, world: World, in_hf: bool = False, exact: bool = False
) -> OpenedCheckpoint:
    """Works as `open_any` does, but a checkpoint with adapters has only the tensors that it holds itself."""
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
        address = hub.at_commit(location, folder.name) if on_hub else _address(folder)
        opened = dataclasses.replace(opened, address=address)
    insists = config.checkpoint.initial_load_in_hf_quantized and location == config.checkpoint.initial_load_path
    if insists and not (isinstance(opened.tensors, SafetensorsSource) and opened.tensors.is_quantized):
        raise InputError(
            f"checkpoint.initial_load_in_hf_quantized is true, but {location} has no float8 or MXFP4 weights in "
            "Hugging Face's format. Leave it out."
        )
    return opened


def with_base(opened: OpenedCheckpoint, config: Config, world: World, advice: str = _SET_BASE_PATH) -> OpenedCheckpoint:
    """Finds the base of any adapters, checks its digest, and adds its weights. All ranks call it together."""
    if not (opened.state.adapters and (wanted := opened.state.adapters.base)):
        return opened
    names, faults = _base_weights(opened.state), {}
    for location in [config.lora.base_path] if config.lora.base_path else _places_of_base(opened, wanted, config):
        try:
            base = _checked_base(location, names, wanted.digest, config, world)
        except (InputError, Damaged) as error:
            faults[location] = error
        else:
            return dataclasses.replace(opened, tensors=WithBase(opened.tensors, base.tensors, names), base=base)
    damaged = (error for error in faults.values() if isinstance(error, Damaged))
    fault = next(damaged, None) or faults.get(wanted.location) or next(iter(faults.values()))
    raise InputError(
        f"{opened.name} holds adapters for the base with the digest {wanted.digest}, which was in {wanted.location}. "
        f"{fault} {advice}"
    )


def _base_weights(state: State) -> dict[str, torch.Size]:
    return tensor_shapes(shape_from(state.sizes))


def _places_of_base(opened: OpenedCheckpoint, base: Base, config: Config) -> list[str]:
    """A run's own copy moves with the run. It lies beside the steps, and so one folder above a last save."""
    places = [base.location]
    if is_copy_of_base(base.location, base.digest) and opened.address:
        parents = (opened.address.rstrip("/").rsplit("/", levels)[0] for levels in (1, 2))
        places = [*(f"{parent}/{base_folder_name(base.digest)}/step-0" for parent in parents), *places]
    if base.is_initial and config.checkpoint.initial_load_path:
        places.append(config.checkpoint.initial_load_path)
    return list(dict.fromkeys(places))


def _checked_base(
    location: str, weights: Mapping[str, torch.Size], digest: str, config: Config, world: World
) -> OpenedCheckpoint:
    base = open_stored(location, config, world)
    if other := [name for name, shape in weights.items() if base.tensors.shapes.get(name) != shape]:
        raise InputError(f"{base.name} is not that base: it has no {other[0]} of {list(weights[other[0]])}.")
    if not _skips_checksums.get() and (found := stored_digest(base.tensors, weights, world)) != digest:
        raise InputError(f"{base.name} is not that base: its weights have the digest {found}.")
    return base


def merged(opened: OpenedCheckpoint) -> OpenedCheckpoint:
    """Returns the plain model that a checkpoint's adapters make with their base. Call `with_base` first."""
    state = opened.state
    if (adapters := state.adapters) is None:
        return opened
    tensors = Merged(opened.tensors, _base_weights(state), adapters.alpha / adapters.rank)
    state = dataclasses.replace(state, sizes=state.merged_sizes, adapters=None)
    return dataclasses.replace(opened, state=state, tensors=tensors, address="", base=None)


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
    """Downloads a model, and returns its commit and the names of its files."""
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
    """Returns the name of the file that describes the model, in a folder of Hugging Face's or Meta's."""
    with reported_as(InputError, f"Cannot read {name}"):
        files = folder.names()
        if in_hf and CONFIG not in files:
            raise InputError(f"checkpoint.initial_load_in_hf is true, but {name} is not a folder with a {CONFIG}.")
        if not in_hf and (not (CONFIG in files or PARAMS in files) or owner_of(folder) != "other"):
            return None
    if not isinstance(folder, LocalFolder):
        raise InputError(f"{name} is a Hugging Face or Meta folder, which is read only from a disk. Copy it to one.")
    return CONFIG if CONFIG in files else PARAMS


def _open_foreign(folder: LocalFolder, name: str, model: ModelConfig, description: str) -> OpenedCheckpoint:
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
    return OpenedCheckpoint(name, state, source)


class ResolvedModel(NamedTuple):
    config: Config  # with the model's family and sizes filled in
    shape: ModelShape
    tokenizer: Tokenizer | None


def resolve_model(config: Config, opened: OpenedCheckpoint) -> ResolvedModel:
    """Resolves the checkpoint's model for any use but training, with its own tokenizer unless `config` names one."""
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
