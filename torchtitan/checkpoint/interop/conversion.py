"""Converts a checkpoint of any format to a Hugging Face folder, or to a `step-0` of ours."""

import dataclasses
import json
import os

import torch

from torchtitan.checkpoint.format.manifest import MANIFEST, read_manifest
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.export import Export
from torchtitan.checkpoint.interop.foreign import check_weights
from torchtitan.checkpoint.interop.hf_config import architecture_for, portable_sizes, to_document
from torchtitan.checkpoint.interop.hints import Hints, generation_document, hints_for, token_fields, with_ends_of_turns
from torchtitan.checkpoint.interop.huggingface import SafetensorsSource
from torchtitan.checkpoint.interop.peft_adapter import AdapterExport
from torchtitan.checkpoint.interop.replacing import check_only_an_export, check_same_model
from torchtitan.checkpoint.open import OpenedCheckpoint, merged, open_any, open_stored, resolve_model, with_base
from torchtitan.checkpoint.saver import save_weights
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import owner_of
from torchtitan.checkpoint.tensors import read_whole, weight_shapes
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, shown
from torchtitan.log import logger
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.models.resolve import differences
from torchtitan.models.shape import ModelShape, key_of
from torchtitan.models.specs.decoder import EXPERT_BIAS
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, LocalFolder, open_folder, writing_whole
from torchtitan.storage.locations import HUB_SCHEME, is_url, user_path
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import is_far_smaller, is_packaged
from torchtitan.tokenizer.settings import HF_CONFIG, document_in

_USUAL_LENGTH = 2048


def plan_export(
    shape: ModelShape,
    tokenizer: Tokenizer | None,
    hints: Hints,
    seq_len: int | None,
    dtype: str | None,
    named: bool = False,
) -> Export:
    """`seq_len` is what the model was last trained on. `named` says that the user chose the tokenizer."""
    architecture = architecture_for(shape)
    assert isinstance(shape, DecoderShape)
    if shape.moe_n_experts and shape.moe_bias_update_rate and not architecture.expert_bias:
        raise InputError(
            f"This model cannot be written for Hugging Face: model.moe.bias_update_rate = {shape.moe_bias_update_rate} "
            f"gives its routers a bias, which those of a {architecture.class_name} lack. Set it to 0."
        )
    room = (architecture.mtp.max_depth or shape.mtp_depth) if architecture.mtp else 0
    if shape.mtp_depth > room:
        logger.warning(
            f"note: a {architecture.class_name} has a place for {room} of this model's {shape.mtp_depth} depths of "
            "multi-token prediction. The export leaves out the rest, which does not change the next token's logits."
        )
        shape = dataclasses.replace(shape, mtp_depth=room)
    if tokenizer is None or tokenizer.needed_rows > shape.vocab_size:
        logger.warning("The export will have no tokenizer: none is known that fits. Name one as model.tokenizer_path.")
        tokenizer = None
    # A run on token files stores the packaged tokenizer if it names none, and may have trained every row.
    elif is_far_smaller(tokenizer, shape.vocab_size) and is_packaged(tokenizer) and not named:
        logger.warning(
            f"The export will have no tokenizer: the packaged one has {tokenizer.vocab_size:,} tokens for "
            f"{shape.vocab_size:,} rows. Name the one that the model was trained with as model.tokenizer_path."
        )
        tokenizer = None
    forced = architecture.tokenizer_class
    if tokenizer and forced and forced not in tokenizer.files.get(HF_CONFIG, ""):
        logger.warning(
            f"For a {architecture.class_name}, AutoTokenizer always uses {forced}, which may encode text differently "
            "from this tokenizer. Load the export's with PreTrainedTokenizerFast.from_pretrained."
        )
    tokenizer = tokenizer.for_rope(shape.rope_scaling) if tokenizer else None
    source, length = hints.get("config", {}), max(seq_len or 0, hints.get("context_length", 0)) or _USUAL_LENGTH
    config = to_document(shape, architecture, length, source) | token_fields(hints, tokenizer)
    generation = generation_document(hints, tokenizer, _padding(tokenizer, shape.vocab_size))
    files = for_transformers(tokenizer) if tokenizer else {}
    # The tokenizer truncates to this length. If it was the model's, it grows with the model's.
    before, settings = source.get("max_position_embeddings"), document_in(files, HF_CONFIG)
    if before and settings.get("model_max_length") == before != config["max_position_embeddings"]:
        files[HF_CONFIG] = json.dumps(settings | {"model_max_length": config["max_position_embeddings"]}, indent=2)
    return Export(shape, architecture, getattr(torch, dtype) if dtype else None, config, generation, files)


def _padding(tokenizer: Tokenizer | None, rows: int) -> range:
    """Returns the rows that stand for no token."""
    return range(tokenizer.vocab_size, rows) if tokenizer else range(0)


