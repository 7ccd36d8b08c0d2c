"""CompleteP (Dey et al., 2025): carries a base model's settings to another width and depth, parameter by parameter.

The method multiplies each branch by 1 / depth, the logits by 1 / width, and attention's scores by 1 / head size.
Under Adam and Muon, a multiplier on a weight trains as if it were folded into that weight: the initial value and the
learning rate are multiplied by it, and the weight decay and epsilon are divided by it. All are folded here, so the
forward pass, checkpoints and exports are those of the standard model.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torchtitan.errors import InputError
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import EMBEDDING, HEAD, LayerSpec
from torchtitan.models.specs.params import Init, ParamSpec

_SETTING = 'model.parametrization = "completep"'


class Multiplier(NamedTuple):
    value: float = 1.0
    offset: float = 0.0  # what the module adds to the weight before it uses it: 1 for a zero-centred norm


@dataclass(frozen=True)
class Factors:
    """What multiplies the base's settings for one parameter, before its multiplier is folded in."""

    init: float = 1.0
    lr: float = 1.0  # under AdamW
    muon_lr: float = 1.0
    gradient: float = 1.0  # the size of its elements, which Adam's epsilon follows


def factors(param: ParamSpec, base: ParamSpec, depth: float) -> Factors:
    """`depth` is the ratio of the layers for a parameter in the trunk's blocks, and 1 for any other."""
    if not base.is_linear:  # each element acts alone, and the loss depends less on it the more there are
        return Factors(gradient=_ratio(base.numel, param.numel) / depth)
    outputs, inputs = (_ratio(*sizes) for sizes in zip(param.shape[-2:], base.shape[-2:], strict=True))
    # Muon's update has a spectral norm of 0.2 * sqrt(max(outputs, inputs)), which should follow sqrt(outputs / inputs).
    muon_lr = math.sqrt(outputs / inputs / _ratio(max(param.shape[-2:]), max(base.shape[-2:])))
    # The head and the routers have the method's multiplier of 1 / width in all of these.
    init = inputs**-0.5 if base.is_matrix else 1 / inputs
    return Factors(init, 1 / inputs, muon_lr, 1 / (outputs * depth))


def _ratio(size: int, other: int) -> float:
    return size / other if size and other else 1.0  # the vocabulary is 0 until the tokenizer is read


def folded(param: ParamSpec, init: Init, factors: Factors, multiplier: Multiplier) -> ParamSpec:
    """Returns the spec with the base's `init` scaled. A step's decay, the rate times the weight decay, is unchanged."""
    scale, offset = multiplier
    lr, center = factors.lr * scale, offset * (scale - 1)
    return replace(
        param,
        init=_scaled_init(init, factors.init * scale, center),
        lr_scale=param.lr_scale * lr,
        decay_scale=param.decay_scale / lr,
        decay_center=param.decay_center * scale + center,
        eps_scale=param.eps_scale * factors.gradient / scale,
        matrix_rule_scale=param.matrix_rule_scale * factors.muon_lr / factors.lr,
    )


def _scaled_init(init: Init, scale: float, shift: float) -> Init:
    if (scale, shift) == (1, 0):
        return init
    if init.function:
        return replace(init, function=functools.partial(_scaled_values, init.function, scale, shift))
    return replace(init, std=init.std * scale, mean=init.mean * scale + shift, limit=init.limit * scale)


def _scaled_values(function: Callable[[Any, Any], Any], scale: float, shift: float, uniform: Any, index: Any) -> Any:
    return function(uniform, index) * scale + shift


class CompleteP:
    """Raises `InputError` for a model that has no weight to fold a multiplier into."""

    def __init__(self, shape: DecoderShape, depth_init: bool) -> None:
        sizes = shape.parametrization
        assert sizes
        widths: dict[str, Any] = dict(sizes.widths)
        # It keeps this model's layers, so that each parameter has its like under the same name.
        self._base = replace(shape, parametrization=None, **widths)
        self._base_params = self._base.spec.tensors(depth_init, init_layers=sizes.n_layers)
        self._spec, self._depth = shape.spec, shape.n_layers / sizes.n_layers
        self.multipliers = self._vocabulary_multipliers()
        for index, (layer, base) in enumerate(zip(self._spec.blocks, self._base.spec.blocks, strict=True)):
            own = self._branch_multipliers(layer) if index < shape.n_layers else {}
            own |= self._score_multipliers(layer, base)
            self.multipliers |= {f"layers.{index}.{name}": multiplier for name, multiplier in own.items()}

    def scaled(self, name: str, param: ParamSpec) -> ParamSpec:
        """`param` is the spec that the standard model has."""
        base = self._base_params[name]  # its role says what the module is, whichever rule a family gives it to
        if not base.is_linear and sum(a != b for a, b in zip(param.shape, base.shape, strict=True)) > 1:
            raise InputError(
                f"{_SETTING} has no rule for {name}, which grows in two dimensions and has the role {base.role!r}. If "
                "it is a linear's weight, give it the role 'matrix'."
            )
        in_trunk = name.startswith("layers.") and int(name.split(".")[1]) < len(self._spec.layers)
        init = self._base.configure_parameter(name, base).init
        if init.function and not base.is_linear:  # it may read the index, which only this model's has in range
            init = param.init
        own = factors(param, base, self._depth if in_trunk else 1.0)
        return folded(param, init, own, self.multipliers.get(name, Multiplier()))

    def _vocabulary_multipliers(self) -> dict[str, Multiplier]:
        """A tied matrix trains as an embedding, and the norms before the head take the multiplier of the logits."""
        spec, base = self._spec, self._base.spec
        embedding = base.embedding_scale / spec.embedding_scale  # undoes the growth of Gemma's factor
        multipliers, logits = {EMBEDDING: Multiplier(embedding)}, base.dim / spec.dim / embedding
        if not spec.tie_embeddings or logits == 1:
            return multipliers
        if not spec.final_norm.has_weight:
            raise InputError(
                f"{_SETTING} cannot scale the logits of a tied {HEAD} after a {spec.final_norm.kind}, which has no "
                "gain. Choose another model.norm_type, or set model.tie_embeddings = false."
            )
        return multipliers | dict.fromkeys(spec.head_gains, Multiplier(logits, float(spec.final_norm.zero_centered)))

    def _branch_multipliers(self, layer: LayerSpec) -> dict[str, Multiplier]:
        if self._depth == 1:
            return {}
        try:
            names = layer.output_tensors(self._spec.dim)
        except InputError as error:
            raise InputError(
                f"{_SETTING} cannot scale a layer with the depth, since {error}. Leave model.base_n_layers out, to "
                "scale with the width alone."
            ) from None
        is_centered = layer.post_norm is not None and layer.post_norm.zero_centered
        return dict.fromkeys(names, Multiplier(1 / self._depth, float(is_centered)))

    def _score_multipliers(self, layer: LayerSpec, base: LayerSpec) -> dict[str, Multiplier]:
        """Gated DeltaNet needs none, since it gives its queries and keys a length of 1."""
        mixer, tuned = layer.attention, base.attention
        if not (isinstance(mixer, AttentionSpec) and isinstance(tuned, AttentionSpec)):
            return {}
        is_centered = mixer.qk_norm is not None and mixer.qk_norm.norm.zero_centered
        multiplier = Multiplier(tuned.largest_score / mixer.largest_score, float(is_centered))
        return {f"attention.{name}": multiplier for name in mixer.query_tensors(self._spec.dim)}
