"""Converts a checkpoint of any format to a Hugging Face folder, or to a `step-0` of ours."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from torchtitan.checkpoint.folders import Folder, LocalFolder, open_folder, reported_as
from torchtitan.checkpoint.interop.export import Export, foreign_contents
from torchtitan.checkpoint.interop.foreign import check_weights
from torchtitan.checkpoint.interop.hf_config import architecture_for, portable_sizes, to_document
from torchtitan.checkpoint.interop.hints import Hints, generation_document, hints_for, token_fields, with_ends_of_turns
from torchtitan.checkpoint.native.commit import Save, save_alone
from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import read_whole, weight_shapes
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.models.shape import ModelShape
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World
from torchtitan.text_files import user_path
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import is_packaged
from torchtitan.tokenizer.settings import HF_CONFIG, HF_FILES, document_in

_USUAL_LENGTH = 2048


def plan_export(
    shape: ModelShape, tokenizer: Tokenizer | None, hints: Hints, seq_len: int | None, dtype: str | None
) -> Export:
    """`seq_len` is what the model was last trained on."""
    architecture = architecture_for(shape)
    assert isinstance(shape, DecoderShape)
    if shape.moe_n_experts and shape.moe_bias_update_rate and not architecture.expert_bias:
        raise InputError(
            f"This model cannot be written for Hugging Face: model.moe.bias_update_rate = {shape.moe_bias_update_rate} "
            f"gives its routers a bias, which those of a {architecture.class_name} lack. Set it to 0."
        )
    if tokenizer is None or tokenizer.needed_rows > shape.vocab_size:
        logger.warning("The export will have no tokenizer: none is known that fits. Name one as model.tokenizer_path.")
        tokenizer = None
    forced = architecture.tokenizer_class
    if tokenizer and forced and forced not in tokenizer.files.get(HF_CONFIG, ""):
        logger.warning(
            f"For a {architecture.class_name}, AutoTokenizer always uses {forced}, which may encode text differently "
            "from this tokenizer. Load the export's with PreTrainedTokenizerFast.from_pretrained."
        )
    tokenizer = tokenizer and tokenizer.for_rope(shape.rope_scaling)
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
    """The rows that stand for no token."""
    if tokenizer is None:
        return range(0)
    # A run on token files stores the packaged tokenizer if it names none, and may have trained every row.
    if rows > 2 * tokenizer.vocab_size and is_packaged(tokenizer):
        logger.warning(
            f"The export has the packaged tokenizer, with {tokenizer.vocab_size:,} tokens for {rows:,} rows, and any "
            "row can be sampled. If the model was trained on another's tokens, name it as model.tokenizer_path."
        )
        return range(0)
    return range(tokenizer.vocab_size, rows)


def export_checkpoint(world: World, config: Config, source: str, destination: str, dtype: str | None) -> None:
    """The folder appears whole or not at all. It may replace an earlier export, and nothing else."""
    if "://" in destination:
        raise InputError(f"An export goes to a disk, and {destination} is a URL. Export, then copy the folder.")
    target = user_path(destination).resolve()
    _check_replaceable(target)
    opened = open_any(source, config, world)
    _, shape, tokenizer = resolve_model(config, opened)
    hints, seq_len = hints_for(opened.state, tokenizer), opened.state.trained_length
    hints = with_ends_of_turns(hints, tokenizer) if config.data.chat_template else hints
    export = plan_export(shape, tokenizer, hints, seq_len, dtype)
    check_weights(weight_shapes(opened.tensors), export.shape, source, f"a {shape.family} of its sizes")
    export.check(opened.tensors)

    with reported_as(InputError, f"Cannot write to {target.parent}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
    try:
        with reported_as(RunError, f"Could not write {target}"):
            draft = LocalFolder(str(scratch / "new"))
            draft.path.mkdir()
            export.write(opened.tensors, draft.writing)
            _check_replaceable(target)
            if target.exists():
                target.rename(scratch / "old")
            draft.move_to(LocalFolder(str(target)))
    finally:
        if (scratch / "old").exists() and not target.exists():
            (scratch / "old").rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(target: Path) -> None:
    with reported_as(InputError, f"Cannot export to {target}"):
        others = foreign_contents(target, HF_FILES) if target.exists() else []
        if os.path.ismount(target) or target == Path.cwd():
            raise InputError(f"{target} is a mount point or the current folder. Export to a new folder inside it.")
    if others:
        more = f" and {len(others) - 1} more" * (len(others) > 1)
        raise InputError(f"{target} holds {others[0]}{more}, which no export wrote. Choose a new or empty folder.")


def import_checkpoint(world: World, config: Config, source: str, destination: str) -> None:
    """Each tensor keeps its dtype, so that an export gives the same bits back."""
    folder = new_folder(destination)
    opened = open_any(source, config, world)
    _, shape, tokenizer = resolve_model(config, opened)
    if family_of(shape).handwritten:
        raise InputError(f"Only a family of layer specs can be imported, and model.name is {shape.family!r}.")
    if tokenizer is None:
        logger.warning(f"{source} has no tokenizer.json or tiktoken file. Name one as --model.tokenizer_path.")
    state = State(portable_sizes(shape), tokenizer.files if tokenizer else {}, hints=hints_for(opened.state, tokenizer))
    tensors = ((name, read_whole(opened.tensors, name)) for name in weight_shapes(opened.tensors))
    save_weights(folder, state, tensors)


def new_folder(destination: str) -> Folder:
    folder = open_folder(destination if "://" in destination else os.path.realpath(os.path.expanduser(destination)))
    with reported_as(InputError, f"Cannot write to {folder}"):
        if folder.list() or (isinstance(folder, LocalFolder) and folder.path.is_file()):
            raise InputError(f"{destination} is not empty. Choose a new folder, such as {destination}/step-0.")
    return folder


def save_weights(folder: Folder, state: State, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """As a step 0, whole or not at all."""
    with reported_as(InputError, f"Cannot write to {folder}"):
        folder.begin()
    try:
        save_alone(folder, Save(0, "weights", state), tensors)
    finally:
        if isinstance(folder, LocalFolder):
            shutil.rmtree(folder.draft.path, ignore_errors=True)
