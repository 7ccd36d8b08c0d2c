"""Scores held-out tokens. Each function returns float64 [2, ...]: each token's loss, and 1 if it was the likeliest.

Both are 0 where the label is `IGNORE`.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import IGNORE, VocabShard, counted_rows, soft_capped
from torchtitan.kernels.options import chunk_rows


def score_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """This is the reference implementation. The logits are [..., vocab], and the labels [...]."""
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return _by_token(F.cross_entropy(wide, labels.flatten(), reduction="none"), wide.argmax(-1), labels)


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    matmul: Matmul,
    shard: VocabShard | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Never holds the whole logits, and leaves the masked tokens out.

    With a `shard`, every rank of its group returns the whole result.
    """
    scores = labels.new_zeros(2, labels.numel(), dtype=torch.float64)
    counted = counted_rows(labels)
    hidden, flat = hidden.flatten(0, -2)[counted], labels.flatten()[counted]
    first, vocab = shard.start if shard else 0, len(weight)
    rows = chunk_rows(vocab, hidden.device.type)
    chunks = []
    for part, columns in zip(hidden.split(rows), (flat - first).split(rows), strict=True):
        logits = soft_capped(matmul.mm(part, weight.T), softcap).to(torch.promote_types(part.dtype, torch.float32))
        picked = logits.gather(1, columns.clamp(0, vocab - 1)[:, None])[:, 0] * ((columns >= 0) & (columns < vocab))
        top, guess = logits.max(1)
        log_total = top + logits.sub_(top[:, None]).exp_().sum(1).log()
        chunks.append(torch.stack([figure.double() for figure in (log_total, picked, top, guess + first)]))
    shards = [own := torch.cat(chunks, dim=1)]
    if shard:
        shards = [torch.empty_like(own) for _ in range(shard.group.size())]
        dist.all_gather(shards, own, group=shard.group)
    log_totals, picks, tops, guesses = torch.stack(shards, dim=1)
    # Of equal logits the first wins, here as within a shard.
    best = guesses.gather(0, tops.argmax(0, keepdim=True))[0]
    scores[:, counted] = _by_token(torch.where(flat != IGNORE, log_totals.logsumexp(0) - picks.sum(0), 0), best, flat)
    return scores.view(2, *labels.shape)


def _by_token(losses: Tensor, guesses: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([losses.double(), (guesses == labels.flatten()).double()]).view(2, *labels.shape)
