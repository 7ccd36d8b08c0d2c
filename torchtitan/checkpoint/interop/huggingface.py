"""Reads a Hugging Face model's safetensors as our tensors, a slice at a time."""

import collections
import re
from pathlib import Path

import torch

from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.interop.hf_config import (
    CONFIG,
    FolderFormat,
    corrected_aux_loss,
    read_json,
    read_sizes,
    read_storage,
    text_config,
)
from torchtitan.checkpoint.interop.hf_files import Concatenated, Readable, stored_tensors
from torchtitan.checkpoint.interop.hf_layout import read_ours
from torchtitan.checkpoint.interop.hf_names import copied_tensors, empty_tensors, hf_tensors, params_for
from torchtitan.checkpoint.interop.hf_quantized import MXFP4, BlockScaled, dequantized
from torchtitan.checkpoint.interop.hints import read_hints
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import TensorShard, TensorShards
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.models.architecture import Architecture
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.resolve import shape_from
from torchtitan.models.specs.decoder import EMBEDDING
from torchtitan.progress import advance

_HEAD = "lm_head.weight"
# What a multimodal class puts before `model.` and `lm_head.`, or after `model.`, in the names of its text model.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class SafetensorsSource:
    def __init__(self, folder: Path, shape: DecoderShape, storage: FolderFormat) -> None:
        """Checks every name, shape and file's length, so that a read does not fail half-way."""
        spec, architecture = shape.spec, storage.architecture
        stored = _text_tensors(folder, storage)
        for copy in copied_tensors(spec, architecture):
            stored.pop(copy, None)
        self.is_quantized = any(isinstance(tensor, BlockScaled | MXFP4) for tensor in stored.values())
        _join_pieces(stored, architecture)
        self._params = params_for(spec, architecture)
        self._places = hf_tensors(spec, architecture, stored, storage.latent_pairs_halves)

        self._tied_head, self._config = None, folder / CONFIG
        head = f"{architecture.modules['output']}.weight" if "output" in architecture.modules else _HEAD
        if spec.tie_embeddings and head in stored:  # a tied matrix is saved under either name, or both
            self._tied_head = stored.pop(head)
            if stored.setdefault(self._places[EMBEDDING][0].name, self._tied_head).shape != self._tied_head.shape:
                stored[head] = self._tied_head

        expected = {theirs.name: torch.Size(theirs.shape) for places in self._places.values() for theirs in places}
        expected |= {
            each.name: torch.Size(each.shape) for each in empty_tensors(spec, architecture) if each.name in stored
        }
        check_tensors({name: tensor.shape for name, tensor in stored.items()}, expected, folder, f"its {CONFIG}")

        self._stored, self.storage = stored, storage
        self.shapes = {name: torch.Size(param.shape) for name, param in self._params.items()}
        self.dtypes = {name: stored[places[0].name].dtype for name, places in self._places.items()}

    def read(self, parts: TensorShards) -> None:
        # The embedding matrix first: it alone can still fail a check, against a tied head.
        for name, part in sorted(parts.items(), key=lambda item: item[0] != EMBEDDING):
            if part.values.numel():
                (self._read_experts if self._params[name].routed else self._read_tensor)(name, part)

    def _read_experts(self, name: str, part: TensorShard) -> None:
        places = self._places[name]
        for expert, values in zip(part.box[0], part.values, strict=True):
            theirs = places[0] if places[0].stacked else places[expert]
            values.copy_(read_ours(self._stored[theirs.name].read, theirs, part.box[1:], expert))
            advance()

    def _read_tensor(self, name: str, part: TensorShard) -> None:
        (theirs,) = self._places[name]
        values = read_ours(self._stored[theirs.name].read, theirs, part.box)
        if name == EMBEDDING and self._tied_head and not torch.equal(values, self._tied_head.read(part.box)):
            raise InputError(
                f"{self._config} says tie_word_embeddings, but lm_head.weight differs from the embedding. Set it to "
                "false there."
            )
        part.values.copy_(values)
        advance()


def _text_tensors(folder: Path, storage: FolderFormat) -> dict[str, Readable]:
    """Returns the text model's tensors, under the names that they have in a folder of that model alone."""
    multimodal = storage.architecture.multimodal
    left_out: collections.Counter[str] = collections.Counter()

    def is_wanted(name: str) -> bool:
        module = name.removeprefix("model.").partition(".")[0]
        if multimodal and module in multimodal.other_modules:
            left_out[module] += 1
        return module not in left_out

    stored = dequantized(stored_tensors(folder, is_wanted), storage.float8_block)
    if left_out:
        counts = " and ".join(f"{count:,} tensors of {module}" for module, count in left_out.items())
        logger.warning(f"note: only the text model of {folder} is read, and an export has no more. Left out: {counts}.")
    renamed = {_WRAPPER.sub("", name): tensor for name, tensor in stored.items()}
    # If two names become one, the check against the configuration refuses them.
    return renamed if multimodal and len(renamed) == len(stored) else stored


def _join_pieces(stored: dict[str, Readable], architecture: Architecture) -> None:
    for whole, pieces in architecture.pieces.items():
        for layer in [name.removesuffix(pieces[0]) for name in stored if name.endswith(pieces[0])]:
            found = [stored[layer + piece] for piece in pieces if layer + piece in stored]
            fit = len(found) == len(pieces) and all(
                each.shape and each.shape[1:] == found[0].shape[1:] for each in found
            )
            if fit and layer + whole not in stored:
                stored[layer + whole] = Concatenated([stored.pop(layer + piece) for piece in pieces])


def open_huggingface(folder: Path) -> tuple[State, SafetensorsSource]:
    sizes = read_sizes(folder / CONFIG)
    shape = shape_from(sizes)
    assert isinstance(shape, DecoderShape)
    document, storage = text_config(read_json(folder / CONFIG)), read_storage(folder / CONFIG)
    if (kind := document.get("model_type")) != storage.architecture.model_type:
        logger.warning(
            f"note: {folder / CONFIG} has model_type = {shown(kind)}, and is read as the "
            f"{storage.architecture.class_name} that its architectures name."
        )
    if dropout := document.get("attention_dropout"):
        logger.warning(
            f"note: {folder / CONFIG} has attention_dropout = {shown(dropout)}, which training here leaves out."
        )
    if corrected := corrected_aux_loss(document):
        logger.warning(
            f"note: {folder / CONFIG} has router_aux_loss_coef = {document['router_aux_loss_coef']}, which would "
            f"outweigh the cross-entropy. Training takes it as {corrected}, unless you set model.moe.aux_loss_weight."
        )
    if (mtp := storage.architecture.mtp) and (document.get(mtp.count) or 0) > shape.mtp_depth:
        logger.warning(
            f"note: {folder / CONFIG} has {mtp.count} = {document[mtp.count]}, but the folder has the tensors of "
            f"{shape.mtp_depth} depths of multi-token prediction. The next token's logits do not need them."
        )
    return State(sizes, hints=read_hints(folder)), SafetensorsSource(folder, shape, storage)
