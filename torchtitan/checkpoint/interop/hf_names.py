"""Where a Hugging Face folder has each of our tensors. This file imports no torch."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torchtitan.errors import InputError
from torchtitan.models.architecture import Architecture, Fused
from torchtitan.models.specs.decoder import EMBEDDING, EXPERT_BIAS, MOE, DecoderSpec, LayerSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mlp import MoESpec
from torchtitan.models.specs.params import Init, Params, ParamSpec, RopeRows

_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "moe.router.gate": "mlp.gate",
    "moe.shared_expert_gate": "mlp.shared_expert_gate",
    "linear_attention.A_log": "linear_attn.A_log",
    "linear_attention.dt_bias": "linear_attn.dt_bias",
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
# transformers 5 stacks the experts in memory, and can save them so. Every router then has the usual name.
_STACKED = (
    Fused("mlp.experts.gate_up_proj", ("moe.experts.w1", "moe.experts.w3")),
    Fused("mlp.experts.down_proj", ("moe.experts.w2",)),
    Fused("mlp.gate", ("moe.router.gate",)),
)
_IN_LAYER = re.compile(r"layers\.(\d+)\.")


class HFTensor(NamedTuple):
    """A tensor of theirs, and the place in it of one of ours or of one expert's part of that."""

    name: str
    shape: tuple[int, ...]
    stacked: bool = False  # whether its first dimension counts the experts. The other fields are then about each.
    transposed: bool = False
    first_row: int = 0
    # If ours alternates with others, its rows come `run` at a time, and each run begins `stride` after the last.
    run: int = 0
    stride: int = 0
    rope_rows: RopeRows | None = None  # if RoPE pairs other rows there than here

    @property
    def is_in_order(self) -> bool:
        return not (self.run or self.rope_rows)


class _Scope(NamedTuple):
    """A layer, or what is outside the layers. `ours` and `theirs` begin the names of its tensors."""

    ours: str = ""
    theirs: str = ""
    layer: LayerSpec | None = None
    outside: Mapping[str, str] = {}  # the whole names of modules that are not in that layer there

    def key(self, name: str) -> str:
        """Returns what an `Architecture` calls one of our tensors."""
        within = name.removeprefix(self.ours)
        is_linear = self.layer and isinstance(self.layer.attention, GatedDeltaSpec)
        return f"linear_{within}" if is_linear and within.startswith("attention.") else within

    def name(self, key: str) -> str:
        return self.ours + re.sub(r"^linear_(?=attention\.)", "", key)


def _scope(name: str, spec: DecoderSpec, architecture: Architecture) -> _Scope:
    if not (layer := _IN_LAYER.match(name)):
        return _Scope()
    if (index := int(layer[1])) not in spec.mtp_indices:
        return _Scope(layer[0], f"model.{layer[0]}", spec.layers[index])
    assert architecture.mtp
    numbers = {"layer": index, "depth": index - len(spec.layers)}
    outside = {ours: theirs.format(**numbers) for ours, theirs in architecture.mtp.modules.items()}
    return _Scope(layer[0], architecture.mtp.block.format(**numbers), spec.blocks[index], outside)


def params_for(spec: DecoderSpec, architecture: Architecture) -> Params:
    """Returns our parameters, and the routers' biases if the architecture has a place for them."""
    biases = spec.buffers(EXPERT_BIAS) if architecture.expert_bias else {}
    return spec.tensors() | {name: ParamSpec(shape, Init(), "bias", trainable=False) for name, shape in biases.items()}


def hf_tensors(
    spec: DecoderSpec, architecture: Architecture, stored: Container[str] = (), latent_pairs_halves: bool = False
) -> dict[str, list[HFTensor]]:
    """Returns their tensor for each of ours, or one for each of its experts. Raises `InputError` if there is none.

    Each is in the first form whose name is `stored`, or else in the one that an export writes.
    """
    params, found = params_for(spec, architecture), {}
    for name, param in params.items():
        forms = list(_forms(name, params, _scope(name, spec, architecture), architecture))
        theirs = next((form for form in forms if form.name.format(0) in stored), forms[0])
        if (rows := param.rope_rows) and (latent_pairs_halves or not rows.interleaved):
            theirs = theirs._replace(rope_rows=rows)
        experts = range(param.shape[0] if param.routed and not theirs.stacked else 1)
        found[name] = [theirs._replace(name=theirs.name.format(expert)) for expert in experts]
    return found


def _forms(name: str, params: Params, scope: _Scope, architecture: Architecture) -> Iterator[HFTensor]:
    """Yields the usual form first. A name has `{}` where an expert's number belongs."""
    within = scope.key(name)
    module, _, attribute = within.rpartition(".")
    if module in scope.outside:
        yield HFTensor(f"{scope.outside[module]}.{attribute}", params[name].shape)
        return
    names = {**_MODULES, **architecture.modules, f"{MOE}.{EXPERT_BIAS}": architecture.expert_bias}
    renamed = [Fused(theirs, (ours,)) for ours in (within, module) if (theirs := names.get(ours))]
    usual = [fused for fused in (*architecture.fused, *renamed) if within in fused.parts or module in fused.parts]
    if not usual:
        raise InputError(
            f"A {architecture.class_name} has no name for {name}. Add {within!r} to its Architecture's modules."
        )
    for fused in (usual[0], *architecture.alternatives, *_STACKED):
        if within in fused.parts or module in fused.parts:
            suffix = "" if within in fused.parts else f".{attribute}"
            yield _place(name, fused, suffix, params, scope)


def _place(name: str, fused: Fused, suffix: str, params: Params, scope: _Scope) -> HFTensor:
    """`suffix` turns a module's name into its tensor's."""
    param, parts = params[name], [scope.name(part + suffix) for part in fused.parts]
    experts, columns = param.shape[: param.routed], param.shape[1 + param.routed :]
    sizes = [params[part].shape[param.routed] for part in parts]
    groups = sizes[0] if fused.interleaved else 1
    if fused.per:
        assert scope.layer
        groups = getattr(scope.layer.attention, fused.per)
    stacked, position = param.routed and "{}" not in fused.name, parts.index(name)
    if param.routed and not stacked:
        experts, suffix = (), ".weight"
    matrix = (sum(sizes), *columns)
    return HFTensor(
        scope.theirs + fused.name + suffix,
        (*experts, *(matrix[::-1] if fused.transposed else matrix)),
        stacked,
        fused.transposed,
        first_row=sum(sizes[:position]) // groups,
        run=sizes[position] // groups if groups > 1 else 0,
        stride=sum(sizes) // groups,
    )


def copied_tensors(spec: DecoderSpec, architecture: Architecture) -> dict[str, str]:
    """Returns each further name that a folder has for the embedding or the head, with ours."""
    copies = architecture.mtp.copies if architecture.mtp else {}
    return {
        theirs.format(layer=layer, depth=depth): EMBEDDING if spec.tie_embeddings else ours
        for depth, layer in enumerate(spec.mtp_indices)
        for ours, theirs in copies.items()
    }


def empty_tensors(spec: DecoderSpec, architecture: Architecture) -> list[HFTensor]:
    """A class with shared experts has their tensors even if there are none."""
    empty = {
        f"layers.{index}.{MOE}.shared_experts.{name}": param
        for index, layer in enumerate(spec.blocks)
        if architecture.has_shared_experts and isinstance(layer.mlp, MoESpec) and not layer.mlp.shared
        for name, param in replace(layer.mlp.expert, hidden_dim=0).tensors(spec.dim, output_std=0.0).items()
    }
    return [next(_forms(name, empty, _scope(name, spec, architecture), architecture)) for name in empty]
