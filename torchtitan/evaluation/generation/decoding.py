"""Generates tokens for a batch of prompts, one position at a time."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan.errors import RunError
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.evaluation.generation.sampling import Penalties, sample_tokens
from torchtitan.kernels.backends.cudnn import without_cudnn
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.native.matmul import thin_linear
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.models.description import ModelDescription
from torchtitan.models.layers.cache import GenerationCache
from torchtitan.runtime.keyed_seeds import keyed_generator

# Up to this many rows a matmul is bound by reading its weights, and libraries lose time rearranging them.
_FEW_ROWS = 16


@dataclass(frozen=True)
class TextGenerator:
    model: nn.Module
    description: ModelDescription
    vocab_size: int  # the tokenizer's: further rows of the head are padding, and are never chosen
    multiple: int = 1  # what must divide the length of each call: the tensor-parallel degree
    can_cache: bool = True  # false for a plugin's module that mixes tokens where the cache does not see it

    @torch.no_grad()
    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop: Collection[int] = (),
        cache: bool = True,
    ) -> Iterator[dict[int, int]]:
        """Yields, for each position, the new token of every row that has not stopped. A stop token is yielded too.

        Without the `cache`, as the reference implementation, the model rereads every row for each token.
        """
        device = next(self.model.parameters()).device
        sizes = [len(prompt) for prompt in prompts]
        capacity, lengths = max(sizes) + max_new_tokens, torch.tensor(sizes, device=device)
        tokens = torch.tensor([[*prompt, *[0] * (capacity - len(prompt))] for prompt in prompts], device=device)
        rows, going = torch.arange(len(prompts), device=device), set(range(len(prompts)))
        generators = [keyed_generator(sampling.seed, "sample", row) for row in going]
        kept = GenerationCache(capacity, lengths) if cache and self.can_cache else None
        penalties = Penalties(prompts, sampling, self.vocab_size, device)
        for made in range(max_new_tokens):
            last = lengths + (made - 1)
            if kept and made:
                kept.advance(last, min(sizes) + made, max(sizes) + made)
                logits = self._logits(tokens[rows, last, None], last[:, None], torch.zeros_like(last), kept)
            else:
                positions = torch.arange(max(sizes) + made, device=device).expand(len(prompts), -1)
                logits = self._logits(tokens[:, : positions.size(1)], positions, last, kept)
            uniform = torch.tensor([generator.random() for generator in generators], dtype=torch.float64, device=device)
            tokens[rows, last + 1] = chosen = sample_tokens(penalties.apply(logits), sampling, uniform)
            penalties.add(chosen)
            *ids, broken = torch.cat([chosen, logits.sum().isnan()[None]]).tolist()
            if broken:
                raise RunError("The model's logits are not finite. Its weights are damaged, or it has diverged.")
            yield {row: ids[row] for row in sorted(going)}
            if not (going := {row for row in going if ids[row] not in stop}):
                return

    def generate(self, prompts: Sequence[Sequence[int]], *args: Any, **kwargs: Any) -> list[list[int]]:
        """Runs `stream` to its end, and returns the new tokens of each row."""
        steps = list(self.stream(prompts, *args, **kwargs))
        return [[step[row] for step in steps if row in step] for row in range(len(prompts))]

    def _logits(self, tokens: Tensor, positions: Tensor, at: Tensor, cache: GenerationCache | None) -> Tensor:
        """Returns the logits [batch, vocab] at one column of each row. The output layer computes no others."""
        if padding := -tokens.size(1) % self.multiple:
            tokens, positions = F.pad(tokens, (0, padding)), F.pad(positions, (0, padding))
        with without_cudnn(tokens.device):  # the keys grow by one with each token
            return self.description.logits_at(self.model, tokens, positions, at, cache)[:, : self.vocab_size].float()


class _ThinMatmul(Matmul):
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return thin_linear(x, weight) if x.numel() <= _FEW_ROWS * x.size(-1) else super().linear(x, weight)


def for_decoding(kernels: Kernels) -> Kernels:
    """Replaces those of the trainer's kernels that do not suit one token at a time."""
    if not kernels.pointwise.use_native:
        return kernels
    # On a single row, calling a native norm or RoPE costs more than PyTorch takes to compute it.
    matmul = _ThinMatmul(**vars(kernels.matmul) | {"fuse": False})
    return dataclasses.replace(kernels, matmul=matmul, pointwise=Pointwise())
