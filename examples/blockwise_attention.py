"""An attention back end from outside the package: exact, and never holding more than a block of the scores.

torchtitan train --job.plugins examples/blockwise_attention.py --model.attention blockwise
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchtitan import register_attention

BLOCK = 32


def _attend_block(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are the last of the keys' positions."""
    scores = (q @ k.mT).float() * q.size(-1) ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(k.size(-2) - q.size(-2) + 1)
    return scores.masked_fill(future, -torch.inf).softmax(-1).to(v.dtype) @ v


def blockwise(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q is [batch, heads, seq, head_dim], and k and v are [batch, kv_heads, seq, head_dim]."""
    # Each key-value head is broadcast over its group of query heads.
    q, k, v = q.unflatten(1, (k.size(1), -1)), k[:, :, None], v[:, :, None]
    blocks = [
        # Backward makes each block's scores again.
        checkpoint(_attend_block, q[..., end - BLOCK : end, :], k[..., :end, :], v[..., :end, :], use_reentrant=False)
        for end in range(BLOCK, q.size(-2) + BLOCK, BLOCK)
    ]
    return torch.cat(blocks, dim=-2).flatten(1, 2)


register_attention("blockwise", blockwise)
