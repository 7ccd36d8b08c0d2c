"""Plans how a model with more layers, or with experts, starts from a smaller one. It works on specs alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan.errors import InputError
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.resolve import LAYER_LISTS, differences
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import MOE, LayerSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mlp import MLPSpec, MoESpec
from torchtitan.models.upcycling import NewTensor, Upcycling

# What each list of layers says of a layer that it names.
_LISTED: dict[str, Callable[[LayerSpec], bool]] = {
    "linear_attention_layers": lambda layer: isinstance(layer.attention, GatedDeltaSpec),
    "sliding_window_layers": lambda layer: isinstance(layer.attention, AttentionSpec) and bool(layer.attention.window),
    "nope_layers": lambda layer: isinstance(layer.attention, AttentionSpec) and layer.attention.rope is None,
    "moe.dense_layers": lambda layer: not isinstance(layer.mlp, MoESpec),
}
_TO_STACK = 'Set checkpoint.grow_layers = "stack"'


@dataclass
class GrowthPlan:
    """Says where each tensor of a grown model comes from. One that it does not mention keeps its name."""

    sizes: dict[str, Any]  # the parent's, as they would be stored after the growth
    copies: dict[str, str] = field(default_factory=dict)  # the stored tensor that a name is a copy of
    new: dict[str, NewTensor] = field(default_factory=dict)
    spent: set[str] = field(default_factory=set)  # stored tensors that no longer go by their own name
    layers: list[int] = field(default_factory=list)  # those that are appended or stacked
    upcycled: dict[int, Upcycling] = field(default_factory=dict)


def growing_sizes(here: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """Names the sizes that have grown. With another width or fewer layers, there is no growth."""
    if here["dim"] != stored.get("dim") or here["n_layers"] < stored.get("n_layers", here["n_layers"] + 1):
        return []
    deeper = ["n_layers"] if here["n_layers"] > stored["n_layers"] else []
    return deeper + (["moe_n_experts"] if here.get("moe_n_experts") and not stored.get("moe_n_experts") else [])


class GrowthPlanner:
    """Raises `InputError` for a growth that cannot keep what was learned."""

    def __init__(
        self,
        shape: DecoderShape,
        sizes: Mapping[str, Any],
        stored: Mapping[str, tuple[int, ...]],
        may_discard: Callable[[str], bool],
    ) -> None:
        """`sizes` and `stored` describe the parent and its tensors. A part that `may_discard` names is not grown."""
        self._shape, self._stored, self._may_discard = shape, stored, may_discard
        self._upcycles = "moe_n_experts" in growing_sizes(shape.sizes(), sizes)
        parent = _before_growth(shape, sizes, self._upcycles)
        self._old, self._new = parent.spec, shape.spec
        self._plan = GrowthPlan(self._grown_sizes(parent, sizes))

    def _grown_sizes(self, parent: DecoderShape, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """Whatever differs apart from the growth keeps the parent's value, and is judged as any other change."""
        here, changed = self._shape.sizes(), differences(parent, sizes)
        grown = ["n_layers", *(name for name in LAYER_LISTS if name in here and name not in changed)]
        if self._upcycles:
            grown += [name for name in here if name.startswith("moe_")]
            if not any(isinstance(layer.mlp, MLPSpec) for layer in self._new.layers):
                grown.append("ffn_hidden_dim")
        return {**sizes, **{name: here[name] for name in grown}}

    def plan(self, stacks: bool) -> GrowthPlan:
        old, new, count = self._old, self._new, len(self._old.layers)
        for index, layer in enumerate(new.layers):
            # A pattern for a stored block of multi-token prediction does not mean the layer that takes its name.
            is_free = index >= len(old.blocks)
            if is_free and all(self._may_discard(_in(index, name)) for name in layer.tensors(new.dim, 1)):
                continue
            if index >= count:
                self._plan.layers.append(index)
            if index < count or stacks:
                self._check_kind(index, index % count)
                self._take_block(index, index % count)
            else:
                self._append(index)
        for depth, source in enumerate(old.mtp_indices):
            self._move_depth(len(new.layers) + depth, source)
        return self._plan

    def _is_alike(self, index: int, source: int) -> bool:
        layer, before = self._new.blocks[index], self._old.blocks[source]
        return (replace(layer, mlp=before.mlp) if self._upcycles else layer) == before

    def _check_kind(self, index: int, source: int) -> None:
        if self._is_alike(index, source):
            return
        old, new = self._old.layers, self._new.layers
        sources = [old[at % len(old)] for at in range(len(new))]
        settings = [
            f"model.{key} = {[at for at, layer in enumerate(sources) if is_listed(layer)]}"
            for key, is_listed in _LISTED.items()
            if list(map(is_listed, sources)) != list(map(is_listed, new))
            if hasattr(self._shape, key.replace(".", "_")) and not (self._upcycles and key.startswith("moe"))
        ]
        ways = [f"Set {' and '.join(settings)}"] if settings else []
        if index == source:
            raise InputError(
                f"With model.n_layers = {len(new)}, the trained layer {index} would become a layer of another kind. "
                f"{ways[0] if ways else 'Choose a depth that leaves it as it is'}."
            )
        ways.append(f'{"set" if ways else "Set"} checkpoint.grow_layers = "append"')
        raise InputError(
            f'checkpoint.grow_layers = "stack" makes layer {index} a copy of layer {source}, which is of another kind. '
            f"{', or '.join(ways)}."
        )

    def _stored_in(self, block: int) -> list[str]:
        """Names the block's stored weights and buffers, as they are called inside it."""
        prefix = _in(block, "")
        return [name.removeprefix(prefix) for name in self._stored if name.startswith(prefix)]

    def _take_block(self, index: int, source: int) -> None:
        upcycled = self._upcycle(index, source)
        if index != source:
            self._plan.copies |= {
                _in(index, name): _in(source, name) for name in self._stored_in(source) if name not in upcycled
            }

    def _upcycle(self, index: int, source: int) -> list[str]:
        """Turns the source's MLP into the block's experts, if it is to be. Returns the names of that MLP's tensors."""
        dim, mlp, moe = self._new.dim, self._old.blocks[source].mlp, self._new.blocks[index].mlp
        if not (isinstance(mlp, MLPSpec) and isinstance(moe, MoESpec)):
            return []
        dense = {f"feed_forward.{name}": param.shape for name, param in mlp.tensors(dim, 0.0).items()}
        stored = {_in(source, name): shape for name, shape in dense.items()}
        if all(map(self._may_discard, stored)) or any(self._stored.get(name) != stored[name] for name in stored):
            return []
        upcycling = self._plan.upcycled[index] = Upcycling.of(mlp, moe)
        tensors = upcycling.tensors(dim, _in(source, "feed_forward"))
        self._plan.new |= {_in(index, f"{MOE}.{name}"): tensor for name, tensor in tensors.items()}
        if index == source:
            self._plan.spent.update(stored)
        return list(dense)

    def _move_depth(self, index: int, source: int) -> None:
        """A depth of multi-token prediction follows the trunk's last layer, wherever that is now."""
        names = [_in(source, name) for name in self._stored_in(source)]
        if index != source:
            self._plan.spent.update(names)
            if all(map(self._may_discard, names)):
                return
        if index >= len(self._new.blocks):  # the job has fewer depths, which is judged as it is without growth
            if index != source:
                self._plan.copies |= {_in(index, name): _in(source, name) for name in self._stored_in(source)}
            return
        if not self._is_alike(index, source):
            depths = "|".join(map(str, self._old.mtp_indices))
            raise InputError(
                f"Multi-token prediction has blocks of the last layer's kind, and model.n_layers = "
                f"{len(self._new.layers)} would give the trained ones another. Choose a depth that ends in the same "
                f'kind of layer, or to train them anew, add "layers.({depths})[.]" to checkpoint.reinitialize, '
                'and "model" to checkpoint.accept_changes.'
            )
        self._take_block(index, source)

    def _append(self, index: int) -> None:
        layer, dim = self._new.layers[index], self._new.dim
        constants = _silencing(layer, dim)
        self._plan.new |= {_in(index, name): NewTensor(constant=constants.get(name)) for name in layer.tensors(dim, 1)}


