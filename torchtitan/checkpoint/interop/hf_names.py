"""What a Hugging Face folder calls each of our tensors. This file imports no torch."""

import re
from dataclasses import replace
from typing import NamedTuple

from torchtitan.errors import InputError
from torchtitan.models.architecture import Architecture
from torchtitan.models.specs.decoder import EXPERT_BIAS, MOE, DecoderSpec
from torchtitan.models.specs.mlp import MoESpec
from torchtitan.models.specs.params import Init, Params, ParamSpec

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


class _Fused(NamedTuple):
    name: str
    position: int  # of our matrix, among the `parts` whose rows it joins
    parts: int


# transformers 5 stacks the experts in memory, and can save them so. It also joins each gate to its up projection.
_FUSED = {
    "moe.experts.w1": _Fused("mlp.experts.gate_up_proj", position=0, parts=2),
    "moe.experts.w3": _Fused("mlp.experts.gate_up_proj", position=1, parts=2),
    "moe.experts.w2": _Fused("mlp.experts.down_proj", position=0, parts=1),
}
_IN_LAYER = re.compile(r"layers\.\d+\.")


class HFTensor(NamedTuple):
    """One tensor of theirs: all of one of ours, or some of its experts' rows."""

    name: str
    shape: tuple[int, ...]
    expert: int | None = None  # if it is that expert's matrix
    first_row: int = 0  # where our rows begin, in each matrix of a fused tensor


def _split_layer(name: str) -> tuple[str, str]:
    """Returns their prefix for the layer of one of our tensors, if it is in a layer, and the rest of our name."""
    layer = _IN_LAYER.match(name)
    return (f"model.{layer[0]}", name[layer.end() :]) if layer else ("", name)


def their_name(name: str, architecture: Architecture) -> str:
    """Raises `InputError` if the architecture has none. Routed experts get a module's, with `{}` for a number."""
    names = {**_MODULES, **architecture.modules, f"{MOE}.{EXPERT_BIAS}": architecture.expert_bias}
    layer, within = _split_layer(name)
    module, _, attribute = within.rpartition(".")
    if theirs := names.get(within):
        return layer + theirs
    if theirs := names.get(module):
        return f"{layer}{theirs}.{attribute}"
    raise InputError(
        f"A {architecture.class_name} has no name for {name}. Add {within!r} to its Architecture's modules."
    )


def params_for(spec: DecoderSpec, architecture: Architecture) -> Params:
    """Returns our parameters, and the routers' biases if the architecture has a place for them."""
    biases = spec.buffers(EXPERT_BIAS) if architecture.expert_bias else {}
    return spec.tensors() | {name: ParamSpec(shape, Init(), "bias", trainable=False) for name, shape in biases.items()}


def hf_tensors(name: str, param: ParamSpec, architecture: Architecture, fused: bool = False) -> list[HFTensor]:
    """Returns their tensors for one of ours. Each routed expert has its own, unless the folder is `fused`."""
    if fused and param.role == "router":  # Mixtral's has another name only in the usual form
        architecture = replace(architecture, modules={})
    theirs = their_name(name, architecture)
    if not param.routed:
        return [HFTensor(theirs, param.shape)]
    if not fused:
        return [HFTensor(f"{theirs.format(each)}.weight", param.shape[1:], each) for each in range(param.shape[0])]
    (layer, within), (count, rows, columns) = _split_layer(name), param.shape
    joined = _FUSED[within]
    return [HFTensor(layer + joined.name, (count, joined.parts * rows, columns), first_row=joined.position * rows)]


def is_fused(their_name: str) -> bool:
    return their_name.endswith(".experts.gate_up_proj")


def empty_tensors(spec: DecoderSpec, architecture: Architecture) -> list[HFTensor]:
    """A class with shared experts has their tensors even if there are none."""
    return [
        HFTensor(their_name(f"layers.{index}.{MOE}.shared_experts.{name}", architecture), param.shape)
        for index, layer in enumerate(spec.layers)
        if architecture.has_shared_experts and isinstance(layer.mlp, MoESpec) and not layer.mlp.shared
        for name, param in replace(layer.mlp.expert, hidden_dim=0).tensors(spec.dim, output_std=0.0).items()
    ]
