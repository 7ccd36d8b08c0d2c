"""A decoder as data: one spec for each layer. The module, its weights, its layouts and its exports all follow from it.

Two models with equal specs compute the same function from the same tensors. This file imports no torch.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torchtitan.layout.model_cost import LayerCost, ModelCost
from torchtitan.models.moe_spec import RouterSpec
from torchtitan.models.plan import ShardingPlan, Sublayer
from torchtitan.models.rope_spec import RopeSpec

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
# A sparse layer's module, and its two buffers: the bias of each expert's score, and its tokens in the last step.
MOE, EXPERT_BIAS, EXPERT_COUNTS = "moe", "expert_bias", "expert_counts"
_STD, _LIMIT = 0.02, 2.0  # of a linear's initial weights


@dataclass(frozen=True)
class Init:
    """A normal distribution, truncated at `limit` from its mean. With no `std`, a constant."""

    std: float = 0.0
    mean: float = 0.0
    limit: float = math.inf
    stacked: bool = False  # each matrix along the first dimension is drawn as if it were a parameter of its own


Draw = Init  # another name


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    init: Init
    # If its rows are channels of queries or keys, the size of a head. RoPE decides the order of such rows.
    head_dim: int | None = None


Tensors = dict[str, TensorSpec]


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _linear(inputs: int, outputs: int, std: float, bias: bool = False, head_dim: int | None = None) -> Tensors:
    weight = {"weight": TensorSpec((outputs, inputs), Init(std, limit=_LIMIT), head_dim)}
    return weight | ({"bias": TensorSpec((outputs,), Init(), head_dim)} if bias else {})


@dataclass(frozen=True)
class NormSpec:
    kind: str = "rmsnorm"  # or `layernorm`, or `np_layernorm`, which has no weight
    eps: float = 1e-5
    zero_centered: bool = False  # an RMSNorm whose gain is 1 + weight

    def tensors(self, width: int, head_dim: int | None = None) -> Tensors:
        weight = TensorSpec((width,), Init(mean=0.0 if self.zero_centered else 1.0), head_dim)
        return {} if self.kind == "np_layernorm" else {"weight": weight}


@dataclass(frozen=True)
class QKNormSpec:
    """A norm of the queries and another of the keys, before RoPE."""

    norm: NormSpec
    per_head: bool = True  # otherwise over the whole projection


@dataclass(frozen=True)
class AttentionSpec:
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

    @property
    def rope_dim(self) -> int:
        """The channels of a head that RoPE rotates."""
        return self.head_dim

    def tensors(self, dim: int, output_std: float) -> Tensors:
        size, queries, keys = self.head_dim, self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        tensors = _under("wq", _linear(dim, queries, _STD, self.qkv_bias, size))
        tensors |= _under("wk", _linear(dim, keys, _STD, self.qkv_bias, size))
        tensors |= _under("wv", _linear(dim, keys, _STD, self.qkv_bias))
        tensors |= _under("wo", _linear(queries, dim, output_std, self.output_bias))
        if self.qk_norm:
            for name, width in (("q_norm", queries), ("k_norm", keys)):
                tensors |= _under(name, self.qk_norm.norm.tensors(size if self.qk_norm.per_head else width, size))
        return tensors


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention. A head's queries and keys are its plain channels and then its rotary ones.

    The plain keys and the values are expanded from a latent. The rotary key is the same for all heads.
    """

    q_rank: int  # 0: the queries have no latent
    kv_rank: int
    rotary_dim: int
    value_dim: int
    latent_norm: NormSpec

    @property
    def rope_dim(self) -> int:
        return self.rotary_dim

    @property
    def plain_dim(self) -> int:
        return self.head_dim - self.rotary_dim

    @property
    def plan(self) -> Sublayer:
        """Tensor parallelism splits the heads. Each rank computes the latents in full."""
        return replace(PLAN.attention, columns=("wq_b" if self.q_rank else "wq", "wkv_b"), project=None)

    def tensors(self, dim: int, output_std: float) -> Tensors:
        """`qkv_bias` is on the projections to the latents."""
        heads = self.n_heads
        if self.q_rank:
            tensors = _under("wq_a", _linear(dim, self.q_rank, _STD, self.qkv_bias))
            tensors |= _under("q_norm", self.latent_norm.tensors(self.q_rank))
            tensors |= _under("wq_b", _linear(self.q_rank, heads * self.head_dim, _STD))
        else:
            tensors = _under("wq", _linear(dim, heads * self.head_dim, _STD))
        tensors |= _under("wkv_a", _linear(dim, self.kv_rank + self.rotary_dim, _STD, self.qkv_bias))
        tensors |= _under("kv_norm", self.latent_norm.tensors(self.kv_rank))
        tensors |= _under("wkv_b", _linear(self.kv_rank, heads * (self.plain_dim + self.value_dim), _STD))
        return tensors | _under("wo", _linear(heads * self.value_dim, dim, output_std, self.output_bias))


@dataclass(frozen=True)
class MLPSpec:
    """A gated MLP: w2(activation(w1(x)) * w3(x))."""

    hidden_dim: int
    activation: Literal["silu", "gelu_tanh"] = "silu"

    def tensors(self, dim: int, output_std: float) -> Tensors:
        gate, down = _linear(dim, self.hidden_dim, _STD), _linear(self.hidden_dim, dim, output_std)
        return _under("w1", gate) | _under("w2", down) | _under("w3", _linear(dim, self.hidden_dim, output_std))


