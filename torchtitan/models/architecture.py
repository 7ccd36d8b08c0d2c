"""A family's mapping to a `transformers` architecture: what differs from Llama's fields and module names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtitan.errors import InputError, shown
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mlp import MoESpec

Document = Mapping[str, Any]  # a `config.json`, or options by the names of `[model]`
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _nothing(_: object) -> Document:
    return {}


@dataclass(frozen=True)
class Fused:
    """A module or tensor in a layer of theirs, whose rows are those of one or several of ours, in the order of `parts`.

    Routed experts are stacked along a first dimension, and the rows are each expert's. With `{}` in `name`, each
    expert has a tensor of its own.
    """

    name: str
    parts: tuple[str, ...]
    per: str | None = None  # the mixer's field that counts its heads, if the parts are joined head by head
    interleaved: bool = False  # whether they are joined row by row
    transposed: bool = False  # whether a matrix is stored as [in, out]


@dataclass(frozen=True)
class Multimodal:
    """A class that holds the text model, whose fields are then under `text_config`."""

    model_type: str
    class_name: str
    other_modules: tuple[str, ...]  # which an import leaves out
    unheeded: tuple[str, ...] = ()  # fields of the text model that only its own class applies, so they must be null


@dataclass(frozen=True)
class MTPNames:
    """Where a folder has multi-token prediction. A name may hold `{depth}`, from 0, or `{layer}`, after the trunk's."""

    count: str  # the field that has the number of depths
    block: str  # begins the names of a depth's block
    modules: Mapping[str, str]  # the whole names of a depth's modules around its block
    copies: Mapping[str, str] = field(default_factory=dict)  # of our shared tensors, which only an export heeds
    max_depth: int | None = None


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    # Of its configuration class, for the fields that a file leaves out.
    defaults: Document = field(default_factory=dict)
    # Our options that are plain fields there, besides the sizes, with their names.
    fields: Mapping[str, str] = field(default_factory=dict)
    # Fields that we do not implement, with the values that change nothing. An export writes the first.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=lambda: {"hidden_act": ("silu", "swish")})
    # Our modules whose names there are not as in Llama, and any parameters that a mixer holds outside a module.
    # Here and below, a Gated DeltaNet is called `linear_attention`, and any other mixer `attention`.
    modules: Mapping[str, str] = field(default_factory=dict)
    # Their tensors that are more than a new name for one of ours. These take precedence over `modules`.
    fused: tuple[Fused, ...] = ()
    # Other forms, which an import takes wherever a folder has them.
    alternatives: tuple[Fused, ...] = ()
    # Their tensors that a folder may hold cut into pieces at any rows, with the names of those.
    pieces: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # What `fields` cannot say: more options from a file, and more fields from a spec.
    read: Callable[[Document], Document] = _nothing
    write: Callable[[DecoderSpec], Document] = _nothing
    heads_divide_width: bool = False  # whether its configuration class demands that
    tokenizer_class: str | None = None  # if `AutoTokenizer` uses this one whatever the folder says
    rope_by_layer_type: bool = False  # whether its windowed layers have RoPE settings of their own
    required: tuple[str, ...] = ()  # fields that cannot be null
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of fields. An export writes both.
    expert_bias: str | None = None  # the name of the router's bias in a layer, if it has one
    has_shared_experts: bool = False
    # Our options that it has no field for, with the one value that it computes, where that is not Llama's.
    implied: Mapping[str, Any] = field(default_factory=dict)
    original_code: str | None = None  # how `auto_map` begins the names of the classes that this one was made from
    # Published values of `router_aux_loss_coef` that are too large to train with, and what stands for each.
    aux_loss_corrections: Mapping[float, float] = field(default_factory=dict)
    multimodal: Multimodal | None = None
    mtp: MTPNames | None = None

    @property
    def has_partial_rope(self) -> bool:
        return "partial_rotary_factor" in self.defaults


def _layers_of_type(document: Document, kind: str, rule: Callable[[int], bool]) -> list[int]:
    count = document["num_hidden_layers"]
    types = document.get("layer_types") or [kind if rule(index) else FULL for index in range(count)]
    if not isinstance(types, list) or len(types) != count or any(each not in (kind, FULL) for each in types):
        raise InputError(f"layer_types = {shown(types)} should be {kind} or {FULL} for each of the {count} layers.")
    return [index for index, each in enumerate(types) if each == kind]


def read_windows(document: Document, window: Any, is_windowed: Callable[[int], bool]) -> Document:
    """Returns the options for a window of that size, on the layers in `layer_types` or else on those of the rule."""
    layers = _layers_of_type(document, SLIDING, lambda index: bool(window) and is_windowed(index))
    if layers and not window:
        raise InputError(f"layer_types has {SLIDING}, but the sliding_window is off.")
    return {"sliding_window": window if layers else 0, "sliding_window_layers": layers or None}


def write_windows(spec: DecoderSpec) -> Document:
    windows = [attention.window for attention in spec.attentions()]
    types = [SLIDING if window else FULL for window in windows]
    return {"sliding_window": next(filter(None, windows), None), "layer_types": types}


LINEAR_FIELDS = {
    "linear_key_heads": "linear_num_key_heads",
    "linear_value_heads": "linear_num_value_heads",
    "linear_key_dim": "linear_key_head_dim",
    "linear_value_dim": "linear_value_head_dim",
    "linear_conv_size": "linear_conv_kernel_dim",
}


def read_linear_layers(document: Document, is_linear: Callable[[int], bool]) -> Document:
    """Returns the option that gives Gated DeltaNet to the layers in `layer_types`, or else to those of the rule."""
    return {"linear_attention_layers": _layers_of_type(document, LINEAR, is_linear)}


def write_linear_layers(spec: DecoderSpec) -> Document:
    """Returns `layer_types`, and the `LINEAR_FIELDS` that a shape may leave open."""
    mixers = [layer.attention for layer in spec.layers]
    fields = {"layer_types": [LINEAR if isinstance(mixer, GatedDeltaSpec) else FULL for mixer in mixers]}
    # A class wants sizes even if no layer uses them.
    first = next((mixer for mixer in mixers if isinstance(mixer, GatedDeltaSpec)), GatedDeltaSpec(1, 1, 1, 1))
    sizes = first.n_key_heads, first.n_value_heads, first.key_dim, first.value_dim, first.conv_size
    return {**fields, **dict(zip(LINEAR_FIELDS.values(), sizes, strict=True))}


def require_experts(document: Document, name: str) -> None:
    """Refuses a count of 0, for a class that has no dense form."""
    if document[name] == 0:
        raise InputError(f"{name} = 0 should be at least 1.")


def write_experts(spec: DecoderSpec, name: str) -> Document:
    """Returns the width of an expert, as the field `name`."""
    widths = (layer.mlp.expert.hidden_dim for layer in spec.layers if isinstance(layer.mlp, MoESpec))
    return {name: width} if (width := next(widths, None)) else {}
