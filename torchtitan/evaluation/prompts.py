"""Continues `validation.prompts` with the model that is being trained, on any layout."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan.config.schema import Config
from torchtitan.errors import InputError, shown
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import round_up, sequence_multiple
from torchtitan.log import logger
from torchtitan.parallel.accumulation import LocalBatch, local_columns
from torchtitan.parallel.context import SequenceShard
from torchtitan.parallel.forward_only import Scorer
from torchtitan.progress import advance
from torchtitan.runtime.keyed_seeds import keyed_generator
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.generation import continuation, encode_prompt

_NEW_TOKENS, _TEMPERATURE = 48, 0.7
_ROW_MULTIPLE = 128  # of a rank's tokens, as MXFP8's kernels need


@dataclass(frozen=True)
class PromptSampler:
    """A sharded model has no cache, so each new token takes one forward pass over all the prompts."""

    config: Config
    tokenizer: Tokenizer
    tokens: list[list[int]]

    def continuations(self, scorer: Scorer) -> list[str]:
        """All ranks call this together, and all get the same texts. It changes nothing that training reads."""
        sizes = np.array([len(prompt) for prompt in self.tokens])
        new_tokens = min(_NEW_TOKENS, _seq_len(self.config) - sizes.max())
        multiple = sequence_multiple(self.config.parallelism) * (_ROW_MULTIPLE if self.config.model.converters else 1)
        rows = np.zeros((len(sizes), round_up(sizes.max() + new_tokens, multiple)), np.int64)
        for row, prompt in zip(rows, self.tokens, strict=True):
            row[: len(prompt)] = prompt
        generators = [keyed_generator(self.config.debug.seed or 0, "prompt", row) for row in range(len(rows))]
        # The blocks are compiled for training's shapes, and this one would add a graph.
        with torch.compiler.set_stance("force_eager") if self.config.compile.is_on else contextlib.nullcontext():
            for made in range(new_tokens):
                advance()
                noise = np.stack([generator.gumbel(size=self.tokenizer.vocab_size) for generator in generators])
                rows[np.arange(len(rows)), sizes + made] = self._next_tokens(scorer, rows, sizes + made - 1, noise)
        return [
            self._text(prompt, row[len(prompt) : len(prompt) + new_tokens].tolist())
            for prompt, row in zip(self.tokens, rows, strict=True)
        ]

    def print(self, scorer: Scorer, step: int) -> None:
        for prompt, text in zip(self.config.validation.prompts, self.continuations(scorer), strict=True):
            logger.info(f"sample step: {step:2}  {shown(prompt)} -> {shown(text, 1000)}")

    def _next_tokens(self, scorer: Scorer, rows: np.ndarray, last: np.ndarray, noise: np.ndarray) -> list[int]:
        """Samples the token after column `last` of each row: with Gumbel `noise`, the largest logit is a sample."""
        meshes, device = scorer.meshes, scorer.device
        columns = SequenceShard.of(meshes.cp, self.config.parallelism).positions(rows.shape[1]).numpy()
        positions = np.broadcast_to(np.arange(rows.shape[1]), rows.shape)
        batch = LocalBatch(*local_columns([rows, positions, np.full_like(rows, IGNORE)], columns, device))
        found = torch.from_numpy(columns == last[:, None]).to(device)
        # Every replica runs the same rows, since FSDP needs them all, and the first one answers.
        answers = found.any(1) & (meshes.dp.get_local_rank() == 0)

        def tally(totals: Tensor, _: int, __: LocalBatch, logits: Tensor) -> None:
            size = min(logits.size(1), noise.shape[1])  # either the model or the tokenizer may have spare ids
            scores = logits[:, :size].double() / _TEMPERATURE + torch.from_numpy(noise[:, :size]).to(device)
            totals += torch.where(answers, scores.argmax(1), 0)

        def logits_at(stage: nn.Module, x: Tensor, batch: LocalBatch) -> Tensor:
            return scorer.model.description.logits_at(stage, x, batch.positions, found.int().argmax(1))

        return scorer(lambda _: batch, 1, tally, len(rows), logits_at).long().tolist()

    def _text(self, prompt: list[int], new: list[int]) -> str:
        if self.tokenizer.eos_id in new:
            new = new[: new.index(self.tokenizer.eos_id)]
        return continuation(self.tokenizer, prompt, new)


def _seq_len(config: Config) -> int:
    return config.validation.seq_len or config.training.seq_len


def open_prompts(config: Config, tokenizer: Tokenizer) -> PromptSampler | None:
    if not (config.validation.enable and config.validation.prompts):
        return None
    tokens = [encode_prompt(prompt, tokenizer) for prompt in config.validation.prompts]
    for prompt, ids in zip(config.validation.prompts, tokens, strict=True):
        if len(ids) >= _seq_len(config):
            raise InputError(
                f"validation.prompts has {shown(prompt)}, whose {len(ids):,} tokens leave no room in a sequence of "
                f"{_seq_len(config):,}. Shorten it, or raise validation.seq_len."
            )
    return PromptSampler(config, tokenizer, tokens)
