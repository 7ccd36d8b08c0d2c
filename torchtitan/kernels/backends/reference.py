"""Attention as it is defined, with all its scores in memory."""

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]


def per_query_head(q: Tensor, kv: Tensor) -> Tensor:
    """Repeats keys or values for each head of their group, in float32 or wider."""
    return kv.repeat_interleave(q.size(1) // kv.size(1), dim=1).to(torch.promote_types(kv.dtype, torch.float32))


def hidden_keys(q: Tensor, k: Tensor, starts: Tensor | None, causal: bool) -> Tensor:
    """Returns a mask [batch or 1, 1, queries, keys] that is true where the query does not see the key."""
    queries, keys = q.size(2), k.size(2)
    columns = torch.arange(keys, device=q.device)
    last = torch.arange(queries, device=q.device) + (keys - queries if causal else keys)
    hidden = (columns > last[:, None])[None, None]
    return hidden if starts is None else hidden | (columns < starts[:, None, :, None])


def _scores(q: Tensor, k: Tensor, starts: Tensor | None, causal: bool) -> Tensor:
    k = per_query_head(q, k)
    return (q.to(k.dtype) @ k.mT * q.size(-1) ** -0.5).masked_fill(hidden_keys(q, k, starts, causal), -torch.inf)


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    return (scores - lse.masked_fill(lse == -torch.inf, 0)[..., None]).exp()


def attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, sinks: Tensor | None = None) -> Tensor:
    scores = _scores(q, k, starts, causal=True)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*q.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., : k.size(2)] @ per_query_head(q, v)).to(q.dtype)


def block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    scores = _scores(q, k, starts, causal)
    lse = scores.logsumexp(-1)
    return (_weights(scores, lse) @ per_query_head(q, v)).to(q.dtype), lse


def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> Gradients:
    weights = _weights(_scores(q, k, starts, causal), lse)
    grad = grad.to(weights.dtype)
    grad_weights = grad @ per_query_head(q, v).mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, keepdim=True)) * q.size(-1) ** -0.5

    def per_kv_head(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (k.size(1), -1)).sum(2).to(k.dtype)

    grad_q = (grad_scores @ per_query_head(q, k)).to(q.dtype)
    return grad_q, per_kv_head(grad_scores.mT @ q.to(weights.dtype)), per_kv_head(weights.mT @ grad)
