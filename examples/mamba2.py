"""A family with Mamba-2 layers, from outside the package and in plain PyTorch.

torchtitan train --job.config_file examples/mamba2.toml

A new way to mix tokens is a `Mixer`, which lists its parameters and its cost, and a module that computes it. Tensor
parallelism follows from each parameter's `tp_dim`, and `SequencePieces` carries the state between context-parallel
ranks. `transformers` joins z, x, B, C and the step size in one `in_proj`. Here each has its own, so that each can be
split on its own.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from torchtitan import (
    DecoderShape,
    Flavor,
    Init,
    InputError,
    Kernels,
    LayerSpec,
    Linear,
    Mixer,
    MixerCost,
    MixerInputs,
    NormSpec,
    ParamSpec,
    ProjectionNorm,
    SequencePieces,
    chunk_decays,
    linear_params,
    register_family,
)

CHUNK = 64  # tokens that mix by a matmul; the state passes from one chunk to the next
CONV_WIDTH = 4
Positive = Annotated[int, Field(ge=1)]


def _initial_conv(uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    return (2 * uniform - 1) / math.sqrt(CONV_WIDTH)


def _initial_a_log(uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.log(index + 1.0)


def _initial_dt_bias(uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Inverts the softplus of a step size that is log-uniform from 0.001 to 0.1."""
    return np.log(np.expm1(0.001 * 100**uniform))


@dataclass(frozen=True)
class Mamba2(Mixer):
    heads: int
    head_dim: int
    groups: int  # the heads of a group share B and C
    state_dim: int
    norm_eps: float

    supports_tensor_parallel = supports_context_parallel = supports_cache = True
    may_reread_weights = may_draw_random_numbers = False

    @property
    def inner_dim(self) -> int:
        return self.heads * self.head_dim

    def tensors(self, dim: int, output_std: float) -> dict[str, ParamSpec]:
        # Tensor parallelism splits the heads, and the groups with them. Every rank computes a lone group in full.
        by_group = (self.groups * self.state_dim, 0 if self.groups > 1 else None)
        params = linear_params("wz", dim, self.inner_dim, tp_dim=0) | linear_params("wdt", dim, self.heads, tp_dim=0)
        for name, (width, tp_dim) in {"x": (self.inner_dim, 0), "b": by_group, "c": by_group}.items():
            params |= linear_params(f"w{name}", dim, width, tp_dim=tp_dim)
            params[f"conv_{name}.weight"] = ParamSpec((width, CONV_WIDTH), Init(function=_initial_conv), tp_dim=tp_dim)
            params[f"conv_{name}.bias"] = ParamSpec((width,), Init(), "bias", tp_dim)
        per_head = {
            "A_log": Init(function=_initial_a_log),
            "dt_bias": Init(function=_initial_dt_bias),
            "D": Init(mean=1),
        }
        params |= {name: ParamSpec((self.heads,), init, tp_dim=0, decay_scale=0) for name, init in per_head.items()}
        params |= NormSpec().tensors("norm", self.inner_dim, tp_dim=0)
        return params | linear_params("wo", self.inner_dim, dim, output_std, tp_dim=1)

    def cost(self, dim: int) -> MixerCost:
        inner, shared, state = self.inner_dim, self.groups * self.state_dim, self.inner_dim * self.state_dim
        tp_sizes = [("Mamba-2 heads", self.heads)]
        if self.groups > 1:
            tp_sizes.append(("Mamba-2 groups", self.groups))
        # These count the tensors that `Mamba2Layer` keeps for the backward pass. `torchtitan estimate` measures them.
        decays, states = self.heads * CHUNK, state // CHUNK
        return MixerCost(
            weights=dim * (3 * inner + 2 * shared + self.heads),
            tp_sizes=tuple(tp_sizes),
            flops=6 * (CHUNK * (shared + inner) + 2 * state),
            activations=12 * inner + 8 * shared + 2 * decays + states,
            float32_activations=decays + states,
            state=state,
        )

    def module(self, dim: int, kernels: Kernels, dropout: float) -> nn.Module:
        return Mamba2Layer(self, dim, kernels, dropout)

    def apply_context_parallel(self, module: Any, context: Any) -> None:
        module.pieces = SequencePieces(context.group, context.head_tail)


class Memory(NamedTuple):
    """All that generation keeps of the text so far."""

    history: Tensor  # [batch, CONV_WIDTH - 1, channels]: the convolution's last inputs
    state: Tensor | None  # [batch, groups, heads in a group, state_dim, head_dim], or None for zeros


class ConvWeights(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, CONV_WIDTH))
        self.bias = nn.Parameter(torch.empty(channels))


