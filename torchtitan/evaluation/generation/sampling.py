"""Chooses the next token from logits [batch, vocab]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtitan.evaluation.generation.request import Sampling


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """Returns each token's probability after the filters. The temperature must be positive."""
    # With the largest at 0 first, a tiny temperature cannot overflow.
    logits = (logits.double() - logits.amax(-1, keepdim=True)) / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < logits.size(-1):
        best = logits.topk(sampling.top_k)
        logits = torch.full_like(logits, -torch.inf).scatter_(-1, best.indices, best.values)
    chances = logits.softmax(-1)
    if sampling.top_p < 1:
        ranked, order = chances.sort(descending=True, stable=True)
        chances = chances.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p))
    if sampling.min_p:
        chances = chances.where(chances >= sampling.min_p * chances.amax(-1, keepdim=True), 0)
    return chances / chances.sum(-1, keepdim=True)


class Penalties:
    """Changes each row's logits by the tokens that it holds, as `transformers` does, and rules out the suppressed."""

    def __init__(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, vocab_size: int, device: torch.device
    ) -> None:
        self._factor = sampling.repetition_penalty
        self._seen = self._suppressed = None
        if self._factor != 1:
            self._seen = torch.stack([_marked(prompt, vocab_size) for prompt in prompts]).to(device)
        if sampling.suppressed:
            self._suppressed = _marked(sampling.suppressed, vocab_size).to(device)

    def apply(self, logits: Tensor) -> Tensor:
        if self._seen is not None:
            penalised = torch.where(logits < 0, logits * self._factor, logits / self._factor)
            logits = penalised.where(self._seen, logits)
        return logits if self._suppressed is None else logits.masked_fill(self._suppressed, -torch.inf)

    def add(self, chosen: Tensor) -> None:
        """Records each row's new token, given as `chosen` [batch]."""
        if self._seen is not None:
            self._seen.scatter_(1, chosen[:, None], True)


def _marked(tokens: Sequence[int], vocab_size: int) -> Tensor:
    marked = torch.zeros(vocab_size, dtype=torch.bool)
    marked[[token for token in tokens if 0 <= token < vocab_size]] = True
    return marked


def sample_tokens(logits: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """Picks each row's token by its own draw `uniform` [batch] from [0, 1), so that no row depends on another."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    cumulative = probabilities(logits, sampling).cumsum(-1)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return chosen.clamp(max=logits.size(-1) - 1)