def _in(block: int, name: str) -> str:
    return f"layers.{block}.{name}"


def _before_growth(shape: DecoderShape, sizes: Mapping[str, Any], upcycles: bool) -> DecoderShape:
    """Returns the job's model with the parent's layers, MLPs and depths of multi-token prediction."""
    count = sizes["n_layers"]
    before: dict[str, Any] = {"n_layers": count, "mtp_depth": sizes.get("mtp_depth", 0)}
    for name in LAYER_LISTS:
        if listed := getattr(shape, name, None):
            before[name] = tuple(index for index in listed if index < count)
    if upcycles:
        before |= {"moe_n_experts": 0, "ffn_hidden_dim": sizes.get("ffn_hidden_dim", shape.ffn_hidden_dim)}
    return replace(shape, **before)


def _silencing(layer: LayerSpec, dim: int) -> dict[str, float]:
    """Returns the constants with which neither branch adds anything. Each is its last factor, so it gets a gradient."""
    try:
        # After a norm, that is its gain: it would give any output, however small, its full size after one update.
        names = layer.output_tensors(dim)
    except InputError as error:
        raise InputError(f"An appended layer cannot start by adding nothing, since {error}. {_TO_STACK}.") from None
    return dict.fromkeys(names, -1.0 if layer.post_norm and layer.post_norm.zero_centered else 0.0)
