"""Grouped-query attention, multi-head latent attention (DeepSeek-V2), and their rotary position embeddings."""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.dropout import Dropout
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.lookup import look_up
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.cache import LayerCache
from torchtitan.models.layers.norm import Norm, ProjectionNorm
from torchtitan.models.specs.attention import (
    AttentionSpec,
    LatentAttentionSpec,
    LinearScaling,
    Llama3Scaling,
    RopeSpec,
    YarnScaling,
)
from torchtitan.models.specs.mixer import MixerInputs


class Backend(Protocol):
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None, sinks: Tensor | None
    ) -> Tensor: ...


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
        self.sinks = nn.Parameter(torch.empty(spec.n_heads)) if spec.sinks else None
        self.wg = Linear(dim, queries, kernels.matmul, spec.qkv_bias) if spec.gate else None
        self.value_embeddings = _value_embeddings(spec, keys)
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        """x is [batch, seq, dim]. A layer without RoPE has no position embeddings."""
        positions, rotation, cache = inputs.positions, inputs.position_embeddings, inputs.cache
        q, k, v, *gate = self.project(x, self.wq, self.wk, self.wv, *([] if self.wg is None else [self.wg]))
        v = _with_embeddings(v, self.value_embeddings, inputs)
        q, k, v = self._heads(q, self.q_norm, rotation), self._heads(k, self.k_norm, rotation), self._heads(v)
        if self.query_scale != 1:
            q = q * self.query_scale
        if cache is not None:
            cache.store(k, v)
        if cache is not None and cache.is_decoding:
            heads = cache.attend(q, self.window, sinks=self.sinks)
        else:
            heads = self.backend.attend(q, k, v, positions, self.window, self.sinks)
        out = heads.transpose(1, 2).flatten(2)
        return self.dropout(self.wo(out * gate[0].sigmoid() if gate else out))

    def _heads(self, x: Tensor, norm: Norm | None = None, rotation: Tensor | None = None) -> Tensor:
        """Turns [batch, seq, channels] into [batch, heads, seq, head_dim], for the heads that this rank has."""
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


def _value_embeddings(spec: AttentionSpec, width: int) -> nn.Parameter | None:
    return None if spec.value_vocab_size is None else nn.Parameter(torch.empty(spec.value_vocab_size, width))


def _with_embeddings(values: Tensor, embeddings: Tensor | None, inputs: MixerInputs) -> Tensor:
    if embeddings is None:
        return values
    assert inputs.tokens is not None, "a later stage of a model with value embeddings needs the tokens"
    return values + look_up(embeddings, inputs.tokens).view(values.shape)


