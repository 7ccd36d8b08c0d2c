"""Attention as a mixer, with its rotary position embeddings and the ways to stretch them to a longer context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from torchtitan.errors import InputError
from torchtitan.layout.model_cost import MixerCost
from torchtitan.models.specs.mixer import Mixer
from torchtitan.models.specs.params import Init, NormSpec, Params, ParamSpec, RopeRows, linear_params, matrix_elements

if TYPE_CHECKING:
    from torch import Tensor, nn

    from torchtitan.kernels.choice import Kernels

VALUE_EMBEDDINGS = "value_embeddings"  # the parameter's name in a layer's attention


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Channels that turn fewer than `low_freq_factor` times in the original length are stretched in full, and those
    that turn more than `high_freq_factor` times not at all."""

    factor: float
    original_length: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    """Stretches the channels along a linear ramp, between those that turn `beta_fast` and `beta_slow` times."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool  # whether the ramp begins and ends at whole channels
    attention_factor: float  # multiplies the queries and the keys


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    fraction: float = 1.0  # of a head's channels, which RoPE rotates, counted from the first

    def rotated(self, channels: int) -> int:
        return int(channels * self.fraction)


class _Rotations(NamedTuple):
    rope: RopeSpec
    channels: int

    def __call__(self, positions: Tensor) -> Tensor:
        from torchtitan.models.layers.attention import rotations

        return rotations(positions, self.rope, self.channels)


@dataclass(frozen=True)
class QKNormSpec:
    """A norm of the queries and another of the keys, before RoPE."""

    norm: NormSpec
    per_head: bool = True  # otherwise over the whole projection


@dataclass(frozen=True)
class AttentionSpec(Mixer):
    """Causal, grouped-query attention. Tensor parallelism splits its heads."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None  # how many keys a query sees, its own included
    qk_norm: QKNormSpec | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    query_scale: float = 1.0  # on top of the usual head_dim ** -0.5
    clip: float | None = None  # the limit of the queries, keys and values, after the QK-norm
    gate: bool = False  # a sigmoid of the input multiplies each channel, before the output projection
    sinks: bool = False  # each query head has a logit that joins its softmax, and has no value
    value_vocab_size: int | None = None  # if set, the layer adds an embedding of each token to its values

    supports_tensor_parallel = supports_context_parallel = supports_cache = supports_prefix_trees = True
    may_reread_weights = may_draw_random_numbers = False
    projection: ClassVar[str | None] = "project"

    @property
    def rope_dim(self) -> int:
        """The channels of a head that RoPE rotates."""
        return self.rope.rotated(self.head_dim) if self.rope else self.head_dim

    @property
    def output_width(self) -> int:
        """The channels of all heads' outputs, which the gate multiplies and the output projection reads."""
        return self.n_heads * self.head_dim

    @property
    def position_embedding(self) -> Callable[[Tensor], Tensor] | None:
        # mypy does not see that a named tuple can be called.
        return cast("Callable[[Tensor], Tensor]", _Rotations(self.rope, self._rope_span)) if self.rope else None

    @property
    def _rope_span(self) -> int:
        """The channels of a head that pass through RoPE, whether it rotates them or not."""
        return self.head_dim

    def tensors(self, dim: int, output_std: float) -> Params:
        queries, keys = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        rows = RopeRows(self.head_dim, self.rope_dim, leading=self.rope_dim < self.head_dim)
        params = linear_params("wq", dim, queries, tp_dim=0, bias=self.qkv_bias, rope_rows=rows)
        params |= linear_params("wk", dim, keys, tp_dim=0, bias=self.qkv_bias, rope_rows=rows)
        params |= linear_params("wv", dim, keys, tp_dim=0, bias=self.qkv_bias)
        params |= linear_params("wo", queries, dim, output_std, tp_dim=1, bias=self.output_bias)
        if self.qk_norm:
            for name, width in (("q_norm", queries), ("k_norm", keys)):
                if self.qk_norm.per_head:
                    params |= self.qk_norm.norm.tensors(name, self.head_dim, rope_rows=rows)
                else:
                    params |= self.qk_norm.norm.tensors(name, width, tp_dim=0, rope_rows=rows)
        return params | self._gate_and_sinks(dim, gate_bias=self.qkv_bias) | self._value_embeddings(keys, tp_dim=1)

    def _value_embeddings(self, width: int, tp_dim: int | None) -> Params:
        """They start at zero, so that the model starts as one without them."""
        if self.value_vocab_size is None:
            return {}
        return {VALUE_EMBEDDINGS: ParamSpec((self.value_vocab_size, width), Init(), "embedding", tp_dim)}

    @property
    def largest_score(self) -> float:
        """The score of a query with an equal key, if their channels have a mean square of 1."""
        return self.query_scale * self.head_dim**0.5

    def query_tensors(self, dim: int) -> list[str]:
        """Names the tensors that are the last factor of the queries, and so of the scores."""
        names = self.tensors(dim, output_std=0.0)
        modules = ("q_norm.",) if self.qk_norm else ("wq.", "wq_b.")
        return [name for name in names if name.startswith(modules)]

    def _gate_and_sinks(self, dim: int, gate_bias: bool) -> Params:
        params = linear_params("wg", dim, self.output_width, tp_dim=0, bias=gate_bias) if self.gate else {}
        if self.sinks:
            params["sinks"] = ParamSpec((self.n_heads,), Init(), "bias", tp_dim=0)
        return params

    def cost(self, dim: int) -> MixerCost:
        return MixerCost(
            weights=matrix_elements(self.tensors(dim, output_std=0.0)),
            tp_sizes=(("heads", self.n_heads), ("key-value heads", self.n_kv_heads)),
            activations=2 * self.output_width if self.gate else 0,  # the sigmoid, and its product with the output
            n_heads=self.n_heads,
            n_kv_heads=self.n_kv_heads,
            head_dim=self.head_dim,
            window=self.window,
            qk_norm=self.qk_norm is not None,
        )

    def module(self, dim: int, kernels: Kernels, dropout: float) -> nn.Module:
        from torchtitan.models.layers.attention import Attention

        return Attention(self, dim, kernels, dropout)

    def apply_context_parallel(self, module: nn.Module, context: Any) -> None:
        self.set_attention(module, context.attention)

    def set_attention(self, module: nn.Module, backend: Any) -> Any:
        previous, module.backend = module.backend, backend
        return previous


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention. A head's queries and keys are its plain channels and then its rotary ones.

    The plain keys and the values are expanded from a latent. The rotary key is the same for all heads. Under tensor
    parallelism, each rank computes the latents in full. Value embeddings are added to the latent, so that generation
    still keeps nothing else.
    """

    q_rank: int  # 0: the queries have no latent
    kv_rank: int
    rotary_dim: int
    value_dim: int
    latent_norm: NormSpec

    projection = None

    def __post_init__(self) -> None:
        if self.rope and self.rope.fraction != 1:
            raise InputError(
                f"model.rope_fraction = {self.rope.fraction} means nothing to latent attention, in which "
                "model.qk_rope_head_dim sets the channels that RoPE rotates. Leave it out."
            )

    @property
    def rope_dim(self) -> int:
        return self.rotary_dim

    _rope_span = rope_dim

    @property
    def output_width(self) -> int:
        return self.n_heads * self.value_dim

    @property
    def plain_dim(self) -> int:
        return self.head_dim - self.rotary_dim

    def tensors(self, dim: int, output_std: float) -> Params:
        """`qkv_bias` is on the projections to the latents."""
        heads, latent = self.n_heads, self.kv_rank + self.rotary_dim
        query_rows = RopeRows(self.head_dim, self.rotary_dim, interleaved=True)
        latent_rows = RopeRows(latent, self.rotary_dim, interleaved=True)
        if self.q_rank:
            params = linear_params("wq_a", dim, self.q_rank, tp_dim=None, bias=self.qkv_bias)
            params |= self.latent_norm.tensors("q_norm", self.q_rank)
            params |= linear_params("wq_b", self.q_rank, heads * self.head_dim, tp_dim=0, rope_rows=query_rows)
        else:
            params = linear_params("wq", dim, heads * self.head_dim, tp_dim=0, rope_rows=query_rows)
        params |= linear_params("wkv_a", dim, latent, tp_dim=None, bias=self.qkv_bias, rope_rows=latent_rows)
        params |= self.latent_norm.tensors("kv_norm", self.kv_rank)
        params |= linear_params("wkv_b", self.kv_rank, heads * (self.plain_dim + self.value_dim), tp_dim=0)
        params |= linear_params("wo", self.output_width, dim, output_std, tp_dim=1, bias=self.output_bias)
        return params | self._gate_and_sinks(dim, gate_bias=False) | self._value_embeddings(self.kv_rank, tp_dim=None)

    def cost(self, dim: int) -> MixerCost:
        latent_width = self.q_rank + self.kv_rank + self.rotary_dim
        return replace(super().cost(dim), value_dim=self.value_dim, latent_width=latent_width)

    def module(self, dim: int, kernels: Kernels, dropout: float) -> nn.Module:
        from torchtitan.models.layers.attention import LatentAttention

        return LatentAttention(self, dim, kernels, dropout)