class GroupedRMSNorm(nn.Module):
    def __init__(self, width: int, groups: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.group_size, self.eps = width // groups, eps

    def forward(self, x: Tensor) -> Tensor:
        return (
            F.rms_norm(x.unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps).flatten(-2)
            * self.weight
        )


class Mamba2Layer(nn.Module):
    """It takes the numbers of heads and groups from its tensors, since under tensor parallelism it has only some."""

    def __init__(self, spec: Mamba2, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        inner, shared = spec.inner_dim, spec.groups * spec.state_dim
        self.spec, self.pieces = spec, SequencePieces()
        self.wz, self.wx, self.wb, self.wc, self.wdt = (
            Linear(dim, width, kernels.matmul) for width in (inner, inner, shared, shared, spec.heads)
        )
        self.conv_x, self.conv_b, self.conv_c = (ConvWeights(width) for width in (inner, shared, shared))
        self.A_log, self.dt_bias, self.D = (nn.Parameter(torch.empty(spec.heads)) for _ in range(3))
        self.norm: nn.Module
        if spec.groups == 1:  # the norm then spans the ranks of tensor parallelism, which this class sums over
            self.norm = ProjectionNorm(NormSpec(eps=spec.norm_eps), inner, kernels.pointwise)
        else:
            self.norm = GroupedRMSNorm(inner, spec.groups, spec.norm_eps)
        self.wo = Linear(inner, dim, kernels.matmul)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, inputs: MixerInputs) -> Tensor:
        parts, convs = (self.wx(hidden), self.wb(hidden), self.wc(hidden)), (self.conv_x, self.conv_b, self.conv_c)
        projected, restarts = torch.cat(parts, -1), inputs.document_starts
        dt = F.softplus(self.wdt(hidden).float() + self.dt_bias)
        cache, history, state = inputs.cache, None, None
        if cache is not None:
            empty = Memory(projected.new_zeros(len(hidden), CONV_WIDTH - 1, projected.size(2)), None)
            history, state = cache.state or empty
            # With a step size of 0 and no restart, padding leaves the state as it is.
            is_real = torch.arange(hidden.size(1), device=hidden.device) < cache.lengths[:, None]
            dt, restarts = dt.where(is_real[..., None], 0), restarts & is_real

        weight, bias = torch.cat([conv.weight for conv in convs]), torch.cat([conv.bias for conv in convs])
        convolved = F.silu(self.pieces.convolve(projected, weight, inputs.positions, history) + bias)
        x, b, c = convolved.split([part.size(2) for part in parts], -1)
        b, c = b.unflatten(2, (-1, self.spec.state_dim)), c.unflatten(2, (-1, self.spec.state_dim))
        x = x.unflatten(2, (-1, self.spec.head_dim))
        y, state = self._recur(x, b, c, dt, restarts, state)

        if cache is not None and history is not None:
            last = cache.lengths[:, None] + torch.arange(CONV_WIDTH - 1, device=hidden.device)
            cache.state = Memory(torch.cat([history, projected], 1).take_along_dim(last[..., None], 1), state)
        y = (y + x * self.D[:, None]).flatten(2)
        return self.dropout(self.wo(self.norm(y * F.silu(self.wz(hidden)))))

    def _recur(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, restarts: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Computes S = exp(-exp(A_log) dt) S + dt b xᵀ and y = Sᵀ c at each token. Returns y and the last S.

        x and y are [batch, seq, heads, head_dim], b and c [batch, seq, groups, state_dim], and dt [batch, seq, heads].
        In the einsums, `i` and `j` are tokens of a chunk, `g` is a group, `h` a head in it, `p` a channel of that head
        and `n` one of the state.
        """
        pieces, dtype, by_group = self.pieces, x.dtype, (b.size(2), -1)
        values = pieces.to_chunks((x * dt[..., None].to(dtype)).unflatten(2, by_group), CHUNK).movedim(2, -2)
        log_decay = pieces.to_chunks((-self.A_log.float().exp() * dt).unflatten(2, by_group), CHUNK).movedim(2, -1)
        b, c = pieces.to_chunks(b, CHUNK), pieces.to_chunks(c, CHUNK)
        decays = chunk_decays(log_decay, pieces.to_chunks(restarts, CHUNK)[:, :, None, None])
        between, from_start = decays.between.to(dtype), decays.from_start.to(dtype)

        within = (torch.einsum("...ign,...jgn->...gij", c, b)[:, :, :, None] * between) @ values
        additions = torch.einsum("...jgn,...ghjp->...ghnp", b, values * between[..., -1, :, None])
        states = pieces.scan(decays.from_start[..., -1, None, None], additions, state)
        carried = torch.einsum("...ign,...ghnp->...ghip", c, states.entering.to(dtype)) * from_start[..., None]
        y = pieces.from_chunks((within + carried).movedim(-2, 2), x.size(1))
        return y.flatten(2, 3), states.final


@dataclass(frozen=True)
class Mamba2Shape(DecoderShape):
    """Each field is a key of `[model]`."""

    attention_layers: tuple[int, ...] = ()  # the layers that keep attention, counted from 0
    mamba_expand: Positive = 2  # the mixer is this many times as wide as the model
    mamba_head_dim: Positive = 64
    mamba_groups: Positive = 1
    mamba_state_dim: Positive = 128
    mamba_mlp: bool = True  # whether an MLP follows a Mamba-2 mixer, as one follows attention

    def layer(self, index: int) -> LayerSpec:
        if index in self.attention_layers:
            return super().layer(index)
        heads = self.mamba_expand * self.dim // self.mamba_head_dim
        mixer = Mamba2(heads, self.mamba_head_dim, self.mamba_groups, self.mamba_state_dim, self.norm_eps)
        return LayerSpec(mixer, self.feed_forward(index) if self.mamba_mlp else None, pre_norm=self.norm())

    def check(self) -> None:
        self.check_layers("attention_layers")
        inner = self.mamba_expand * self.dim
        if inner % (self.mamba_head_dim * self.mamba_groups):
            raise InputError(
                f"model.mamba_head_dim = {self.mamba_head_dim} times model.mamba_groups = {self.mamba_groups} should "
                f"divide the mixer's {inner} channels, which are model.mamba_expand times model.dim."
            )
        super().check()


register_family(
    "mamba2",
    Mamba2Shape,
    flavors={
        "debugmodel": Flavor(256, 8, 16, options={"mamba_head_dim": 32, "mamba_state_dim": 32}),
        "370M": Flavor(1024, 48, 16, options={"mamba_mlp": False, "tie_embeddings": True}),
    },
)