class LatentAttention(Wrappable):
    """The keys and values of all heads come from one narrow latent.

    Tensor parallelism divides the heads, so their number is read from the tensors.
    """

    def __init__(self, spec: LatentAttentionSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.spec, self.pointwise = spec, kernels.pointwise
        self.backend: Backend = kernels.attention  # context parallelism supplies its own
        heads, matmul = spec.n_heads, kernels.matmul
        if spec.q_rank:
            self.wq_a = Linear(dim, spec.q_rank, matmul, spec.qkv_bias)
            self.q_norm = Norm(spec.latent_norm, spec.q_rank, kernels.pointwise)
            self.wq_b = Linear(spec.q_rank, heads * spec.head_dim, matmul)
        else:
            self.wq = Linear(dim, heads * spec.head_dim, matmul)
        self.wkv_a = Linear(dim, spec.kv_rank + spec.rope_dim, matmul, spec.qkv_bias)
        self.kv_norm = Norm(spec.latent_norm, spec.kv_rank, kernels.pointwise)
        self.wkv_b = Linear(spec.kv_rank, heads * (spec.plain_dim + spec.value_dim), matmul)
        self.wo = Linear(heads * spec.value_dim, dim, matmul, spec.output_bias)
        self.sinks = nn.Parameter(torch.empty(heads)) if spec.sinks else None
        self.wg = Linear(dim, spec.output_width, matmul) if spec.gate else None
        self.value_embeddings = _value_embeddings(spec, spec.kv_rank)
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        """x is [batch, seq, dim]. The tensors within are [batch, seq, heads, channels], with one head if shared."""
        spec, positions, rotation, cache = self.spec, inputs.positions, inputs.position_embeddings, inputs.cache
        assert rotation is not None
        q = self.wq_b(self.q_norm(self.wq_a(x))) if spec.q_rank else self.wq(x)
        q_plain, q_rotary = q.unflatten(-1, (-1, spec.head_dim)).split([spec.plain_dim, spec.rope_dim], -1)
        latent, k_rotary = self.wkv_a(x)[:, :, None].split([spec.kv_rank, spec.rope_dim], -1)
        q_rotary, k_rotary = (self.pointwise.rotate(each.contiguous(), rotation) for each in (q_rotary, k_rotary))
        latent = _with_embeddings(self.kv_norm(latent.contiguous()), self.value_embeddings, inputs)
        if cache is not None:
            cache.store_latent(torch.cat([latent, k_rotary], -1).transpose(1, 2), spec.kv_rank)
        if cache is not None and cache.is_decoding:
            heads = self._attend_to_latents(q_plain, q_rotary, cache)
        else:
            heads = self._attend(torch.cat([q_plain, q_rotary], -1), latent, k_rotary, positions)
        out = heads.flatten(2)
        return self.dropout(self.wo(out if self.wg is None else out * self.wg(x).sigmoid()))

    def _attend(self, q: Tensor, latent: Tensor, k_rotary: Tensor, positions: Tensor) -> Tensor:
        spec = self.spec
        expanded = self.wkv_b(latent[:, :, 0]).unflatten(-1, (q.size(2), -1))
        k_plain, v = expanded.split([spec.plain_dim, spec.value_dim], -1)
        k = torch.cat([k_plain, k_rotary.expand(-1, -1, q.size(2), -1)], -1)
        if spec.query_scale != 1:
            q = q * spec.query_scale
        # As a view, the values would keep the plain keys beside them until the backward pass.
        q, k, v = (each.contiguous().transpose(1, 2) for each in (q, k, v))
        return self.backend.attend(q, k, v, positions, spec.window, self.sinks).transpose(1, 2)

    def _attend_to_latents(self, q_plain: Tensor, q_rotary: Tensor, cache: LayerCache) -> Tensor:
        """`wkv_b` is applied to the new token's query and output, and not to every cached position."""
        spec = self.spec
        by_head = self.wkv_b.merged_weight().unflatten(0, (q_plain.size(2), -1))
        to_keys, to_values = by_head.split([spec.plain_dim, spec.value_dim], 1)
        q = torch.cat([torch.einsum("bshp,hpr->bshr", q_plain, to_keys), q_rotary], -1)
        mixed = cache.attend(q.transpose(1, 2), spec.window, spec.query_scale * spec.head_dim**-0.5, self.sinks)
        return torch.einsum("bhsr,hvr->bshv", mixed, to_values)


def rotations(positions: Tensor, rope: RopeSpec, head_dim: int) -> Tensor:
    """Returns the cosines and sines [batch, seq, 1, head_dim / 2, 2] of the positions [batch, seq].

    The channels that partial RoPE leaves alone turn by an angle of 0, so that one pass serves the whole head.
    """
    rotated = rope.rotated(head_dim)
    # In float32, the angle at position 100,000 would be off by 0.004.
    channels = torch.arange(0, rotated, 2, dtype=torch.float64, device=positions.device)
    frequencies, scaling = rope.theta ** (-channels / rotated), rope.scaling
    if isinstance(scaling, LinearScaling):
        frequencies = frequencies / scaling.factor
    elif isinstance(scaling, Llama3Scaling):
        turns = frequencies * scaling.original_length / math.tau
        few, many = scaling.low_freq_factor, scaling.high_freq_factor
        kept = ((turns - few) / (many - few)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    elif isinstance(scaling, YarnScaling):
        first, last = _ramp_ends(scaling, rope.theta, rotated)
        stretched = ((channels / 2 - first) / (last - first or 0.001)).clamp(0, 1)
        frequencies = frequencies * (1 - stretched + stretched / scaling.factor)
    angles = positions[..., None, None] * frequencies
    rotation = torch.stack([angles.cos(), angles.sin()], dim=-1)
    rotation = (rotation * scaling.attention_factor if isinstance(scaling, YarnScaling) else rotation).float()
    if rotated == head_dim:
        return rotation
    (cos, sin), rest = rotation.unbind(-1), (0, (head_dim - rotated) // 2)
    return torch.stack([F.pad(cos, rest, value=1), F.pad(sin, rest)], dim=-1)


def _ramp_ends(yarn: YarnScaling, theta: float, head_dim: int) -> tuple[float, float]:
    """Returns the pairs of channels that turn `beta_fast` and `beta_slow` times within the original length."""
    first, last = (
        head_dim / 2 * math.log(yarn.original_length / (turns * math.tau), theta)
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)
