"""The Gated DeltaNet layer: projections, a short convolution, the gated delta rule and a gated norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan.kernels import delta_rule
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.delta_rule import fla
from torchtitan.kernels.dropout import Dropout
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.options import Activation
from torchtitan.kernels.recurrence import SequencePieces
from torchtitan.kernels.short_convolution import convolved_silu
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.norm import Norm
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.mixer import MixerInputs
from torchtitan.models.specs.params import NormSpec

_LENGTH_EPS = 1e-6  # is added to the squared length of a query or a key
_SWIGLU = Activation()


class RecurrentMemory(NamedTuple):
    """All that generation keeps of the text so far."""

    history: Tensor  # [batch, conv_size - 1, channels]: the convolutions' last inputs
    state: Tensor  # [batch, value heads, key_dim, value_dim]


class ConvolutionTaps(nn.Module):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size))


class GatedDeltaNet(Wrappable):
    """Tensor parallelism divides the heads, so their number is read from the tensors."""

    def __init__(self, spec: GatedDeltaSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        if kernels.linear_attention == "fla":
            fla.check_key_dim(spec.key_dim)
        self.spec, self.backend = spec, kernels.linear_attention
        self.pointwise, self.project = kernels.pointwise, kernels.matmul.project
        self.pieces = SequencePieces()  # context parallelism supplies its own
        keys, values, heads = spec.key_channels, spec.value_channels, spec.n_value_heads
        self.wq, self.wk, self.wv, self.wz, self.wa, self.wb = (
            Linear(dim, width, kernels.matmul) for width in (keys, keys, values, values, heads, heads)
        )
        self.conv_q, self.conv_k, self.conv_v = (ConvolutionTaps(each, spec.conv_size) for each in (keys, keys, values))
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
        self.norm = Norm(NormSpec(eps=spec.norm_eps), spec.value_dim, kernels.pointwise)
        self.wo = Linear(values, dim, kernels.matmul)
        self.dropout = Dropout(dropout)

    def compute(self, x: Tensor, inputs: MixerInputs) -> Tensor:
        """x is [batch, seq, dim]."""
        *projected, z, a, b = self.project(x, self.wq, self.wk, self.wv, self.wz, self.wa, self.wb)
        mix = self._mix if inputs.cache is None else self._mix_with_cache
        heads = mix(projected, *self._gates(a, b), inputs.positions.expand(len(x), -1), inputs)
        gated = self.pointwise.activate(_SWIGLU, z, self.norm(heads).view(z.shape))
        return self.dropout(self.wo(gated))

    def _gates(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logarithms of each head's decay and of the strength of its write, in at least float32."""
        dtype = torch.promote_types(a.dtype, torch.float32)
        log_decay = -self.A_log.to(dtype).exp() * F.softplus(a.to(dtype) + self.dt_bias)
        log_beta = -F.softplus(-b.to(dtype))
        return log_decay, log_beta + math.log(2) if self.spec.negative_eigenvalues else log_beta

    def _mix(
        self, projected: Sequence[Tensor], log_decay: Tensor, log_beta: Tensor, positions: Tensor, inputs: MixerInputs
    ) -> Tensor:
        """Each of this rank's pieces of a sequence becomes a row of its own."""
        pieces, spec = self.pieces, self.spec
        projected = [pieces.as_rows(each) for each in projected]
        log_decay, log_beta, positions = (pieces.as_rows(each) for each in (log_decay, log_beta, positions))
        reach = spec.conv_size - 1
        tails = torch.cat([each[:, max(0, each.size(1) - reach) :] for each in projected], -1)
        q, k, v = self._heads(projected, pieces.preceding(tails, reach), positions)
        tokens = delta_rule.Tokens(q, k, v, log_decay.masked_fill(positions[..., None] == 0, -torch.inf), log_beta)
        if pieces.group is not None:
            return delta_rule.across_ranks(self.backend, tokens, spec.chunk_size, pieces)
        return delta_rule.run(self.backend, tokens, tokens.empty_state(), spec.chunk_size)[0]

    def _mix_with_cache(
        self, projected: Sequence[Tensor], log_decay: Tensor, log_beta: Tensor, positions: Tensor, inputs: MixerInputs
    ) -> Tensor:
        cache, reach = inputs.cache, self.spec.conv_size - 1
        assert cache is not None
        joined, memory = torch.cat(list(projected), -1), cache.state
        history = memory.history if memory else joined.new_zeros(len(joined), reach, joined.size(2))
        q, k, v = self._heads(projected, history, positions, plain=cache.is_decoding)
        # Padding neither decays the state nor writes to it.
        padding = (torch.arange(joined.size(1), device=joined.device) >= cache.lengths[:, None])[..., None]
        log_decay = log_decay.masked_fill(positions[..., None] == 0, -torch.inf).masked_fill(padding, 0)
        tokens = delta_rule.Tokens(q, k, v, log_decay, log_beta.masked_fill(padding, -torch.inf))
        backend, state = "reference" if cache.is_decoding else self.backend, memory.state if memory else None
        heads, state = delta_rule.run(
            backend, tokens, tokens.empty_state() if state is None else state, self.spec.chunk_size
        )
        last = cache.lengths[:, None] + torch.arange(reach, device=joined.device)
        cache.state = RecurrentMemory(torch.cat([history, joined], 1).take_along_dim(last[..., None], 1), state)
        return heads

    def _heads(
        self, projected: Sequence[Tensor], before: Tensor, positions: Tensor, plain: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v as [batch, seq, heads, channels]. `before` has the earlier inputs of all three."""
        earlier = before.split([each.size(2) for each in projected], -1)
        q, k, v = (
            convolved_silu(x, history, conv.weight.squeeze(1), positions, plain or self.backend == "reference")
            for x, history, conv in zip(projected, earlier, (self.conv_q, self.conv_k, self.conv_v), strict=True)
        )
        return self._normalized(q), self._normalized(k), v.unflatten(-1, (-1, self.spec.value_dim))

    def _normalized(self, x: Tensor) -> Tensor:
        """Gives each head a mean square of 1. The rule takes it so, since no dtype rounds a gain of 1."""
        size = self.spec.key_dim
        return self.pointwise.rms_norm(x.unflatten(-1, (-1, size)), x.new_ones(size), _LENGTH_EPS / size)
