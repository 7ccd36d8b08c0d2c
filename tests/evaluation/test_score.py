"""The chunked score against its reference implementation, with the vocabulary whole and split."""

import numpy as np
import torch

from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import IGNORE, VocabShard
from torchtitan.kernels.score import score_in_chunks, score_logits
from torchtitan.launch.ranks import run_ranks

VOCAB = 9001  # so that 600 tokens are several chunks


def scores(world):
    torch.manual_seed(0)
    # Small integers make exact ties, within a shard and between two.
    hidden, weight = (torch.randint(-2, 3, shape).float() for shape in ((2, 300, 8), (VOCAB, 8)))
    logits = hidden @ weight.T
    labels = torch.where(torch.rand(2, 300) < 0.5, logits.argmax(-1), torch.randint(VOCAB, (2, 300)))
    labels[0, :7] = IGNORE
    parts = weight.chunk(world.size)
    shard = VocabShard(world.rank * len(parts[0]), torch.distributed.group.WORLD)
    whole = score_in_chunks(hidden, weight, labels, Matmul())
    split = score_in_chunks(hidden, parts[world.rank], labels, Matmul(), shard)
    return [figures.numpy() for figures in (score_logits(logits, labels), whole, split)]


def test_chunks_and_shards_give_the_plain_score():
    for (losses, right), *others in run_ranks(3, "cpu", scores):
        assert 200 < right.sum() < np.count_nonzero(losses) == 593
        for own_losses, own_right in others:
            assert (own_right == right).all()
            np.testing.assert_allclose(own_losses, losses, atol=1e-5)
