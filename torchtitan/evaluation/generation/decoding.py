"""Generates tokens for a batch of prompts, one position at a time."""

import contextlib
import dataclasses
import functools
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
from torchtitan.models.decoder import Decoder
from torchtitan.models.layers.cache import GenerationCache, LayerCache
from torchtitan.models.layers.head import Head, at_positions
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import blocks_of, child
from torchtitan.runtime.seeds import keyed_generator

# Up to this many rows a matmul is bound by reading its weights, and libraries lose time rearranging them.
_FEW_ROWS = 16


@dataclass(frozen=True)
class TextGenerator:
    model: nn.Module
    plan: ShardingPlan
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
        kv_cache = GenerationCache(capacity, lengths) if cache and self.can_cache else None
        penalties = Penalties(prompts, sampling, self.vocab_size, device)
        for made in range(max_new_tokens):
            last = lengths + (made - 1)
            if kv_cache and made:
                kv_cache.advance(last, min(sizes) + made, max(sizes) + made)
                logits = self._logits(tokens[rows, last, None], last[:, None], torch.zeros_like(last), kv_cache)
            else:
                positions = torch.arange(max(sizes) + made, device=device).expand(len(prompts), -1)
                logits = self._logits(tokens[:, : positions.size(1)], positions, last, kv_cache)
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
        run = self.model if isinstance(self.model, Decoder) else self._run_handwritten
        with without_cudnn(tokens.device):  # the keys grow by one with each token
            return run(tokens, positions, cache=cache, at=at)[:, 0, : self.vocab_size].float()

    def _run_handwritten(self, tokens: Tensor, positions: Tensor, cache: GenerationCache | None, at: Tensor) -> Tensor:
        """A plugin's module takes neither argument, so they reach it through `attend` and its `Head`."""
        with contextlib.ExitStack() as stack:
            if cache is not None:
                for layer, block in blocks_of(self.model, self.plan).items():
                    attention = child(block, self.plan.attention.name)
                    cached = functools.partial(_attend_with_cache, attention.attend, cache[layer])
                    stack.enter_context(_replaced(attention, "attend", cached))
            if isinstance(head := child(self.model, self.plan.head), Head):
                stack.enter_context(_replaced(head, "at", at))
            logits = self.model(tokens, positions)
        return logits if logits.size(1) == 1 else at_positions(logits, at)


def _attend_with_cache(
    attend: Any, cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The further arguments are `positions` and `window`."""
    cache.store(k, v)
    window = args[1] if len(args) > 1 else kwargs.get("window")
    return cache.attend(q, window) if cache.is_decoding else attend(q, k, v, *args, **kwargs)


@contextlib.contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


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