@dataclass(frozen=True)
class MoESpec:
    """The weighted sum of the routed experts that a token goes to, plus the shared ones."""

    router: RouterSpec
    expert: MLPSpec
    n_shared_experts: int = 0

    @property
    def shared(self) -> MLPSpec | None:
        """All the shared experts, as one MLP."""
        width = self.n_shared_experts * self.expert.hidden_dim
        return replace(self.expert, hidden_dim=width) if width else None

    def tensors(self, dim: int, output_std: float) -> Tensors:
        count = self.router.n_experts
        tensors = _under("router.gate", _linear(dim, count, _STD))
        for name, (shape, init, _) in self.expert.tensors(dim, output_std).items():
            tensors[f"experts.{name.removesuffix('.weight')}"] = TensorSpec(
                (count, *shape), replace(init, stacked=True)
            )
        return tensors | (_under("shared_experts", self.shared.tensors(dim, output_std)) if self.shared else {})


@dataclass(frozen=True)
class LayerSpec:
    """Each of the two branches computes x + post_norm(branch(pre_norm(x)))."""

    attention: AttentionSpec
    mlp: MLPSpec | MoESpec
    pre_norm: NormSpec | None
    post_norm: NormSpec | None = None

    def tensors(self, dim: int, depth: int) -> Tensors:
        tensors: Tensors = {}
        before, after = (norm.tensors(dim) if norm else {} for norm in (self.pre_norm, self.post_norm))
        # A norm after the branch would undo a smaller start, and only make the first updates larger in proportion.
        output_std = _STD if self.post_norm else _STD / (2 * depth) ** 0.5
        for names, branch in ((PLAN.attention, self.attention), (PLAN.mlp, self.mlp)):
            name = MOE if isinstance(branch, MoESpec) else names.name
            tensors |= _under(names.norm, before) | _under(name, branch.tensors(dim, output_std))
            tensors |= _under(str(names.post_norm), after)
        return tensors

    def cost(self, dim: int) -> LayerCost:
        attention, mlp = self.attention, self.mlp
        width = mlp.n_shared_experts * mlp.expert.hidden_dim if isinstance(mlp, MoESpec) else mlp.hidden_dim
        cost = LayerCost(
            attention.n_heads,
            attention.n_kv_heads,
            attention.head_dim,
            width,
            attention_weights=2 * dim * (attention.n_heads + attention.n_kv_heads) * attention.head_dim,
            mlp_weights=3 * dim * width,
            window=attention.window,
            qk_norm=attention.qk_norm is not None,
            extra_norms=2 * bool(self.pre_norm and self.post_norm),
            float32_norms=any(norm and norm.zero_centered for norm in (self.pre_norm, self.post_norm)),
        )
        if isinstance(attention, LatentAttentionSpec):
            shapes = (tensor.shape for tensor in attention.tensors(dim, _STD).values())
            cost = replace(
                cost,
                attention_weights=sum(math.prod(shape) for shape in shapes if len(shape) == 2),
                value_dim=attention.value_dim,
                latent_width=attention.q_rank + attention.kv_rank + attention.rotary_dim,
            )
        if not isinstance(mlp, MoESpec):
            return cost
        return replace(
            cost,
            mlp_weights=cost.mlp_weights + dim * mlp.router.n_experts,
            n_experts=mlp.router.n_experts,
            top_k=mlp.router.top_k,
            expert_width=mlp.expert.hidden_dim,
            expert_weights=3 * dim * mlp.expert.hidden_dim,
        )


@dataclass(frozen=True)
class DecoderSpec:
    dim: int
    vocab_size: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_softcap: float | None = None  # c in c * tanh(logits / c)

    def tensors(self, depth_init: bool = True) -> Tensors:
        """Every parameter by name, in the model's order. A tied output layer is not listed."""
        size = (self.vocab_size, self.dim)
        head = TensorSpec(size, Init(self.dim**-0.5, limit=3 * self.dim**-0.5))
        # A tied matrix is initialised as an output layer: with an embedding's variance, the first loss would be 95.
        tensors = {EMBEDDING: head if self.tie_embeddings else TensorSpec(size, Init(1 / self.embedding_scale))}
        for index, layer in enumerate(self.layers):
            tensors |= _under(f"layers.{index}", layer.tensors(self.dim, index + 1 if depth_init else len(self.layers)))
        return (
            tensors | _under("norm", self.final_norm.tensors(self.dim)) | ({} if self.tie_embeddings else {HEAD: head})
        )

    @property
    def routers(self) -> dict[int, RouterSpec]:
        """Of the sparse layers, by their indices."""
        return {index: layer.mlp.router for index, layer in enumerate(self.layers) if isinstance(layer.mlp, MoESpec)}

    def buffers(self, name: str) -> dict[str, tuple[int, ...]]:
        """The full names and the shapes of each sparse layer's `EXPERT_BIAS` or `EXPERT_COUNTS`."""
        return {f"layers.{index}.{MOE}.{name}": (router.n_experts,) for index, router in self.routers.items()}

    @functools.cached_property
    def cost(self) -> ModelCost:
        parameters = sum(math.prod(tensor.shape) for tensor in self.tensors().values())
        layers = tuple(layer.cost(self.dim) for layer in self.layers)
        return ModelCost(layers, self.vocab_size, parameters, head_flops=6 * self.vocab_size * self.dim)


# The names of a decoder's modules, and how tensor parallelism splits them.
PLAN = ShardingPlan(
    embedding="tok_embeddings",
    blocks="layers",
    attention=Sublayer("attention", "attention_norm", ("wq", "wk", "wv"), ("wo",), "project", "attention_post_norm"),
    mlp=Sublayer("feed_forward", "ffn_norm", ("w1", "w3"), ("w2",), "project", "ffn_post_norm"),
    final_norm="norm",
    head="output",
    moe=MOE,
)
