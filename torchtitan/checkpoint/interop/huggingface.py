"""Reads a Hugging Face model's safetensors as our tensors, a slice at a time."""

from pathlib import Path

import torch
from torch import Tensor

from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.interop.hf_config import CONFIG, FolderFormat, read_json, read_sizes, read_storage
from torchtitan.checkpoint.interop.hf_files import BlockScaled, StoredTensor, stored_tensors, with_scales
from torchtitan.checkpoint.interop.hf_names import empty_tensors, hf_tensors, is_fused, params_for, their_name
from torchtitan.checkpoint.interop.hints import read_hints
from torchtitan.checkpoint.interop.rope_order import rotated_tensors
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import Box, TensorShard, TensorShards
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.resolve import shape_from
from torchtitan.models.specs.decoder import EMBEDDING, HEAD
from torchtitan.progress import advance


class SafetensorsSource:
    def __init__(self, folder: Path, shape: DecoderShape, storage: FolderFormat) -> None:
        """Checks every name, shape and file's length, so that a read does not fail half-way."""
        spec, architecture = shape.spec, storage.architecture
        files = _without_extra_layers(stored_tensors(folder), shape.n_layers, storage.extra_layers, folder)
        embedding, head = (their_name(name, architecture) for name in (EMBEDDING, HEAD))
        self._tied_head, self._config = None, folder / CONFIG
        stored = with_scales(files, storage.float8_block)
        if spec.tie_embeddings and head in stored:  # a tied matrix is saved under either name, or both
            self._tied_head = stored.pop(head)
            if stored.setdefault(embedding, self._tied_head).shape != self._tied_head.shape:
                stored[head] = self._tied_head

        self._params, fused = params_for(spec, architecture), any(map(is_fused, stored))
        self._pieces = {name: hf_tensors(name, param, architecture, fused) for name, param in self._params.items()}
        expected = {piece.name: torch.Size(piece.shape) for pieces in self._pieces.values() for piece in pieces}
        expected |= {
            each.name: torch.Size(each.shape) for each in empty_tensors(spec, architecture) if each.name in stored
        }
        check_tensors({name: tensor.shape for name, tensor in stored.items()}, expected, folder, f"its {CONFIG}")

        self._stored, self._rotated = stored, rotated_tensors(spec, storage.latent_pairs_halves)
        self.shapes = {name: torch.Size(param.shape) for name, param in self._params.items()}
        self.dtypes = {name: stored[pieces[0].name].dtype for name, pieces in self._pieces.items()}
        self.is_quantized = any(isinstance(tensor, BlockScaled) for tensor in stored.values())

    def read(self, parts: TensorShards) -> None:
        # The embedding matrix first: it alone can still fail a check, against a tied head.
        for name, part in sorted(parts.items(), key=lambda item: item[0] != EMBEDDING):
            if not part.values.numel():
                continue
            if self._params[name].routed:
                for expert, matrix in zip(part.box[0], part.values, strict=True):
                    matrix.copy_(self._expert(name, expert, part.box[1:]))
                    advance()
            else:
                part.values.copy_(self._values(name, part))
                advance()

    def _expert(self, name: str, expert: int, box: Box) -> Tensor:
        first, (rows, columns) = self._pieces[name][0], box
        if first.expert is not None:
            return self._stored[self._pieces[name][expert].name].read(box)
        rows = range(first.first_row + rows.start, first.first_row + rows.stop)
        return self._stored[first.name].read((range(expert, expert + 1), rows, columns))[0]

    def _values(self, name: str, part: TensorShard) -> Tensor:
        read = self._stored[self._pieces[name][0].name].read
        if heads := self._rotated.get(name):
            return heads.read_as_neighbours(read, part.box)
        values = read(part.box)
        if name == EMBEDDING and self._tied_head and not torch.equal(values, self._tied_head.read(part.box)):
            raise InputError(
                f"{self._config} says tie_word_embeddings, but lm_head.weight differs from the embedding. Set it to "
                "false there."
            )
        return values


def open_huggingface(folder: Path) -> tuple[State, SafetensorsSource]:
    sizes = read_sizes(folder / CONFIG)
    shape = shape_from(sizes)
    assert isinstance(shape, DecoderShape)
    document, storage = read_json(folder / CONFIG), read_storage(folder / CONFIG)
    if (kind := document.get("model_type")) != storage.architecture.model_type:
        logger.warning(
            f"note: {folder / CONFIG} has model_type = {shown(kind)}, and is read as the "
            f"{storage.architecture.class_name} that its architectures name."
        )
    if dropout := document.get("attention_dropout"):
        logger.warning(
            f"note: {folder / CONFIG} has attention_dropout = {shown(dropout)}, which training here leaves out."
        )
    return State(sizes, hints=read_hints(folder)), SafetensorsSource(folder, shape, storage)


def _without_extra_layers(
    stored: dict[str, StoredTensor], n_layers: int, extra: int, folder: Path
) -> dict[str, StoredTensor]:
    prefixes = tuple(f"model.layers.{index}." for index in range(n_layers, n_layers + extra))
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith(prefixes)}
    if skipped := len(stored) - len(kept):
        logger.warning(
            f"note: {folder} has {skipped:,} tensors for multi-token prediction, from layer {n_layers} on. They are "
            "left out, which does not change the next token's logits."
        )
    return kept
