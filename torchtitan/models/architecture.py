"""A family's mapping to a `transformers` architecture: what differs from Llama's fields and module names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtitan.errors import InputError, shown
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.models.specs.mlp import MoESpec

Document = Mapping[str, Any]  # a `config.json`, or options by the names of `[model]`
SLIDING, FULL = "sliding_attention", "full_attention"


def _nothing(_: object) -> Document:
    return {}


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
    modules: Mapping[str, str] = field(default_factory=dict)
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


def read_windows(document: Document, window: Any, is_windowed: Callable[[int], bool]) -> Document:
    """Returns the options for a window of that size, on the layers in `layer_types` or else on those of the rule."""
    count = document["num_hidden_layers"]
    types = document.get("layer_types") or [SLIDING if window and is_windowed(i) else FULL for i in range(count)]
    if not isinstance(types, list) or len(types) != count or any(kind not in (SLIDING, FULL) for kind in types):
        raise InputError(f"layer_types = {shown(types)} should be {SLIDING} or {FULL} for each of the {count} layers.")
    layers = [index for index, kind in enumerate(types) if kind == SLIDING]
    if layers and not window:
        raise InputError(f"layer_types has {SLIDING}, but the sliding_window is off.")
    return {"sliding_window": window if layers else 0, "sliding_window_layers": layers or None}


def write_windows(spec: DecoderSpec) -> Document:
    windows = [attention.window for attention in spec.attentions()]
    types = [SLIDING if window else FULL for window in windows]
    return {"sliding_window": next(filter(None, windows), None), "layer_types": types}


def require_experts(document: Document, name: str) -> None:
    """Refuses a count of 0, for a class that has no dense form."""
    if document[name] == 0:
        raise InputError(f"{name} = 0 should be at least 1.")


def write_experts(spec: DecoderSpec, name: str) -> Document:
    """Returns the width of an expert, as the field `name`."""
    widths = (layer.mlp.expert.hidden_dim for layer in spec.layers if isinstance(layer.mlp, MoESpec))
    return {name: width} if (width := next(widths, None)) else {}
