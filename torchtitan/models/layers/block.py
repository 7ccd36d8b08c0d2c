"""One transformer block."""

from torch import Tensor

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.attention import Attention
from torchtitan.models.layers.cache import LayerCache
from torchtitan.models.layers.mla import LatentAttention
from torchtitan.models.layers.mlp import FeedForward
from torchtitan.models.layers.moe import MoE
from torchtitan.models.layers.norm import Norm
from torchtitan.models.layers.router import Replay
from torchtitan.models.spec import LatentAttentionSpec, LayerSpec, MLPSpec, MoESpec, NormSpec


class Block(Wrappable):
    """A pipeline stage sets a branch to None if another stage has it."""

    def __init__(self, spec: LayerSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()

        def norm(spec: NormSpec | None) -> Norm | None:
            return None if spec is None else Norm(spec, dim, kernels.pointwise)

        self.attention_norm = norm(spec.pre_norm)
        self.attention: Attention | LatentAttention | None = (
            LatentAttention(spec.attention, dim, kernels, dropout)
            if isinstance(spec.attention, LatentAttentionSpec)
            else Attention(spec.attention, dim, kernels, dropout)
        )
        self.attention_post_norm = norm(spec.post_norm)
        self.ffn_norm = norm(spec.pre_norm)
        self.feed_forward = FeedForward(spec.mlp, dim, kernels, dropout) if isinstance(spec.mlp, MLPSpec) else None
        self.moe = MoE(spec.mlp, dim, kernels, dropout) if isinstance(spec.mlp, MoESpec) else None
        self.ffn_post_norm = norm(spec.post_norm)

    def compute(
        self,
        x: Tensor,
        rotation: Tensor | None,
        positions: Tensor,
        cache: LayerCache | None,
        real: Tensor | None = None,
        replay: Replay | None = None,
    ) -> Tensor:
        """`real` [batch, seq] is false at padding, which a router leaves out of its balancing."""
        if self.attention is not None:
            branch = self.attention(_normed(self.attention_norm, x), rotation, positions, cache)
            x = x + _normed(self.attention_post_norm, branch)
        if self.feed_forward is not None:
            x = x + _normed(self.ffn_post_norm, self.feed_forward(_normed(self.ffn_norm, x)))
        if self.moe is not None:
            x = x + _normed(self.ffn_post_norm, self.moe(_normed(self.ffn_norm, x), replay, real))
        return x


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)
