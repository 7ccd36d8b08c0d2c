"""Computes loss, next-token accuracy and bits per byte over held-out sequences, each exactly once, on any layout."""

import itertools
import math
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.data.held_out import HeldOut, Sequences, bytes_per_token_byte, open_sets
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.kernels.exact_sums import on_grid
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import round_up, sequence_multiple
from torchtitan.parallel.accumulation import LocalBatch, local_columns
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.context import SequenceShard
from torchtitan.parallel.forward_only import Scorer
from torchtitan.progress import advance
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.token_names import TokenNames

_TOKEN_LOSS_GRID = 2.0**-18  # with `training.bitwise`; it sums the losses of a billion tokens exactly
_SUMS = 5  # for each set: the loss, correct predictions, tokens, the loss of the tokens that are text, and their bytes


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    tokens: int
    bits_per_byte: float | None  # None if the tokens' text is unknown
    seconds: float = 0.0
    sets: dict[str, "Score"] = field(default_factory=dict)

    def figures(self) -> dict[str, float]:
        known = {} if self.bits_per_byte is None else {"bits_per_byte": self.bits_per_byte}
        return {"loss": self.loss, "accuracy": self.accuracy, **known}


class HeldOutSets:
    """Scores the sequences of all sets end to end, so that many small sets take no more passes than one large one."""

    def __init__(self, sets: Mapping[str, HeldOut], tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.sets = sets
        self._starts = [0, *itertools.accumulate(each.count for each in sets.values())]
        # Above 1 for a tokenizer that loses text, and 0 where the text is unknown.
        scales = (bytes_per_token_byte(each.corpus, tokenizer) if tokenizer else None for each in sets.values())
        self._byte_scales = [scale or 0.0 for scale in scales]
        self._is_text = [*map(bool, self._byte_scales)]
        sizes = TokenNames(tokenizer).sizes_in_bytes() if tokenizer and any(self._is_text) else []
        self._bytes = F.pad(torch.tensor(sizes, dtype=torch.int64), (0, vocab_size - len(sizes)))

    def score(self, scorer: Scorer, config: Config) -> Score:
        """All ranks call this together. A rank with no sequences left goes on with padding, which is not counted."""
        began, meshes, device = time.perf_counter(), scorer.meshes, scorer.device
        share = math.ceil(self._starts[-1] / meshes.dp.size())
        bitwise, parallelism = config.training.bitwise, config.parallelism
        most = config.training.bitwise_microbatch_size if bitwise else config.validation.local_batch_size
        batches = math.ceil(share / most)
        rows = most if bitwise else math.ceil(share / batches)
        sets = list(self.sets.values())
        length = round_up(max(each.seq_len for each in sets), sequence_multiple(parallelism))
        columns = SequenceShard.of(meshes.cp, parallelism).positions(length).numpy()
        token_bytes = self._bytes.to(device)

        def parts(index: int) -> dict[int, range]:
            first = (index * meshes.dp.size() + meshes.dp.get_local_rank()) * rows
            return self._parts(range(first, first + rows))

        def read(index: int) -> LocalBatch:
            advance()
            read = [sets[place].read(sequences, length) for place, sequences in parts(index).items()]
            return LocalBatch(*local_columns(Sequences(*map(np.concatenate, zip(*read, strict=True))), columns, device))

        def tally(totals: Tensor, index: int, batch: LocalBatch, scores: Tensor) -> None:
            counts = batch.labels != IGNORE
            if bitwise:
                scores = on_grid(scores, _TOKEN_LOSS_GRID)
            sizes = token_bytes[batch.labels.where(counts, 0)].where(counts, 0)
            by_row = torch.stack([*scores, counts, scores[0].where(sizes > 0, 0), sizes]).sum(2)
            own = parts(index)
            for place, part in zip(own, by_row.split([*map(len, own.values())], dim=1), strict=True):
                totals.view(-1, _SUMS)[place] += part.sum(1)

        sums = np.reshape(scorer(read, batches, tally, len(sets) * _SUMS).tolist(), (-1, _SUMS))
        sums[:, -1] *= self._byte_scales
        each = dict(zip(self.sets, map(_means, sums, self._is_text), strict=True))
        return replace(_means(sums.sum(0), all(self._is_text)), seconds=time.perf_counter() - began, sets=each)

    def _parts(self, rows: range) -> dict[int, range]:
        """Returns each set's sequences in those rows. The last set also gets the rows past its end, which it pads."""
        ends = [*self._starts[1:-1], rows.stop]
        spans = (
            range(max(rows.start, low) - low, min(rows.stop, high) - low)
            for low, high in zip(self._starts, ends, strict=False)
        )
        return {place: span for place, span in enumerate(spans) if span}


def _means(sums: np.ndarray, is_text: bool) -> Score:
    loss, right, tokens, text_loss, size = sums.tolist()
    bits = text_loss / math.log(2) / size if is_text and size else None
    return Score(loss / (tokens or math.nan), right / (tokens or math.nan), round(tokens), bits)


def open_on_all_ranks(
    specs: dict[str, SourceSpec],
    recipe: Recipe,
    tokenizer: Tokenizer,
    world: World,
    seq_len: int,
    most: int,
    masks: bool = False,
) -> dict[str, HeldOut]:
    data, vocab_size = recipe.config.data, recipe.shape.vocab_size
    launch = world.broadcast(secrets.token_hex())
    specs = {name: replace(spec, launch=launch) for name, spec in specs.items()}
    sets = world.open_in_turn(lambda: open_sets(specs, data, tokenizer, vocab_size, seq_len, most, masks))
    # With unequal counts of sequences, one rank would wait for a forward pass that another never runs.
    if not world.agree(" ".join(each.fingerprint for each in sets.values())):
        raise InputError(
            f"The ranks see different held-out data in {' or '.join(specs)}. Give every node the same files."
        )
    return sets


def scorer_for(model: ParallelModel, recipe: Recipe, meshes: Meshes, world: World, dtype: torch.dtype) -> Scorer:
    return Scorer(model, recipe.pipeline, meshes, world.device, dtype, recipe.shape.dim)