def export_checkpoint(
    world: World,
    config: Config,
    source: str,
    destination: str,
    dtype: str | None,
    overwrite: bool = False,
    adapter: bool = False,
) -> None:
    """The export appears whole or not at all. It may replace this run's or model's export, or any with `overwrite`.

    With `adapter`, it holds the checkpoint's adapters in the form of `peft`. Otherwise they are merged.
    """
    if is_url(destination):
        raise InputError(f"An export goes to a disk, and {destination} is a URL. Export, then copy the folder.")
    target = user_path(destination).resolve()
    check_only_an_export(target)
    opened = with_base(open_stored(source, config, world), config, world)
    if opened.base and os.path.realpath(opened.base.address) == str(target):
        raise InputError(f"{destination} is the base that the adapters of {opened.name} need. Choose another folder.")
    if not adapter:
        opened = merged(opened)
    _, shape, tokenizer = resolve_model(config, opened)
    hints, seq_len = hints_for(opened.state, tokenizer), opened.state.trained_length
    hints = with_ends_of_turns(hints, tokenizer) if config.data.chat_template else hints
    whole = plan_export(shape, tokenizer, hints, seq_len, dtype, named=bool(config.model.tokenizer_path))
    assert isinstance(shape, DecoderShape)
    export = _plan_adapter_export(opened, whole) if adapter else whole
    if not adapter:
        check_weights(weight_shapes(opened.tensors), shape, source, f"a {shape.family} of its sizes")
    whole.check(opened.tensors)
    progress = opened.state.progress
    run_id = progress.row.get("run_id") if progress and progress.row else None
    if not overwrite:
        check_same_model(target, export, opened.tensors, run_id)

    folder = LocalFolder(str(target))
    with reported_as(RunError, f"Could not write {target}"), writing_whole(folder, concurrent=True) as draft:
        export.write(opened.tensors, draft.writing, run_id)
        check_only_an_export(target)


def _plan_adapter_export(opened: OpenedCheckpoint, whole: Export) -> AdapterExport:
    """Refuses adapters that would not give this model on the base as `transformers` loads it."""
    adapters, base, advice = opened.state.adapters, opened.base, "Export it without --adapter."
    if adapters is None or base is None:
        raise InputError(f"{opened.name} has no adapters, which only a job with lora.rank trains. {advice}")
    shape = dataclasses.replace(whole.shape, mtp_depth=0)
    for name, (own, size) in differences(shape, {**base.state.sizes, "mtp_depth": 0}).items():
        if name != "family":
            raise InputError(
                f"An adapter cannot say that model.{key_of(name)} is {shown(own)} in {opened.name}, but {shown(size)} "
                f"in its base. {advice}"
            )
    for name in shape.spec.buffers(EXPERT_BIAS):
        moved = read_whole(opened.tensors, name)
        if (moved != (read_whole(base.tensors, name) if name in base.tensors.shapes else 0)).any():
            raise InputError(f"An adapter has no place for {name}, which differs from that of the base. {advice}")
    if beyond := set(adapters.weights) - shape.spec.tensors(with_tied=True).keys():
        logger.warning(
            f"note: transformers does not load multi-token prediction, so the export leaves out its {len(beyond)} "
            "adapters. That does not change the next token's logits."
        )
    storage = base.tensors.storage if isinstance(base.tensors, SafetensorsSource) else None
    fields: dict[str, str | None] = {"base_model_name_or_path": None}
    if storage is None:
        logger.warning(f"note: peft needs the base for transformers. `checkpoint export {base.name} DST` writes it.")
    elif hub.is_hub_id(base.address):
        repository, _, commit = base.address.removeprefix(HUB_SCHEME).partition("@")
        fields = {"base_model_name_or_path": repository, "revision": commit}
    else:
        fields = {"base_model_name_or_path": base.address}
    architecture = storage.architecture if storage else whole.architecture
    halves = bool(storage and storage.latent_pairs_halves)
    return AdapterExport(adapters, shape.spec, architecture, halves, whole.dtype, fields, whole.tokenizer)


def import_checkpoint(world: World, config: Config, source: str, destination: str, overwrite: bool = False) -> None:
    """Each tensor keeps its dtype, so that an export gives the same bits back."""
    folder = new_folder(destination, overwrite)
    opened = open_any(source, config, world)
    _, shape, tokenizer = resolve_model(config, opened)
    if not family_of(shape).has_specs:
        raise InputError(f"Only a family of layer specs can be imported, and model.name is {shape.family!r}.")
    if tokenizer is None:
        logger.warning(f"{source} has no tokenizer.json or tiktoken file. Name one as --model.tokenizer_path.")
    state = State(portable_sizes(shape), tokenizer.files if tokenizer else {}, hints=hints_for(opened.state, tokenizer))
    tensors = ((name, read_whole(opened.tensors, name)) for name in weight_shapes(opened.tensors))
    save_weights(folder, state, tensors)


def new_folder(destination: str, overwrite: bool = False) -> Folder:
    """Opens an empty folder. With `overwrite` it may hold a checkpoint, but only files that its manifest lists."""
    folder = open_folder(destination if is_url(destination) else os.path.realpath(os.path.expanduser(destination)))
    with reported_as(InputError, f"Cannot write to {folder}"):
        names = set(folder.list())
        is_file = isinstance(folder, LocalFolder) and folder.path.is_file()
        manifest = read_manifest(folder) if owner_of(folder) == "ours" else None
    if is_file or (names and not (manifest and names <= {MANIFEST, *manifest.files})):
        raise InputError(f"{destination} is not empty. Choose a new folder, such as {destination}/step-0.")
    if manifest and not overwrite:
        raise InputError(
            f"{destination} is not empty: it holds a checkpoint of step {manifest.step}, which would be lost. Choose a "
            "new folder, or add --overwrite to replace it."
        )
    return folder
