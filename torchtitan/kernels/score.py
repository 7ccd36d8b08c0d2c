"""The loss and accuracy on held-out tokens. Each function returns float64 [loss, correct predictions, tokens]."""

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan.kernels.chunks import chunk_rows
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import IGNORE, VocabShard, cross_entropy, soft_capped


def score_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The reference implementation. Logits [..., vocab], labels [...]."""
    return _totals(cross_entropy(logits, labels), logits.argmax(-1), labels)


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    matmul: Matmul,
    shard: VocabShard | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Never holds the whole logits. With a `shard`, every rank of its group returns the whole result."""
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    first, vocab = shard.start if shard else 0, len(weight)
    rows = chunk_rows(vocab, hidden.device.type)
    chunks = []
    for part, columns in zip(hidden.split(rows), (labels - first).split(rows), strict=True):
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
    losses = torch.where(labels != IGNORE, log_totals.logsumexp(0) - picks.sum(0), 0)
    # Of equal logits the first wins, here as within a shard.
    return _totals(losses.sum(), guesses.gather(0, tops.argmax(0, keepdim=True))[0], labels)


def _totals(loss: Tensor, guesses: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([figure.double() for figure in (loss, (guesses == labels).sum(), (labels != IGNORE).sum())])
