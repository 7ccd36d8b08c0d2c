"""What a Hugging Face folder calls each of our tensors. This file imports no torch."""

import re
from typing import NamedTuple

from torchtitan.models.architecture import Architecture
from torchtitan.models.specs.decoder import EXPERT_BIAS, MOE, DecoderSpec
from torchtitan.models.specs.mlp import MoESpec

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "moe.router.gate": "mlp.gate",
    "norm": "model.norm",
    "output": "lm_head",
    **{
        f"{ours}.{linear}": f"{theirs}.{projection}"
        for ours, theirs in (
            ("feed_forward", "mlp"),
            ("moe.experts", "mlp.experts.{}"),
            ("moe.shared_experts", "mlp.shared_experts"),
        )
        for linear, projection in (("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj"))
    },
}
# transformers 5 stacks the experts in memory, and can save them so. It also joins each gate to its up projection.
_FUSED = {"w1": ("gate_up_proj", 0, 2), "w3": ("gate_up_proj", 1, 2), "w2": ("down_proj", 0, 1)}
_NAME = re.compile(r"(?P<layer>layers\.\d+\.)?(?P<module>.+?)(?P<kind>\.weight|\.bias)?")


class Piece(NamedTuple):
    """One tensor of theirs: all of one of ours, or some of its experts' rows."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None  # if it is that expert's matrix
    first_row: int = 0  # where our rows begin, in each matrix of a fused tensor


def their_name(name: str, architecture: Architecture) -> str:
    """For a stack of experts, it has `{}` where an expert's number goes."""
    return _renamed(name, {**_MODULES, **architecture.modules}, architecture)


def _renamed(name: str, modules: dict[str, str], architecture: Architecture) -> str:
    match = _NAME.fullmatch(name)
    assert match
    layer = f"model.{match['layer']}" if match["layer"] else ""
    if match["module"] == f"{MOE}.{EXPERT_BIAS}":
        return f"{layer}{architecture.expert_bias}"
    return f"{layer}{modules[match['module']]}{match['kind'] or '.weight'}"


def shapes_for(spec: DecoderSpec, architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Those of our tensors that the architecture has a place for."""
    weights = {name: tensor.shape for name, tensor in spec.tensors().items()}
    return weights | (spec.buffers(EXPERT_BIAS) if architecture.expert_bias else {})


def pieces_of(name: str, shape: tuple[int, ...], architecture: Architecture, fused: bool = False) -> list[Piece]:
    """A stack of experts is a tensor for each expert, unless the folder is `fused`."""
    theirs = their_name(name, architecture)
    if fused and f".{MOE}.router." in name:  # Mixtral's has another name only in the usual form
        return [Piece(_renamed(name, _MODULES, architecture), shape)]
    if "{}" not in theirs:
        return [Piece(theirs, shape)]
    if not fused:
        return [Piece(theirs.format(expert), shape[1:], expert) for expert in range(shape[0])]
    (layer, _, linear), (count, rows, columns) = name.partition(f".{MOE}.experts."), shape
    joined, position, parts = _FUSED[linear]
    return [Piece(f"model.{layer}.mlp.experts.{joined}", (count, parts * rows, columns), first_row=position * rows)]


def is_fused(name: str) -> bool:
    return name.endswith(".experts.gate_up_proj")


def empty_pieces(spec: DecoderSpec, architecture: Architecture) -> list[Piece]:
    """A class with shared experts has their tensors even if there are none."""
    shapes = {"w1": (0, spec.dim), "w2": (spec.dim, 0), "w3": (0, spec.dim)}
    return [
        Piece(their_name(f"layers.{index}.{MOE}.shared_experts.{linear}.weight", architecture), shape)
        for index, layer in enumerate(spec.layers)
        if architecture.has_shared_experts and isinstance(layer.mlp, MoESpec) and not layer.mlp.shared
        for linear, shape in shapes.items()
    ]
