"""Describes what a layout needs to know of a model: the sizes that must divide, and what each layer costs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class MixerCost:
    """The sizes of one layer's mixer, before any parallelism divides them."""

    weights: int  # the elements of its linears
    tp_sizes: tuple[tuple[str, int], ...] = ()  # what the tensor-parallel degree must divide, each with its name
    # What it costs beside its linears and any attention.
    flops: int = 0  # for each token, forward and backward
    activations: int = 0  # the channels of each token that it keeps for the backward pass, in the compute dtype
    float32_activations: int = 0  # those that it keeps in float32
    cp_activations: int = 0  # further ones in float32, under context parallelism
    state: int = 0  # the elements for each sequence that generation keeps, and that context parallelism sends
    # Attention's cost, its cache and its traffic grow with the length, and follow from these.
    n_heads: int = 0
    n_kv_heads: int = 0
    head_dim: int = 0
    window: int | None = None
    qk_norm: bool = False
    # In latent attention: a head's values, and the outputs of the linears that tensor parallelism leaves whole.
    value_dim: int | None = None
    latent_width: int = 0

    def attended(self, seq_len: int) -> int:
        """Returns the most keys that a query sees."""
        return min(seq_len, self.window or seq_len)

    def flops_per_token(self, seq_len: int) -> int:
        """Counts forward and backward. The causal mask saves nothing, as in MFU figures by convention."""
        attention = 6 * self.n_heads * (self.head_dim + (self.value_dim or self.head_dim)) * self.attended(seq_len)
        return 6 * self.weights + self.flops + attention


@dataclass(frozen=True)
class LayerCost:
    mixer: MixerCost
    mlp_width: int  # 0 in a layer with no MLP
    mlp_weights: int
    mlp_inputs: int = 2  # linears that read the MLP's input: 2 if it is gated
    extra_norms: int = 0  # beyond one before each branch; each keeps its input for the backward pass
    float32_norms: bool = False  # whether they all keep it in float32
    # In a sparse layer, the MLP above is the shared experts and the router, which tensor parallelism leaves whole.
    n_experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    expert_weights: int = 0  # of one routed expert
    expert_biases: int = 0  # their elements, likewise
    clamped_experts: bool = False  # whether their activation has a limit
    mtp_weights: int = 0  # of the projection with which a depth of multi-token prediction begins

    @property
    def is_sparse(self) -> bool:
        return self.n_experts > 0

    def flops(self, seq_len: int) -> int:
        """Counts one token, forward and backward."""
        weights = self.mlp_weights + self.top_k * self.expert_weights + self.mtp_weights
        return self.mixer.flops_per_token(seq_len) + 6 * weights


@dataclass(frozen=True, eq=False)
class ModelCost:
    layers: tuple[LayerCost, ...]  # the trunk's, and then one for each depth of multi-token prediction
    units: Mapping[str, int | None]  # the parts between which a pipeline can cut, in order, each with its layer
    vocab_size: int
    parameters: int
    head_flops: int  # for the trunk and all depths
    own_flops: Callable[[int], int] | None = None  # per token, of a family that counts them itself

    @functools.cached_property
    def mtp_depth(self) -> int:
        return sum(layer.mtp_weights > 0 for layer in self.layers)

    @property
    def n_layers(self) -> int:
        """The number of layers in the trunk."""
        return len(self.layers) - self.mtp_depth

    @property
    def trunk(self) -> tuple[LayerCost, ...]:
        return self.layers[: self.n_layers]

    @functools.cached_property
    def is_uniform(self) -> bool:
        return len(set(self.trunk)) == 1

    @functools.cached_property
    def is_sparse(self) -> bool:
        return any(layer.is_sparse for layer in self.layers)

    @property
    def active_parameters(self) -> int:
        """The number of parameters without the experts that a token does not go to."""
        idle = ((each.n_experts - each.top_k) * (each.expert_weights + each.expert_biases) for each in self.layers)
        return self.parameters - sum(idle)

    @property
    def value_dim(self) -> int | None:
        """The channels of a head's values in a model with latent attention, and otherwise None."""
        return next((layer.mixer.value_dim for layer in self.layers if layer.mixer.value_dim), None)

    @property
    def has_windows(self) -> bool:
        return any(layer.mixer.window for layer in self.layers)

    def flops_per_token(self, seq_len: int) -> int:
        if self.own_flops:
            return self.own_flops(seq_len)
        return sum(layer.flops(seq_len) for layer in self.layers) + self.head_flops
