"""Grouped-query attention, with RoPE, a QK-norm and a sliding window as its spec says."""

from typing import Protocol

from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.cache import LayerCache
from torchtitan.models.layers.dropout import Dropout
from torchtitan.models.layers.norm import Norm, ProjectionNorm
from torchtitan.models.spec import AttentionSpec


class Backend(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None) -> Tensor: ...


class Attention(Wrappable):
    def __init__(self, spec: AttentionSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.head_dim, self.window, self.query_scale = spec.head_dim, spec.window, spec.query_scale
        self.clip = spec.clip
        self.pointwise, self.project = kernels.pointwise, kernels.matmul.project
        self.backend: Backend = kernels.attention  # context parallelism supplies its own
        queries, keys = spec.n_heads * spec.head_dim, spec.n_kv_heads * spec.head_dim
        self.wq = Linear(dim, queries, kernels.matmul, spec.qkv_bias)
        self.wk = Linear(dim, keys, kernels.matmul, spec.qkv_bias)
        self.wv = Linear(dim, keys, kernels.matmul, spec.qkv_bias)
        self.wo = Linear(queries, dim, kernels.matmul, spec.output_bias)
        self.q_norm, self.k_norm = _qk_norm(spec, queries, kernels), _qk_norm(spec, keys, kernels)
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor, rotation: Tensor | None, positions: Tensor, cache: LayerCache | None) -> Tensor:
        """x [batch, seq, dim]. A layer without RoPE has no `rotation`."""
        q, k, v = self.project(x, self.wq, self.wk, self.wv)
        q, k, v = self._heads(q, self.q_norm, rotation), self._heads(k, self.k_norm, rotation), self._heads(v)
        if self.query_scale != 1:
            q = q * self.query_scale
        if cache is not None:
            cache.store(k, v)
        if cache is not None and cache.is_decoding:
            heads = cache.attend(q, self.window)
        else:
            heads = self.backend.attend(q, k, v, positions, self.window)
        return self.dropout(self.wo(heads.transpose(1, 2).flatten(2)))

    def _heads(self, x: Tensor, norm: Norm | None = None, rotation: Tensor | None = None) -> Tensor:
        """[batch, seq, channels] to [batch, heads, seq, head_dim]. Tensor parallelism divides the channels."""
        if isinstance(norm, ProjectionNorm):
            x, norm = norm(x), None
        x = x.unflatten(-1, (-1, self.head_dim))
        if norm is not None:
            x = norm(x)
        if self.clip:
            x = x.clamp(-self.clip, self.clip)
        return (x if rotation is None else self.pointwise.rotate(x, rotation)).transpose(1, 2)


def _qk_norm(spec: AttentionSpec, width: int, kernels: Kernels) -> Norm | None:
    if spec.qk_norm is None:
        return None
    if spec.qk_norm.per_head:
        return Norm(spec.qk_norm.norm, spec.head_dim, kernels.pointwise)
    return ProjectionNorm(spec.qk_norm.norm, width, kernels.pointwise)
