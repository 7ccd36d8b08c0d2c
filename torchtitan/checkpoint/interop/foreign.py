"""What the readers of other projects' checkpoints share: the tensors that a model implies, and the tokenizer."""

from collections.abc import Mapping

import torch

from torchtitan.errors import InputError
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.decoder import EXPERT_BIAS, EXPERT_COUNTS

_NAMED = 4


def tensor_shapes(shape: ModelShape) -> dict[str, torch.Size]:
    """Returns the tensors' shapes, by our names and in the model's order."""
    assert isinstance(shape, DecoderShape)
    return {name: torch.Size(tensor.shape) for name, tensor in shape.spec.tensors().items()}


def check_tensors(found: Mapping[str, torch.Size], expected: Mapping[str, torch.Size], where: object, by: str) -> None:
    """`by` names what the expectation comes from."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "extra": [name for name in found if name not in expected],
        "of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    told = [f"{len(names)} {fault} ({_first_few(names)})" for fault, names in faults.items() if names]
    if told:
        raise InputError(f"The tensors in {where} do not match {by}: {', and '.join(told)}.")


def _first_few(names: list[str]) -> str:
    return "; ".join(names if len(names) <= _NAMED else [*names[:_NAMED], "..."])


def check_weights(found: Mapping[str, torch.Size], shape: DecoderShape, where: object, by: str) -> None:
    """The tensors that were `found` must be the model's parameters, and may include its buffers."""
    buffers = shape.spec.buffers(EXPERT_BIAS) | shape.spec.buffers(EXPERT_COUNTS)
    present = {name: torch.Size(size) for name, size in buffers.items() if name in found}
    check_tensors(found, tensor_shapes(shape) | present, where, by)


def check_tokenizer_fits(tokens: int, rows: int, where: object) -> None:
    if tokens > rows:
        raise InputError(
            f"The tokenizer in {where} has {tokens:,} tokens, more than the {rows:,} rows of the model's embedding. "
            "Give the model's own as model.tokenizer_path."
        )
